import contextlib
import errno
import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import tokenizers
from safetensors.torch import load_file, save_file

import qmm
from qmm.checkpoints.saving import ShardWriter
from qmm.cli import folders, main
from qmm.cli.calibration import read_windows
from qmm.nn.recipe import Recipes
from tests.support import DEVICE, assert_same_weight
from tests.transformers.support import Auto, edit_config, saved, tiny, transformers

LINES = [" ".join(f"w{(7 * line + word * word) % 90 + 3}" for word in range(15)) for line in range(12)]
TEXT, WINDOWS = "\n".join(LINES) + "\n", ["--window", "16", "--windows", "3"]
MIXTURE = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32}


def with_tokenizer(folder):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"\n": 2} | {f"w{i}": i for i in (1, *range(3, 96))}, "w1")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\n|[^ \n]+"), "removed", invert=True)
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return folder


@pytest.fixture
def source(tmp_path):
    return with_tokenizer(saved(tiny(), tmp_path / "source"))


def quantize(source, *flags):
    return main(["quantize", str(source), "-o", str(source.parent / "out"), "--format", "int4", *map(str, flags)])


@pytest.mark.parametrize(
    ("model_type", "fields"), [("llama", {"tie_word_embeddings": True}), ("mixtral", MIXTURE)], ids=["llama", "mixtral"]
)
def test_the_command_calibrates_as_the_function_does_a_block_at_a_time(
    model_type, fields, tmp_path, capsys, monkeypatch
):
    source, file = with_tokenizer(saved(tiny(model_type, **fields), tmp_path / "source")), tmp_path / "text"
    file.write_text(TEXT)
    expected, overrides = Auto.from_pretrained(source).to(DEVICE), {"down_proj": "int8", "layers.0": {"group_size": 32}}
    calibration = read_windows(file, source, 16, 3)
    qmm.nn.quantize_model(expected, "int4", overrides=overrides, calibration=calibration, quantize_head=True)

    from qmm.models import streaming

    models, held, outline, inner = [], set(), streaming.outline, Recipes.quantize

    def watched(self, *arguments):
        held.add(sum(not block.input_layernorm.weight.is_meta for block in models[0].model.layers))
        return inner(self, *arguments)

    monkeypatch.setattr(streaming, "outline", lambda checkpoint: models.append(outline(checkpoint)) or models[0])
    monkeypatch.setattr(Recipes, "quantize", watched)
    flags = ["--override", "down_proj=int8", "layers.0=int4:32", "--quantize-head"]
    assert quantize(source, "--calibration", file, *WINDOWS, *flags) == 0 and max(held) == 1
    printed, model = capsys.readouterr(), qmm.nn.load_model(tmp_path / "out", device=DEVICE)
    assert re.search(r"layers.1.self_attn.o_proj.weight +64x64 +0\.\d+ +0\.\d+", printed.out) and "100%" in printed.err
    kinds = set()
    for name, layer in expected.named_modules():
        if hasattr(layer, "to_quantized"):
            assert_same_weight(q := layer.to_quantized(), model.get_submodule(name).to_quantized())
            kinds.add(("down" in name, ".0." in name, q.format, q.group_size))
    down = {(True, first, "int8", "channel") for first in (False, True)}
    assert kinds == down | {(False, True, "int4", 32), (False, False, "int4", 128)}


def test_how_a_file_was_saved_changes_nothing(source, tmp_path):
    as_text = [json.dumps({"text": line, "id": 1}) for line in LINES]
    as_chat = [json.dumps({"messages": [{"role": "user", "content": line + "\n"}]}) for line in LINES]
    forms = {
        "clean.txt": TEXT,
        "windows.txt": "\ufeff\r\n" + "\r\n \r\n".join(LINES),
        "text.jsonl": "\ufeff" + "\r\n\r\n".join(as_text),
        "padded.txt": " \t\n".join(LINES),
        "array": json.dumps([{"text": line} for line in LINES], indent=2),
        "chat": "\n".join(as_chat).replace("\\n", ""),
    }
    found = []
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content.encode())
        found.append(read_windows(tmp_path / name, source, 16, 3).tolist())
    lines = [[int(word[1:]) for word in LINES[line].split()] + [2] for line in (0, 4, 8)]
    assert read_windows(tmp_path / "clean.txt", source, 100, 1).shape == (1, 100)
    (tmp_path / "long.txt").write_text(3 * TEXT)
    assert read_windows(tmp_path / "long.txt", source, 500, 128).shape == (2, 288)
    assert found[:-1] == [lines] * 5 and found[-1][0][:15] == lines[0][:15]


