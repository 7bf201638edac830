import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import qmm
from qmm.formats import ACTIVATION_FORMATS, FORMATS, ceil_div
from qmm.layouts import from_mma_view, swizzle_scales, to_mma_view, unswizzle_scales
from qmm.tensors.nibbles import Nibbles, join_nibbles
from tests.support import BLOCK_SCALED_KINDS, DEVICE, KINDS, Kind, assert_same_weight, kinds, seeds, shared


@pytest.mark.parametrize("format", FORMATS)
@given(data=st.data(), n=st.integers(1, 300), k=st.integers(1, 700), seed=seeds)
def test_unpack_inverts_pack(format, data, n, k, seed):
    act = data.draw(st.sampled_from([None, format, "mxfp8"])) if format in ACTIVATION_FORMATS else None
    q = dataclasses.replace(data.draw(kinds(format)), act=act).random(n, k, seed)
    assert_same_weight(qmm.unpack(*qmm.pack(q)), q)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_round_trip_across_chunks_of_rows(kind):
    q = kind.random(700, 1000)
    assert_same_weight(qmm.unpack(*qmm.pack(q)), q)


def test_pack_takes_strided_tensors_and_shares_no_memory():
    plain = Kind("int4", 32, zeros=True, global_scale="rows", group_index="even").random(64, 128)
    fields = {name: x.T.contiguous().T if x.ndim == 2 else x for name, x in plain._tensors().items()}
    q = qmm.Quantized("int4", group_size=32, act="fp8", act_scale=0.5, **fields)
    packed = qmm.pack(q)
    back = qmm.unpack(*packed)
    assert_same_weight(back, q)
    assert all(x.is_contiguous() for x in tree_leaves(packed))
    storages = [{x.untyped_storage().data_ptr() for x in tree_leaves(bundle)} for bundle in (q, packed, back)]
    assert not storages[0] & storages[1] and not storages[1] & storages[2]


@pytest.mark.parametrize("shape", [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 28672)])
@pytest.mark.parametrize("format", FORMATS)
def test_packed_size_is_within_three_percent_of_ideal(format, shape):
    q = qmm.quantize(torch.empty(shape, dtype=torch.bfloat16, device="meta"), format, method="absmax")
    ideal = q.codes.numel() * FORMATS[format].element.bits // 8 + q.scales.nbytes
    assert ideal <= sum(half.nbytes for half in qmm.pack(q)) <= 1.03 * ideal


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_reloading_keeps_every_address(kind):
    packed = qmm.pack(kind.random(70, 200, seed=1))
    addresses = [x.data_ptr() for x in tree_leaves(packed)]
    q = kind.random(70, 200, seed=2)
    assert qmm.pack(q, out=packed) == packed
    assert [x.data_ptr() for x in tree_leaves(packed)] == addresses
    assert all(map(torch.equal, tree_leaves(packed), tree_leaves(qmm.pack(q))))


def test_a_refused_reload_leaves_the_weight_alone():
    q = Kind("int4").random(64, 128)
    packed = qmm.pack(q)
    with pytest.raises(ValueError, match="same kind and shape, got k 256 and 128"):
        qmm.pack(Kind("int4").random(64, 256), out=packed)
    assert_same_weight(qmm.unpack(*packed), q)


def test_act_overrides_the_weights_and_drops_a_foreign_calibration():
    q = qmm.Quantized("fp8", torch.zeros(4, 32, dtype=torch.uint8, device=DEVICE), None, act="fp8", act_scale=0.25)
    assert qmm.unpack(*qmm.pack(q, act="fp8")).act_scale == 0.25
    other = qmm.unpack(*qmm.pack(q, act="int8"))
    assert (other.act, other.act_scale) == ("int8", None)


@given(
    rows=st.integers(0, 300),
    cols=st.integers(0, 19),
    groups=st.sampled_from([(), (1,), (3,)]),
    dtype=st.sampled_from([torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu]),
)
def test_scale_layouts_round_trip(rows, cols, groups, dtype):
    s = torch.randint(1, 127, (*groups, rows, cols), dtype=torch.uint8)
    tiles = swizzle_scales(s.view(dtype))
    assert tiles.dtype == dtype
    assert tiles.view(torch.uint8).count_nonzero() == s.numel()
    assert torch.equal(unswizzle_scales(tiles, rows, cols).view(torch.uint8), s)
    view = to_mma_view(tiles, rows, cols)
    assert view.shape == (32, 4, ceil_div(rows, 128), 4, ceil_div(cols, 4), *(groups or (1,)))
    assert view.data_ptr() == tiles.data_ptr()
    assert torch.equal(from_mma_view(view).view(torch.uint8).flatten(), tiles.view(torch.uint8).flatten())
    r, c = torch.arange(rows)[:, None], torch.arange(cols)
    seen = view.view(torch.uint8)[r % 32, r % 128 // 32, r // 128, c % 4, c // 4]
    assert torch.equal(seen.permute(2, 0, 1).reshape(s.shape), s)


def test_swizzle_matches_torchao():
    vectors = load_file(shared("conformance/numeric/swizzle.safetensors"))
    names = [name for name in vectors if name.endswith(".input")]
    assert names
    for name in names:
        expected = vectors[name.replace(".input", ".blocked")]
        assert torch.equal(swizzle_scales(vectors[name]).view(torch.uint8), expected.view(torch.uint8)), name


def test_scale_layouts_refuse_wrong_shapes():
    with pytest.raises(ValueError, match=r"must have shape \[1024\]"):
        unswizzle_scales(torch.zeros(512), 129, 4)
    with pytest.raises(ValueError, match=r"\[rows, cols\]"):
        swizzle_scales(torch.zeros(5))
    with pytest.raises(ValueError, match="row_tiles"):
        from_mma_view(torch.zeros(32, 4, 1, 2, 1, 1))


@pytest.mark.parametrize(
    "kind", [x for x in KINDS + BLOCK_SCALED_KINDS if FORMATS[x.format].element.bits == 4], ids=str
)
@pytest.mark.parametrize("shape", [(70, 200), (3, 64, 256)])
def test_nibbles_pack_to_the_same_bits_as_bytes(kind, shape):
    q = kind.random(*shape) if len(shape) == 2 else kind.stack(*shape)
    if q.scales is not None and kind.format != "nvfp4":  # one large code, in either nibble, sets a row's factors
        q.codes[..., :2, :] = FORMATS[kind.format].element.zero_code
        q.codes[..., 0, 4], q.codes[..., 1, 5] = 15, 15
    fields = {"scales": None} | q._tensors() | {"codes": join_nibbles(q.codes)}
    nibbles = Nibbles(q.format, group_size=q.group_size, act=q.act, **fields)
    assert_same_weight(nibbles._widened(), q)
    for ours, theirs in zip(qmm.pack(nibbles), qmm.pack(q), strict=True):
        torch.testing.assert_close(ours._tensors(), theirs._tensors(), rtol=0, atol=0)
