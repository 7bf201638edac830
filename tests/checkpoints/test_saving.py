"""qmm's own files."""

import json
import os
import resource

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import qmm
from qmm.checkpoints import native
from qmm.checkpoints.bits import pack_bits, unpack_bits
from qmm.checkpoints.container import DTYPES
from qmm.checkpoints.saving import ShardWriter
from qmm.formats import FORMATS
from tests.support import (
    DEVICE,
    KINDS,
    ROOT,
    SPARSE_KINDS,
    Kind,
    assert_same_weight,
    kinds,
    limited,
    run_examples,
    seeds,
    stacked,
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def q():
    return Kind("int4", 32, zeros=True).random(8, 96, device="cpu")


@given(bits=st.sampled_from([4, 6, 8]), count=st.integers(1, 30), seed=seeds)
def test_a_packed_row_is_one_little_endian_number(bits, count, seed):
    codes = torch.randint(2**bits, (count,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    packed = pack_bits(codes, bits)
    assert int.from_bytes(packed.tolist(), "little") == sum(code << bits * i for i, code in enumerate(codes.tolist()))
    assert torch.equal(unpack_bits(packed, bits, count), codes)


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=15)
@given(data=st.data(), experts=st.integers(0, 2), n=st.integers(1, 140), k=st.integers(1, 300), seed=seeds)
def test_round_trip(tmp_path, format, data, experts, n, k, seed):
    kind = data.draw(kinds(format))
    q = stacked([kind.random(n, k, seed + e) for e in range(experts)]) if experts else kind.random(n, k, seed)
    if data.draw(st.booleans()):
        q = q._replace(act="fp8", act_scale=torch.tensor(0.3, device=DEVICE))
    qmm.save(tmp_path / "q.safetensors", {"layer.weight": q})
    loaded = qmm.load(tmp_path / "q.safetensors", device=DEVICE)
    assert list(loaded) == ["layer.weight"] and loaded.shape("layer.weight") == q.shape
    assert_same_weight(loaded["layer.weight"], q)


@pytest.mark.parametrize(("format", "bits"), [("int4", 4.125), ("nvfp4", 4.5), ("mxfp6_e2m3", 6.25), ("mxfp8", 8.25)])
def test_files_are_bit_packed(file, format, bits):
    qmm.save(file, {"w": Kind(format).random(256, 512)})
    assert 0 < file.stat().st_size - 256 * 512 * bits / 8 < 1024


def test_a_state_dict_survives_a_cast_and_another_writer(file):
    weights = {f"{number}.weight": kind.random(5, 70, device="cpu") for number, kind in enumerate(KINDS)}
    state = {name: tensor for key, q in weights.items() for name, tensor in native.flatten(key, q).items()}
    assert not any(name.endswith(".weight") or tensor.is_floating_point() for name, tensor in state.items())
    for write in (lambda: save_file(state, file), lambda: qmm.save(file, state)):
        write()
        loaded = qmm.load(file)
        assert loaded.keys() == weights.keys()
        for key, q in weights.items():
            assert_same_weight(loaded[key], q)


def test_plain_tensors_come_back_whatever_their_memory(file):
    base = torch.randn(6, 8)
    tensors = {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "slice": base[1:4, ::2],
        "expanded": base[0].expand(3, 8),
        "parameter": torch.nn.Parameter(base),
        "scalar": base[0, 0],
        "empty": base[:0],
        "conjugate": torch.view_as_complex(base.view(6, 4, 2)).conj(),
        "naïve.qweight": base.int(),
    } | {name: torch.ones(3).to(dtype) for name, dtype in DTYPES.items()}
    qmm.save(file, tensors)
    loaded = qmm.load(file)
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (loaded[name].dtype, loaded[name].tolist()) == (tensor.dtype, tensor.tolist()), name


def test_a_loaded_file_can_be_saved_over(file, q):
    qmm.save(file, {"w": q, "b": torch.ones(3)})
    loaded = qmm.load(file)
    loaded["b"].zero_()
    qmm.save(file, loaded)
    assert_same_weight(qmm.load(file)["w"], q)
    qmm.save(file, {})
    assert len(qmm.load(file)) == 0 and loaded["b"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("entries", "error", "message"),
    [
        (lambda q: {"w": q, "w_qmm_codes": q.codes}, ValueError, "both need the name 'w_qmm_codes'"),
        (lambda q: {"w": q.codes} | native.flatten("w", q), ValueError, "both need the name 'w'"),
        (lambda q: {"w": q, "w_qmm_scales": q}, ValueError, "both need the name 'w_qmm_scales'"),
        (lambda q: {"w_qmm_description": q.codes[0]}, ValueError, "w: the description is not valid JSON"),
        (lambda q: {"__metadata__": q.codes}, ValueError, "keeps for itself"),
        (lambda q: {"w": qmm.pack(q)[0]}, TypeError, "got Packed"),
        (lambda q: {"w": q.to("meta")}, ValueError, "meta tensor"),
        (lambda q: {"w": torch.eye(2).to_sparse()}, TypeError, "dense tensor"),
        (lambda q: {"w": torch.ones(2, dtype=torch.complex128)}, TypeError, "got torch.complex128"),
        (lambda q: {0: q}, TypeError, "must be a string, got int"),
        (lambda q: q, TypeError, "must be a mapping"),
    ],
)
def test_a_refused_save_leaves_the_old_file(file, q, entries, error, message):
    file.write_bytes(b"old")
    with pytest.raises(error, match=message):
        qmm.save(file, entries(q))
    assert file.read_bytes() == b"old" and list(file.parent.iterdir()) == [file]


def test_running_out_of_room_leaves_the_old_file(file):
    file.write_bytes(b"old")
    with (
        pytest.raises(OSError, match=r"weights\.safetensors could not be written"),
        limited(resource.RLIMIT_FSIZE, 1 << 20),
    ):
        qmm.save(file, {"w": torch.ones(1 << 20)})
    assert file.read_bytes() == b"old" and list(file.parent.iterdir()) == [file]


def test_a_path_that_cannot_be_a_file(tmp_path, q):
    with pytest.raises(OSError, match="got a folder"):
        qmm.save(tmp_path, {"w": q})
    with pytest.raises(FileNotFoundError, match="absent is missing"):
        qmm.save(tmp_path / "absent" / "w.safetensors", {"w": q})


def test_permissions_follow_the_umask_and_then_the_old_file(file, q):
    umask = os.umask(0o027)
    try:
        qmm.save(file, {"w": q})
    finally:
        os.umask(umask)
    assert file.stat().st_mode & 0o777 == 0o640
    file.chmod(0o604)
    qmm.save(file, {"w": q})
    assert file.stat().st_mode & 0o777 == 0o604


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "shape": None}, "version 2 of qmm's format, and this release reads 1: upgrade qmm"),
        ({"rotated": True}, "has 'rotated', which this release does not know"),
        ({"tensors": {"codes": "uint8", "positions": "uint8"}}, r"w_qmm_codes must have shape \[8, 24\]"),
        ({"tensors": {"codes": "uint8", "mask": "uint8"}}, "has 'mask', which this release does not know"),
        ({"tensors": {"codes": "uint8", "offsets": "float16"}}, "w_qmm_offsets is missing"),
        ({"tensors": {"codes": "uint8", "scales": "float32"}}, "w_qmm_scales must have dtype torch.int32"),
        ({"tensors": {"codes": "uint8", "scales": "nn"}}, "dtype of scales must be"),
        ({"tensors": []}, "must include codes"),
        ({"shape": [8, 2**60]}, r"w_qmm_codes must have shape \[8, \d+\], got \[8, 48\]"),
        ({"shape": [8, "96"]}, "list of integers"),
        ({"format": "int3"}, "format must be"),
    ],
)
def test_a_description_that_cannot_be_followed(file, q, change, message):
    description = native.encode_description(native.to_tensors(q)[0] | change)
    save_file(native.flatten("w", q) | {"w_qmm_description": description}, file)
    with pytest.raises(ValueError, match=rf"weights\.safetensors: w: .*{message}"):
        qmm.load(file)


