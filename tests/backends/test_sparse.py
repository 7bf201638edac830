"""2:4 sparse weights: the pattern, the compressed layout, and products on the reference and Triton."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qmm
from qmm.formats import ACTIVATION_FORMATS, FORMATS, SPARSE_FORMATS
from qmm.layouts import unswizzle_scales
from qmm.layouts.metadata import compress, expand, pack_metadata, unpack_metadata
from tests.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    HAS_GPU,
    PAIRS,
    SPARSE_KINDS,
    Kind,
    Routing,
    activations,
    assert_is_the_weight,
    assert_same_weight,
    assert_within_contract,
    check_grouped,
    guarded_matmul,
    meta_call,
    ones,
    quantize_on_the_reference,
    seeds,
    sparse_kinds,
)

PORTABLE = ["reference", "triton"]
LAYOUTS = ["int4", "fp8", "nvfp4"]  # one format for each layout of metadata
SPARSE_PAIRS = [pair for pair in PAIRS if pair[0] in SPARSE_FORMATS]
any_kind = st.sampled_from(SPARSE_FORMATS).flatmap(sparse_kinds)


def pruned(w, unit):
    """Keep the two largest units of every four, found by sorting."""
    fours = torch.nn.functional.pad(w, (0, -w.shape[-1] % (4 * unit))).unflatten(-1, (-1, 4, unit))
    order = fours.double().square().sum(-1).argsort(dim=-1, descending=True, stable=True)
    return (fours * (order.argsort(-1) < 2)[..., None]).flatten(-3)[..., : w.shape[-1]]


@pytest.mark.parametrize("format", SPARSE_FORMATS)
@settings(max_examples=4)
@given(experts=st.sampled_from([(), (2,)]), k=st.integers(1, 200), symmetric=st.booleans(), seed=seeds)
def test_quantize_is_pruning_and_then_quantizing(format, experts, k, symmetric, seed):
    torch.manual_seed(seed)
    w, kind = (4 * torch.randn(*experts, 5, k)).round().to(DEVICE), FORMATS[format]  # with many ties
    options = {"symmetric": symmetric or not kind.element.is_integer}
    q, kept = qmm.quantize(w, format, sparse=True, **options), pruned(w, kind.sparse_unit)
    assert q.sparse and q.group_size == {"e4m3": 32, "e8m0": 64}.get(kind.scale, kind.group_size)
    assert_same_weight(q, qmm.quantize(kept, format, sparse=True, **options))
    values = qmm.dequantize(q)
    assert (values[kept == 0] == 0).all() and (values - kept).norm() <= 0.2 * kept.norm()


def test_pairs_are_ranked_by_their_squares_and_scaled_for_what_is_kept():
    w = torch.tensor([[7.0, 0, 6, 6, 3, 3, -6, 6], [3, 3, 0, 6, 3, 3, 6, 0]], device=DEVICE)
    q = qmm.quantize(w, "nvfp4", sparse=True, method="absmax")
    expected = torch.tensor([[0.0, 0, 6, 6, 0, 0, -6, 6], [0, 0, 0, 6, 0, 0, 6, 0]], device=DEVICE)
    torch.testing.assert_close(qmm.dequantize(q), expected)
    assert q.global_scale.item() == pytest.approx(6 / 2688)


@pytest.mark.parametrize(
    ("format", "shape", "columns", "message"),
    [
        ("fp8", (3, 16), [8, 9, 11], r"at most 2 nonzero values in every 4, got 3 in codes\[2, 8:12\]"),
        ("int4", (3, 7), [4, 5, 6], r"got 3 in codes\[2, 4:7\]"),
        ("mxfp4", (3, 16), [8, 11, 12, 15], r"nonzero aligned pairs in every 4, got 4 in codes\[2, 8:16\]"),
        ("int8", (3, 600, 512), [4, 5, 6, 7, 8, 9, 10], r"got 4 in codes\[2, 599, 4:8\]"),
    ],
)
def test_the_first_group_that_breaks_the_pattern_is_named(format, shape, columns, message):
    codes = torch.full(shape, FORMATS[format].element.zero_code, dtype=torch.uint8)
    codes.view(-1, shape[-1])[-1, columns] = 1
    with pytest.raises(ValueError, match=message):
        qmm.Quantized(format, codes, None, sparse=True)


def test_zero_is_the_zero_point():
    codes, zeros = torch.tensor([[3, 3, 8, 8] * 4 + [8, 1, 5, 5] * 4], dtype=torch.uint8), torch.tensor([[3, 5]])
    assert qmm.Quantized("int4", codes, None, group_size=16, zeros=zeros, sparse=True).sparse
    with pytest.raises(ValueError, match=r"got 3 in codes\[0, 16:20\]"):
        qmm.Quantized("int4", codes, None, group_size=16, sparse=True)


@pytest.mark.parametrize("backend", PORTABLE)
def test_negative_zero_is_zero(backend):
    codes = torch.tensor([-0.0, -0.0, 1, 2]).repeat(128, 32).to(DEVICE, torch.float8_e4m3fn)
    q, a = qmm.Quantized("fp8", codes, None, sparse=True), torch.tensor([[1, 2, 3, 4] * 32]).to(DEVICE, BF16)
    assert q.codes[0, :2].tolist() == [0, 0] and codes.view(torch.uint8)[0, 0] == 0x80
    assert (qmm.matmul(a, *qmm.pack(q), backend=backend) == 352).all()


@pytest.mark.parametrize("format", LAYOUTS)
@settings(max_examples=10)
@given(blocks=st.integers(1, 2), tiles=st.integers(1, 3), seed=seeds)
def test_compression_and_metadata_round_trip(format, blocks, tiles, seed):
    kind, codes = FORMATS[format], Kind(format, sparse=True).random(64 * blocks, 128 * tiles, seed).codes
    kept, nibbles = compress(codes, codes != kind.element.zero_code, kind)
    assert kept.shape == (64 * blocks, 64 * tiles) and ((nibbles & 3) < (nibbles >> 2)).all()
    assert torch.equal(expand(kept, nibbles, torch.full_like(codes, kind.element.zero_code), kind), codes)
    assert torch.equal(unpack_metadata(pack_metadata(nibbles, kind), kind), nibbles)


@pytest.mark.parametrize("format", LAYOUTS)
def test_metadata_is_where_the_mma_reads_it(format):
    kind, choices = FORMATS[format], torch.tensor(list(itertools.combinations(range(4), 2)))
    unit, words_a_lane = kind.sparse_unit, 2 // kind.sparse_unit
    places = choices[torch.randint(6, (128, 64 // unit))]
    nonzero = torch.zeros(128, 64 // unit, 4, dtype=torch.uint8).scatter(2, places, 1).flatten(1)
    codes = nonzero.repeat_interleave(unit, 1) + kind.element.zero_code
    words = qmm.pack(qmm.Quantized(format, codes, None, sparse=True))[0]._words
    assert words.shape == (2, 2, 4, 32 * (kind.element.bits + words_a_lane))

    block, tile, strip, g, t, w, nibble = torch.meshgrid(
        *map(torch.arange, (2, 2, 4, 8, 4, words_a_lane, 8)), indexing="ij"
    )
    if kind.element.is_integer:
        row, column = nibble // 4, 64 * w + 16 * t + 4 * (nibble % 4)
    else:
        row, column = t % 2, unit * (64 * w + 32 * (t // 2) + 4 * nibble)
    stored = words[block, tile, strip, 32 * kind.element.bits + (4 * g + t) * words_a_lane + w] >> 4 * nibble
    expected = places[64 * block + 16 * strip + 2 * g + row, (128 * tile + column) // (4 * unit)]
    assert torch.equal(torch.stack((stored & 3, stored >> 2 & 3), -1), expected)


@settings(max_examples=60)
@given(kind=any_kind, experts=st.integers(0, 2), n=st.integers(1, 140), k=st.integers(1, 400), seed=seeds)
def test_unpack_inverts_pack(kind, experts, n, k, seed):
    q = kind.stack(experts, n, k, seed) if experts else kind.random(n, k, seed)
    assert_same_weight(qmm.unpack(*qmm.pack(q)), q)


def test_round_trip_across_chunks_of_rows():
    q = Kind("int4", 32, zeros=True, sparse=True).stack(2, 300, 1000)
    assert_same_weight(qmm.unpack(*qmm.pack(q)), q)


def test_nvfp4_packs_to_under_two_thirds():
    w = torch.empty(4096, 4096, dtype=BF16, device="meta")
    dense, sparse = (qmm.pack(qmm.quantize(w, "nvfp4", method="absmax", sparse=flag)) for flag in (False, True))
    assert sum(half.nbytes for half in sparse) <= 0.63 * sum(half.nbytes for half in dense)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("kind", SPARSE_KINDS, ids=str)
def test_identity_returns_the_weight(dtype, kind):
    q, identity = kind.random(70, 162), torch.eye(162, dtype=dtype, device=DEVICE)
    config = None if HAS_GPU else qmm.Config(tile_m=256, tile_n=128)  # the interpreter's time goes by programs
    assert_is_the_weight(qmm.matmul(identity, *qmm.pack(q), backend="triton", config=config), q)


@settings(max_examples=60 if HAS_GPU else 10)
@given(kind=any_kind, m=st.integers(0, 20), n=st.integers(1, 140), k=st.integers(1, 500), seed=seeds)
def test_any_description(kind, m, n, k, seed):
    q, a, bias = kind.random(n, k, seed), activations(m, k, dtype=(BF16, FP16)[seed % 2]), activations(n)
    assert_within_contract(guarded_matmul(a, qmm.pack(q), FP32, bias=bias, backend="triton"), a, q, bias=bias)


@pytest.mark.parametrize("config", [qmm.Config(tile_n=64, split_k=3), qmm.Config(tile_n=256, stages=2)], ids=str)
def test_split_and_wide_tiles(config):
    q, a = Kind("int4", sparse=True).random(200, 400), activations(5, 400)
    assert_within_contract(guarded_matmul(a, qmm.pack(q), BF16, backend="triton", config=config), a, q)


@pytest.mark.parametrize("act", ACTIVATION_FORMATS)
@pytest.mark.parametrize("format", SPARSE_FORMATS)
def test_every_pair_on_triton(format, act, monkeypatch):
    quantize_on_the_reference(monkeypatch)
    q, a = Kind(format, sparse=True).random(64, 100), activations(1, 100)
    assert_within_contract(qmm.matmul(a, *qmm.pack(q), act=act, backend="triton"), a, q, act=act)


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize(("format", "act"), [*SPARSE_PAIRS, ("int4", None), ("nvfp4", None)])
def test_a_sparse_stack(backend, format, act, monkeypatch):
    quantize_on_the_reference(monkeypatch)
    check_grouped(Kind(format, sparse=True), Routing((2, 0, 3)), 64, 200, act=act, backend=backend)


@pytest.mark.parametrize(
    ("format", "act", "group_size"), [("nvfp4", "nvfp4", 32), ("mxfp4", "mxfp8", 64), ("int4", "nvfp4", 16)]
)
def test_act_doubles_its_group_for_a_block_scaled_weight(format, act, group_size):
    packed, a = qmm.pack(Kind(format, sparse=True).random(64, 128), act=act), activations(2, 128)
    given = qmm.quantize_activations(a, act, group_size=group_size, sparse=True)
    assert torch.equal(qmm.matmul(a, *packed, backend="reference"), qmm.matmul(given, *packed, backend="reference"))


@pytest.mark.parametrize("sparse_weight", [False, True])
@pytest.mark.parametrize(
    ("format", "options"),
    [("fp8", {}), ("fp8", {"sparse": True, "group_size": 128}), ("nvfp4", {}), ("mxfp4", {"group_size": 64})],
    ids=str,
)
def test_activations_in_either_order_serve_either_weight(sparse_weight, format, options):
    q = Kind(format, sparse=sparse_weight, act=format).random(64, 150)
    a = qmm.quantize_activations(activations(3, 150), format, **options)
    assert_within_contract(qmm.matmul(a, *qmm.pack(q), backend="triton"), a, q)


def test_the_layout_of_activations_for_a_sparse_mma():
    q = Kind("mxfp4", sparse=True).random(3, 192)
    a = qmm.Activations.from_codes("mxfp4", q.codes, q.scales, sparse=True)
    assert a.group_size == 64 and torch.equal(a._codes, q.codes[:, ::2] | q.codes[:, 1::2] << 4)
    slots = unswizzle_scales(a._group_scales, 128, 8)
    assert torch.equal(slots[:3, [0, 1, 4]], q.scales) and slots.count_nonzero() == q.scales.numel()
    assert torch.equal(qmm.dequantize(a), qmm.dequantize(q))


def test_compiling_keeps_the_order_of_activations():
    packed, x = qmm.pack(Kind("mxfp8", sparse=True).random(64, 128)), activations(3, 128)

    def layer(x):
        return qmm.matmul(qmm.quantize_activations(x, "mxfp8", sparse=True), *packed, backend="reference")

    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True, dynamic=True)(x), layer(x))


@pytest.mark.parametrize("arch", ["sm_90", "sm_120", "gfx942"])
@pytest.mark.parametrize(("format", "act"), [("int8", None), ("nvfp4", "nvfp4")])
def test_listed_tiles_are_accepted(arch, format, act):
    configs = qmm.supported_configs(format, act=act, sparse=True, arch=arch, backend="triton")
    assert {config.tile_k for config in configs} == {128}
    for config in (None, configs[0], configs[-1]):
        call = meta_call(format, 4096, 4096, 4096, act=act, sparse=True)
        assert qmm.explain(*call, arch=arch, backend="triton", config=config).kernel == "dot"


CODES = torch.full((4, 32), 8, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qmm.quantize(ones(4, 32), "int4_fp8", sparse=True), "with sparse=True, got 'int4_fp8'"),
        (lambda: qmm.Quantized("int4_fp8", CODES, None, sparse=True), "with sparse=True, got 'int4_fp8'"),
        (lambda: qmm.quantize(ones(4, 32), "nvfp4", group_size=16, sparse=True), "sparse nvfp4 must be 32, got 16"),
        (lambda: qmm.quantize(ones(4, 32), "int4", sparse="2:4"), "sparse must be False or True, got '2:4'"),
        (lambda: qmm.Quantized("int4", CODES, None, offsets=torch.ones(4, 1), sparse=True), "offsets must be None"),
        (lambda: qmm.Quantized("int4", CODES, None, group_index=0 * CODES[0], sparse=True), "group_index must be None"),
        (lambda: qmm.quantize_activations(ones(4, 32), "mxfp4", group_size=128), "must be 32 or 64, got 128"),
        (lambda: qmm.pack(Kind("int4").random(4, 32), out=qmm.pack(SPARSE_KINDS[0].random(4, 32))), "sparse False and"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