def test_accents_are_read_composed(source, tmp_path):
    tokenizer = source / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"w3"', '"\\u00e9"'))
    (tmp_path / "text").write_bytes("e\u0301 \u00e9 w4".encode())
    assert read_windows(tmp_path / "text", source, 4, 1).tolist() == [[3, 3, 4, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xef\xbb\xbf \r\n", "got an empty file"),
        (b"w3 w4", "too short to calibrate on: it must hold 48 tokens or more, got 3"),
        (TEXT.encode("utf-16"), "must be UTF-8"),
        (TEXT.encode("utf-16-le"), "NUL bytes"),
        (b'{"text": "w3"}\n\n{"text": "w4', "line 3 must be JSON"),
        (b'{"text": "w3"}\n{"prompt": "w4"}', 'line 2 must be an object with "text"'),
        (b'{"messages": ["w3"]}', "line 1 must be an object"),
        (b'{"text": null}', "line 1 must be an object"),
        (b'{"messages": [{"role": "user", "content": null}]}', "line 1 must be an object"),
        (b'[{"text": "w3"}, {"prompt": "w4"}]', "entry 2 must be an object"),
        (b'[{"text": "w3"},]', "must be one JSON array"),
    ],
    ids=range(11),
)
def test_bad_text_is_refused_before_any_work(content, message, source, tmp_path, capsys):
    (tmp_path / "text").write_bytes(content)
    assert quantize(source, "--calibration", tmp_path / "text", *WINDOWS) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("one shard", "it lacks model.layers.1."),
        ("more layers", "it lacks model.layers.2."),
        ("fewer layers", "beyond the layers that config.json counts"),
        ("narrower", "must have shape [64, 128], got [64, 160]"),
        ("no tokenizer", "must hold a tokenizer"),
    ],
)
def test_a_model_that_could_not_be_loaded_is_refused_before_any_work(fault, message, source, tmp_path, capsys):
    changes = {"more layers": {"num_hidden_layers": 3}, "fewer layers": {"num_hidden_layers": 1}}
    edit_config(source, **(changes | {"narrower": {"intermediate_size": 128}}).get(fault, {}))
    (tmp_path / "text").write_text(TEXT)
    if fault == "one shard":
        tensors = load_file(source / "model.safetensors")
        source = source / "model-00001-of-00002.safetensors"
        save_file({key: w for key, w in tensors.items() if ".1." not in key}, source)
    elif fault == "no tokenizer":
        for file in source.glob("tokenizer*"):
            file.unlink()
    assert quantize(source, "--calibration", tmp_path / "text", *WINDOWS) == 2
    assert message in capsys.readouterr().err and not (source.parent / "out").exists()


@pytest.mark.parametrize("mishap", ["SIGTERM", "full disk", "killed while writing", "killed while publishing"])
def test_a_failure_leaves_no_model_and_the_rerun_works(mishap, source, tmp_path, monkeypatch):
    out, snapshot, rename = tmp_path / "out", tmp_path / "snapshot", Path.rename

    def fail(*arguments):
        if mishap == "killed while publishing" and arguments[0].name != "config.json":
            return rename(*arguments)
        if mishap == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
        shutil.copytree(out, snapshot)  # as SIGKILL would leave it
        raise OSError(errno.ENOSPC, "No space left on device")

    places = {"full disk": (shutil, "copyfile"), "killed while publishing": (Path, "rename")}
    with monkeypatch.context() as patch, pytest.raises(SystemExit) if mishap == "SIGTERM" else contextlib.nullcontext():
        patch.setattr(*places.get(mishap, (ShardWriter, "add")), fail)
        if mishap == "full disk":
            patch.setattr(shutil, "copytree", lambda *arguments: None)
        assert quantize(source) == 2
    assert not any(out.iterdir())
    if mishap.startswith("killed"):
        snapshot.replace(out)
        assert any(out.iterdir()) and not (out / "config.json").exists()
    assert quantize(source) == 0 and len(qmm.nn.load_model(out).model.layers) == 2
    assert not list(out.glob(".*"))


def test_two_runs_cannot_fill_one_folder(source, tmp_path, capsys):
    with folders.filling(tmp_path / "out") as draft:
        (draft / "first").touch()
        assert quantize(source) == 2 and "another run is filling" in capsys.readouterr().err
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["first"]


def test_the_modules_of_sentence_transformers_are_copied(source, tmp_path, capsys):
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    (source / "modules.json").write_text(json.dumps([{"path": "../elsewhere"}]))
    assert quantize(source) == 2 and "outside its folder" in capsys.readouterr().err
    (source / "modules.json").write_text(json.dumps([{"path": path} for path in ("", "1_Pooling", "2_Normalize")]))
    assert quantize(source) == 0
    assert (tmp_path / "out/1_Pooling/config.json").read_text() == '{"pooling_mode_mean_tokens": true}'