def test_a_file_of_a_later_version(file):
    save_file({"w": torch.ones(1)}, file, {"qmm_version": "2"})
    with pytest.raises(qmm.UnsupportedError, match=r"weights\.safetensors: it is in version 2"):
        qmm.load(file)


def test_shards_are_written_as_they_fill(tmp_path, q):
    folder, keys = tmp_path, [f"{number}.weight" for number in range(5)]
    with ShardWriter(folder, shard_bytes=2000) as writer:
        for key in keys:
            writer.add(key, q)
        assert sum(path.is_file() for path in folder.rglob("*")) == 2
        with pytest.raises(FileNotFoundError, match="holds no safetensors file"):
            qmm.load(folder)
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    assert sorted(os.listdir(folder)) == [*shards, "model.safetensors.index.json"]
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: shard for shard in shards for name in load_file(folder / shard)}
    assert list(qmm.load(folder)) == keys
    assert_same_weight(qmm.load(folder)[keys[-1]], q)


def test_a_failed_writer_leaves_no_checkpoint(tmp_path, q):
    with pytest.raises(ValueError, match="both need the name"), ShardWriter(tmp_path, shard_bytes=1) as writer:
        for key in "aba":
            writer.add(key, q)
    with pytest.raises(FileNotFoundError, match="holds no safetensors file"):
        qmm.load(tmp_path)


