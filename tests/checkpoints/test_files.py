"""Files as people have them: sharded, linked, half downloaded, or made to do harm."""

import json
import os
import time

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file

import qmm
from qmm.checkpoints import patterns
from qmm.checkpoints.documents import MOST_CONFIG_BYTES, MOST_DEPTH
from tests.checkpoints.support import serve_as_hub

LAYER = "model.layers.0.self_attn.k_proj"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16}


def write_json(path, document):
    path.write_text(json.dumps(document))


def point(folder, name, file):
    index = json.loads((folder / INDEX).read_text())
    write_json(folder / INDEX, {"weight_map": index["weight_map"] | {name: file}})


@pytest.fixture
def folder(tmp_path):
    """A GPTQ layer whose every weight is (3 - 8) * 0.5, with its tensors in two shards."""
    folder = tmp_path / "model"
    folder.mkdir()
    shards = {
        FIRST: {f"{LAYER}.qweight": torch.full((4, 8), 0x33333333).int(), "norm.weight": torch.ones(32)},
        SECOND: {f"{LAYER}.qzeros": torch.full((2, 1), 0x77777777).int(), f"{LAYER}.scales": torch.full((2, 8), 0.5)},
    }
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    write_json(folder / INDEX, {"weight_map": {name: file for file, tensors in shards.items() for name in tensors}})
    write_json(folder / "config.json", {"quantization_config": GPTQ})
    return folder


def assert_whole(loaded):
    assert list(loaded) == [f"{LAYER}.weight", "norm.weight"]
    assert torch.equal(qmm.dequantize(loaded[f"{LAYER}.weight"]), torch.full((8, 32), -2.5))


def test_a_layer_may_span_shards(folder):
    save_file({"stray": torch.ones(1)}, folder / "consolidated.safetensors")
    assert_whole(qmm.load(folder))
    assert_whole(qmm.load(str(folder / INDEX)))
    assert qmm.load(folder, device="meta")[f"{LAYER}.weight"].device.type == "meta"


def test_qmms_own_file_ignores_the_config_beside_it(folder):
    qmm.save(folder / "raw.safetensors", {f"{LAYER}.qweight": torch.ones(2)})
    assert list(qmm.load(folder / "raw.safetensors")) == [f"{LAYER}.qweight"]


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def test_a_hub_name_opens_the_caches_links(folder, hub_cache):
    repository, commit = hub_cache / "models--someone--tiny", "0" * 40
    for name in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(repository / "blobs" / str(number))
        (repository / "snapshots" / commit / file.name).symlink_to(f"../../blobs/{number}")
    assert_whole(qmm.load("someone/tiny"))
    with pytest.raises(OSError, match="someone/else is not a local path, and could not be fetched"):
        qmm.load("someone/else")


