"""Every backend against the reference."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import qmm
from qmm.formats import ACTIVATION_FORMATS, FORMATS
from tests.support import (
    BACKENDS,
    BF16,
    BLOCK_SCALED_KINDS,
    DEVICE,
    FP16,
    FP32,
    HAS_GPU,
    KERNEL_BACKENDS,
    KINDS,
    PAIRS,
    Kind,
    activations,
    assert_is_the_weight,
    assert_within_contract,
    guarded_matmul,
    kinds,
    make_unfoldable,
    seeds,
)
from tests.tilings import (
    CUTE_PAIRS,
    DIRECT,
    MAIN_LOOPS,
    PAIR_TILINGS,
    TILINGS,
    TWO_DECODERS,
    UNFILLED,
    cute,
    name,
    wgmma,
)


@pytest.mark.parametrize(("backend", "config"), MAIN_LOOPS, ids=name)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name)
@pytest.mark.parametrize("kind", KINDS, ids=str)
@settings(max_examples=3)
@given(m=st.integers(1, 40), n=st.sampled_from([1, 67, 100, 130]), k=st.integers(1, 450), seed=seeds)
def test_every_decoder(backend, config, dtype, kind, m, n, k, seed):
    k += 300 * (kind.group_index == "uneven")  # with one group it would be even
    q, a, bias = kind.random(n, k, seed), activations(m, k, dtype=dtype), activations(n, dtype=dtype)
    assert_within_contract(
        guarded_matmul(a, qmm.pack(q), dtype, bias=bias, backend=backend, config=config), a, q, bias=bias
    )


@pytest.mark.parametrize(("backend", "config"), MAIN_LOOPS, ids=name)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name)
@pytest.mark.parametrize("kind", KINDS + BLOCK_SCALED_KINDS, ids=str)
def test_identity_returns_the_weight(backend, config, dtype, kind):
    q = kind.random(70, 160)
    identity = torch.eye(160, dtype=dtype, device=DEVICE)
    y = qmm.matmul(identity, *qmm.pack(q), act="none", backend=backend, config=config)
    assert_is_the_weight(y, q)


@pytest.mark.parametrize(("backend", "config"), TILINGS, ids=name)
@settings(max_examples=6 if HAS_GPU else 2)
@given(m=st.integers(1, 300), n=st.integers(1, 520), k=st.integers(1024, 1500), seed=seeds)
def test_every_tiling(backend, config, m, n, k, seed):
    m = m % (3 * config.tile_m) + 1
    q, a, bias = Kind("int4", global_scale="rows").random(n, k, seed), activations(m, k), activations(n, dtype=FP32)
    assert_within_contract(
        guarded_matmul(a, qmm.pack(q), BF16, bias=bias, backend=backend, config=config), a, q, bias=bias
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "config"), TILINGS, ids=name)
def test_more_tiles_than_processors_and_the_same_bits_each_time(backend, config):
    q, a = Kind("int4").random(9000, 2200), activations(1100, 2200)
    packed = qmm.pack(q)
    y = guarded_matmul(a, packed, BF16, backend=backend, config=config)
    assert_within_contract(y, a, q)
    assert all(torch.equal(qmm.matmul(a, *packed, backend=backend, config=config), y) for _ in range(10))


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=8)
@given(data=st.data(), m=st.integers(0, 20), n=st.integers(1, 140), k=st.integers(1, 1100), seed=seeds)
def test_any_description(backend, format, data, m, n, k, seed):
    q = data.draw(kinds(format)).random(n, k, seed)
    a = activations(m, k, dtype=data.draw(st.sampled_from([BF16, FP16])))
    assert_within_contract(qmm.matmul(a, *qmm.pack(q), out_dtype=FP32, backend=backend), a, q)


@pytest.mark.parametrize("backend", KERNEL_BACKENDS)
@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("m", [1, 7, 16, 50, 130])
def test_planned_kernels_on_gaussian_weights(backend, format, m):
    q, a = qmm.quantize(activations(192, 1536) * 0.02, format), activations(m, 1536)
    assert_within_contract(qmm.matmul(a, *qmm.pack(q), backend=backend), a, q)


@pytest.mark.small
@pytest.mark.parametrize(
    ("backend", "config"), [*MAIN_LOOPS, cute(wgmma(16, 128, 4, 4, 3)), ("triton", qmm.Config(split_k=2))], ids=name
)
@pytest.mark.parametrize(("out_dtype", "bias_dtype"), [(FP32, FP16), (FP16, BF16)], ids=name)
@pytest.mark.parametrize("n", [77, 80])
def test_output_and_bias_dtypes(backend, config, out_dtype, bias_dtype, n):
    q, a, bias = Kind("int4").random(n, 400), activations(5, 400), activations(n + 1, dtype=bias_dtype)[1:]
    y = guarded_matmul(a, qmm.pack(q), out_dtype, bias=bias, backend=backend, config=config)
    assert_within_contract(y, a, q, bias=bias)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize(("format", "act"), PAIRS)
@settings(max_examples=5)
@given(data=st.data(), m=st.integers(0, 20), n=st.integers(64, 140), k=st.integers(1, 600), seed=seeds)
def test_listed_pairs(backend, format, act, data, m, n, k, seed):
    q = data.draw(kinds(format)).random(n, k, seed)
    a, bias = activations(m, k, dtype=data.draw(st.sampled_from([BF16, FP16, FP32]))), activations(n)
    y = qmm.matmul(a, *qmm.pack(q, act=act), bias=bias, out_dtype=FP32, backend=backend)
    assert_within_contract(y, a, q, bias=bias, act=act)


@pytest.mark.parametrize("act", ACTIVATION_FORMATS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_pair_on_triton(format, act):
    q, a = Kind(format).random(64, 200), activations(3, 200)
    assert_within_contract(qmm.matmul(a, *qmm.pack(q), act=act, backend="triton"), a, q, act=act)


@pytest.mark.parametrize(("backend", "config"), PAIR_TILINGS, ids=name)
@pytest.mark.parametrize(("kind", "act"), CUTE_PAIRS, ids=str)
@settings(max_examples=3)
@given(m=st.integers(1, 150), n=st.integers(64, 300), k=st.integers(300, 900), seed=seeds)
def test_pairs_on_8_bit_mma(backend, config, kind, act, m, n, k, seed):
    q, a, bias = kind.random(n, k, seed), activations(m, k), activations(n)
    packed = qmm.pack(q, act=act)
    emulated = qmm.explain(a, *packed, backend=backend, config=config, arch="sm_90").emulated
    assert emulated == (backend == "triton" and kind.format == "mxfp4")
    assert_within_contract(
        guarded_matmul(a, packed, BF16, bias=bias, backend=backend, config=config), a, q, bias=bias, act=act
    )


@pytest.mark.cute
@pytest.mark.parametrize("m", [1, 71, 72, 73, 143, 144, 145, 217, 289])
def test_a_ragged_tile_ignores_what_its_stage_held(m):
    """Tokens come in halves of 72 here."""
    q, a = Kind("int4_fp8", scales=None, act="fp8").random(200, 700), activations(m, 700)
    packed, options = qmm.pack(q), {"backend": "cute", "config": wgmma(144, 128, 8, 3)}
    qmm.matmul(activations(144 * 70, 700), *packed, **options)  # which leaves other tokens in every SM
    assert_within_contract(guarded_matmul(a, packed, BF16, **options), a, q)


@pytest.mark.cute
@pytest.mark.parametrize(("kind", "config"), UNFILLED, ids=name)
def test_every_width_of_a_tile(kind, config):
    q = kind.random(132 * config.tile_n - 6, 384)  # whole waves, which leave no room to spread M over more tiles
    packed, a, bias = qmm.pack(q), activations(2 * config.tile_m, 384), activations(q.shape[0])
    tokens = [*range(config.tile_m // 2 - 7, config.tile_m, 8), config.tile_m, 2 * config.tile_m - 21]
    for m in tokens if HAS_GPU else tokens[:1]:
        y = guarded_matmul(a[:m], packed, BF16, bias=bias, backend="cute", config=config)
        assert_within_contract(y, a[:m], q, bias=bias)


@pytest.mark.cute
@pytest.mark.parametrize(("kind", "config"), TWO_DECODERS, ids=name)
def test_an_unfilled_tile_with_the_slower_decoder(kind, config):
    q, a = kind.random(200, 384), activations(config.tile_m + 9, 384)
    make_unfoldable(q)
    packed = qmm.pack(q)
    assert not packed[1]._foldable.any()
    assert_within_contract(guarded_matmul(a, packed, BF16, backend="cute", config=config), a, q)


@pytest.mark.cute
@pytest.mark.parametrize(("kind", "config"), DIRECT, ids=name)
@settings(max_examples=4)
@example(m=1100, n=3500, k=700, seed=0)
@given(m=st.integers(1, 600), n=st.sampled_from([67, 200, 388, 642]), k=st.integers(385, 1100), seed=seeds)
def test_fp8_with_tokens_as_rows(kind, config, m, n, k, seed):
    q, a, bias = kind.random(n, k, seed), activations(m, k), activations(n)
    a *= torch.randint(-2, 3, (m, k // 128 + 1), device=a.device).exp2().repeat_interleave(128, 1)[:, :k]
    packed, options = qmm.pack(q), {"bias": bias, "backend": "cute", "config": config}
    y = guarded_matmul(a, packed, BF16, **options)
    assert_within_contract(y, a, q, bias=bias)
    assert torch.equal(qmm.matmul(a, *packed, **options), y)


@pytest.mark.cute
@pytest.mark.parametrize("n", [200, 131])
def test_fp8_blocks_with_one_scale_a_token_and_fp32_output(n):
    (kind, config), a = DIRECT[1], qmm.quantize_activations(activations(150, 500), "fp8")
    q = kind.random(n, 500)
    assert_within_contract(guarded_matmul(a, qmm.pack(q), FP32, backend="cute", config=config), a, q)


@pytest.mark.parametrize("backend", BACKENDS)
def test_quantized_once_or_on_the_way_in(backend):
    plain, a = Kind("fp8", scales=FP32).random(64, 256), activations(2, 3, 256)
    packed = qmm.pack(qmm.Quantized("fp8", plain.codes, plain.scales, act="fp8", act_scale=0.004))
    options = {"backend": backend, "config": qmm.Config(kernel="wgmma") if backend == "cute" else None}
    y = qmm.matmul(a, *packed, **options)
    assert torch.equal(y, qmm.matmul(qmm.quantize_activations(a, "fp8", global_scale=0.004), *packed, **options))
    assert not torch.equal(y, qmm.matmul(qmm.quantize_activations(a, "fp8"), *packed, **options))
    assert_within_contract(qmm.matmul(a, *packed, act="none", backend=backend), a, plain)


def test_the_reference_keeps_fp32_activations_whole():
    q = Kind("int4", 32, FP32, zeros=True, offsets=FP32, global_scale="rows").random(64, 96)
    a = activations(3, 96, dtype=FP32)
    zeros, scales, offsets = (x.double().repeat_interleave(32, 1) for x in (q.zeros, q.scales, q.offsets))
    w = ((q.codes - zeros) * scales + offsets) * q.global_scale[:, None]
    assert qmm.explain(a, *qmm.pack(q)).backend == ("dequantize" if HAS_GPU else "reference")
    torch.testing.assert_close(
        qmm.matmul(a, *qmm.pack(q), backend="reference"), (a.double() @ w.T).float(), rtol=2**-22, atol=0
    )