def test_every_release_opens_version_1():
    """The file holds each weight beside its values. Never write it again: it stands for the files that users keep."""
    loaded = qmm.load(ROOT / "tests/data/version_1.safetensors")
    weights = {key.removesuffix(".weight"): q for key, q in loaded.items() if isinstance(q, qmm.Quantized)}
    assert len(weights) == 17 and len(loaded) == 34
    for name, q in weights.items():
        assert torch.equal(qmm.dequantize(q), loaded[f"{name}.values"]), name
    assert (weights["calibrated"].act, weights["calibrated"].act_scale) == ("fp8", 0.25)


@pytest.mark.parametrize("kind", SPARSE_KINDS, ids=str)
def test_sparse_weights_come_back_sparse(kind, file):
    weights = {"one": kind.random(130, 203), "stack": kind.stack(3, 5, 64), "least": kind.random(1, 1)}
    qmm.save(file, weights)
    for key, q in weights.items():
        assert_same_weight(qmm.load(file, device=DEVICE)[key], q)
    assert load_file(file)["stack_qmm_codes"].shape == (3, 5, 32 * FORMATS[kind.format].element.bits // 8)


def test_a_sparse_stack_of_several_chunks(file):
    q = Kind("int4", 32, zeros=True, sparse=True).stack(2, 300, 1024)
    qmm.save(file, {"w": q})
    assert_same_weight(qmm.load(file, device=DEVICE)["w"], q)


def test_sparse_codes_are_stored_as_the_manual_says():
    codes = torch.tensor([[8, 3, 8, 12, 8, 8, 5, 8, 1]], dtype=torch.uint8)
    stored = native.flatten("w", qmm.Quantized("int4", codes, None, sparse=True))
    assert stored["w_qmm_codes"].tolist() == [[0xC3, 0x58, 0x01]]
    assert stored["w_qmm_positions"].tolist() == [[0b10_00_11_01, 0b01_00]]
    with pytest.raises(ValueError, match=r"w: positions must name two places"):
        native.unflatten("w", stored | {"w_qmm_positions": torch.tensor([[0b01_01_11_01, 4]], dtype=torch.uint8)})


def test_a_release_without_sparse_weights_refuses_them(monkeypatch):
    monkeypatch.delitem(native._FIELD_DTYPES, "positions")
    with pytest.raises(qmm.UnsupportedError, match="has 'positions', which this release does not know: upgrade"):
        qmm.load(ROOT / "tests/data/version_1_sparse.safetensors")


def test_every_release_opens_version_1s_sparse_weights():
    """Never write the file again: it stands for the files that users keep."""
    loaded = qmm.load(ROOT / "tests/data/version_1_sparse.safetensors")
    assert len(loaded.quantized) == 6
    for key in loaded.quantized:
        assert loaded[key].sparse and torch.equal(qmm.dequantize(loaded[key]), loaded[key.replace("weight", "values")])


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("docs/checkpoints.md")
    exact = names["a"].float() @ names["w"].float().T
    assert (names["y"] - exact).norm() < 0.15 * exact.norm()