def test_only_the_indexed_weights_are_fetched(folder, tmp_path, monkeypatch):
    for name in ("consolidated.safetensors", "pytorch_model.bin", "original/params.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    snapshot = tmp_path / "snapshot"
    serve_as_hub(monkeypatch, folder, snapshot)
    assert_whole(qmm.load("someone/tiny"))
    assert set(os.listdir(snapshot)) == {"config.json", INDEX, FIRST, SECOND}


def leave_a_pickle(folder):
    for file in (FIRST, SECOND, INDEX):
        (folder / file).unlink()
    torch.save({}, folder / "pytorch_model.bin")


def header(**tensors):
    text = json.dumps(tensors).encode()
    return len(text).to_bytes(8, "little") + text


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
EMPTY = header(x={"dtype": "F32", "shape": [0, 2**63], "data_offsets": [0, 0]})
HUGE = header(x={"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / SECOND).unlink(), f"{SECOND} is missing"),
        (lambda f: (f / INDEX).unlink(), f"{INDEX} is missing, though {FIRST} is one of several shards"),
        (lambda f: os.truncate(f / SECOND, (f / SECOND).stat().st_size - 1), f"{SECOND} is cut short"),
        (lambda f: os.truncate(f / SECOND, 20), f"{SECOND} is cut short"),
        (lambda f: os.truncate(f / SECOND, 0), f"{SECOND} is cut short"),
        (lambda f: (f / SECOND).write_bytes(HUGE), f"{SECOND} is cut short"),
        (lambda f: (f / SECOND).write_bytes(b"\xff" * 16), f"{SECOND} is cut short or is not a safetensors file"),
        (lambda f: (f / SECOND).write_bytes(EMPTY), f"{SECOND}: x has shape .* which torch cannot hold"),
        (lambda f: (f / SECOND).write_bytes(LFS), f"{SECOND} is a Git LFS pointer"),
        (lambda f: (f / INDEX).write_bytes(LFS), f"{INDEX} is a Git LFS pointer"),
        (lambda f: ((f / SECOND).unlink(), os.mkfifo(f / SECOND)), f"{SECOND} is not a regular file"),
        (leave_a_pickle, "only pytorch_model.bin, and qmm never unpickles"),
        (lambda f: point(f, "ghost", FIRST), f"{FIRST} lacks ghost, which {INDEX} says is in it"),
        (lambda f: point(f, "norm.weight", f"../model/{FIRST}"), f"{INDEX} names .* outside its folder"),
        (lambda f: point(f, "norm.weight", str(f / FIRST)), "outside its folder"),
        (lambda f: point(f, "norm.weight", "a\0b"), "outside its folder"),
        (lambda f: point(f, "norm.weight", 3), f"{INDEX}: weight_map must map"),
        (lambda f: (f / "config.json").write_text('{"a": '), "config.json is not valid JSON"),
        (lambda f: (f / "config.json").write_bytes(b'{"\xff": 1}'), "config.json is not valid JSON"),
        (lambda f: (f / "config.json").write_text("[]"), "config.json must hold a JSON object"),
        (lambda f: os.truncate(f / "config.json", MOST_CONFIG_BYTES + 1), "config.json is too large.* 16 MiB"),
        (lambda f: (f / "config.json").write_text("[" * 10**6), "config.json is nested more than 64"),
        (lambda f: (f / "config.json").write_text('{"a":' * MOST_DEPTH + "[]" + "}" * MOST_DEPTH), "nested more"),
    ],
)
def test_damaged_folders(folder, spoil, message):
    spoil(folder)
    with pytest.raises((ValueError, OSError), match=message) as caught:
        qmm.load(folder)
    assert str(caught.value).startswith(str(folder)) and "\n" not in str(caught.value)


@pytest.mark.parametrize("layer", ["two\nlines", "\x1b[2J", "long" * 5000], ids=["newline", "escape", "long"])
@pytest.mark.parametrize(
    "scale", [torch.ones(1).int(), torch.full((1, 1), torch.nan)], ids=["on opening", "on reading"]
)
def test_a_complaint_is_one_short_line_whatever_the_names(tmp_path, layer, scale):
    codes = torch.zeros(2, 2).to(torch.float8_e4m3fn)
    save_file({f"{layer}.weight": codes, f"{layer}.weight_scale": scale}, tmp_path / "model.safetensors")
    write_json(tmp_path / "config.json", {"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(ValueError, match=r"model\.safetensors.* must (have dtype|be finite)") as caught:
        dict(qmm.load(tmp_path))
    assert str(caught.value).isprintable() and len(str(caught.value)) < 1100


def test_a_version_of_any_length_asks_for_an_upgrade(tmp_path):
    save_file({"x": torch.ones(1)}, tmp_path / "model.safetensors", {"qmm_version": "9" * 5000})
    with pytest.raises(qmm.UnsupportedError, match="upgrade qmm"):
        qmm.load(tmp_path)


def test_a_shard_that_is_cut_after_opening(folder):
    loaded = qmm.load(folder)
    os.truncate(folder / FIRST, 8)
    with pytest.raises(OSError, match=f"{FIRST} no longer holds all of norm.weight"):
        loaded["norm.weight"]


def test_bad_arguments(folder):
    torch.save({}, folder / "weights.pt")
    with pytest.raises(ValueError, match=r"weights\.pt is not a safetensors file, and qmm never unpickles"):
        qmm.load(folder / "weights.pt")
    with pytest.raises(FileNotFoundError, match=r"absent/model\.safetensors is missing"):
        qmm.load("absent/model.safetensors")
    with pytest.raises(TypeError, match="path must be a string or a path"):
        qmm.load(None)
    with pytest.raises(TypeError, match="device must be"):
        qmm.load(folder, device=torch.float16)
    for device in ("gpu", "cuda:99"):
        with pytest.raises(ValueError, match="device must"):
            qmm.load(folder, device=device)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (["("], "is not a valid pattern"),
        (["(" * 9000 + ")" * 9000], "is not a valid pattern"),  # torch.compile raises the recursion limit
        ([r"(.|..|.)+\d$"], "takes too long to match"),
        ([rf"(.|..|.){{,11}}[!{number}]$" for number in range(200)], "takes? too long"),
        (["a{999999999}"], "limit of 1000000 characters"),
        (["((a{999}){999}){999}"], "limit of 1000000 characters"),
        (["(" * 40 + "a" + ")+" * 40], "limit of 1000000 characters"),
        (["(?x)a{9 9 9 9 9 9 9 9 9}"], "has the flag x"),
        (["()" * 100_000], "limit of 20000 characters"),
        (["()" * 2000 + str(number) for number in range(200)], "take too long to compile"),
    ],
    ids=lambda value: value[0][:20] if isinstance(value, list) else "",
)
def test_a_pattern_cannot_hang_the_reader(folder, rules, message, monkeypatch):
    monkeypatch.setattr(patterns, "MOST_SECONDS", 0.2)
    write_json(folder / "config.json", {"quantization_config": GPTQ | {"dynamic": {f"-:{rule}": {} for rule in rules}}})
    start = time.process_time()
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        qmm.load(folder)
    assert time.process_time() - start < 5
