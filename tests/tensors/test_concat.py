import dataclasses

import pytest
import torch

import qmm
from qmm.formats import BLOCK
from qmm.tensors.concat import stack
from tests.support import BACKENDS, FP16, FP32, KINDS, SPARSE_KINDS, Kind, constant_weight, ones


def assert_exact(weights):
    fused = qmm.concat(weights)
    expected = torch.cat([qmm.dequantize(q, torch.float64) for q in weights], dim=-2)
    assert torch.equal(qmm.dequantize(fused, torch.float64), expected)
    assert fused.sparse == weights[0].sparse
    return fused


@pytest.mark.parametrize("kind", KINDS + SPARSE_KINDS, ids=str)
def test_every_kind_is_joined_exactly(kind):
    weights = [kind.random(n, 300, seed=n) for n in (130, 7, 64)]
    assert_exact([q._replace(group_index=weights[0].group_index) for q in weights])


@pytest.mark.parametrize(
    ("first", "second", "group_size"),
    [
        (Kind("int4", 96, FP16, zeros=True), Kind("int4", 64, offsets=FP16, global_scale="rows"), 32),
        (Kind("int8", "tensor", FP32, zeros=True), Kind("int8", "tensor", FP32), "channel"),
        (Kind("int8", "channel", None), Kind("int8", 128, global_scale="scalar"), 128),
        (Kind("fp8", BLOCK, FP32), Kind("fp8", "tensor", FP32), 128),
        (Kind("fp8", BLOCK, FP32), Kind("fp8", BLOCK, FP32), BLOCK),
        (Kind("nvfp4", scales=None), Kind("nvfp4", global_scale="scalar"), 16),
        (Kind("mxfp4"), Kind("mxfp4", scales=None), 32),
    ],
)
def test_different_kinds_meet_in_the_coarsest_groups_that_hold_both(first, second, group_size):
    assert assert_exact([first.random(256, 300), second.random(70, 300, seed=1)]).group_size == group_size


@pytest.mark.parametrize("backend", BACKENDS)
def test_fused_layers_keep_their_global_scales(backend):
    fused = qmm.concat([constant_weight("nvfp4", 64, n=64, global_scale=scale) for scale in (1, 2)])
    assert qmm.matmul(ones(1, 64), *qmm.pack(fused), backend=backend).tolist() == [[64] * 64 + [128] * 64]


def test_the_activation_scheme_and_a_shared_global_scale_travel():
    q = constant_weight("nvfp4", 64, global_scale=3)._replace(act="nvfp4", act_scale=ones(dtype=FP32) / 4)
    fused = qmm.concat((q, q))
    assert (fused.act, fused.act_scale.item(), fused.global_scale.tolist()) == ("nvfp4", 0.25, 3)


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_stacks_of_experts_are_joined_along_n(format):
    assert assert_exact([qmm.quantize(n * torch.randn(3, n, 160), format) for n in (5, 8)]).shape == (3, 13, 160)


def test_weights_that_cannot_share_a_product_are_refused():
    kind = Kind("int4", 64, group_index="even")
    q, scale = kind.random(8, 128), ones(dtype=FP32)
    for other, message in [
        (kind.random(8, 128, seed=1), "same group_index"),
        (dataclasses.replace(kind, group_index=None).random(8, 128), "same group_index"),
        (q._replace(act_scale=scale), "same act_scale"),
        (q._replace(act="fp8"), "same act, got 'none' and, in weights.1., 'fp8'"),
        (kind.random(8, 192), "same K, got 128 and, in weights.1., 192"),
        (Kind("int8").random(8, 128), "same format"),
        (q.to("meta"), "same device"),
    ]:
        with pytest.raises(ValueError, match=message):
            qmm.concat([q, other])
    with pytest.raises(ValueError, match="same act_scale"):
        qmm.concat([q._replace(act_scale=scale), q._replace(act_scale=2 * scale)])
    with pytest.raises(ValueError, match="at least one"):
        qmm.concat([])
    for bad in (q, [q, q.codes]):
        with pytest.raises(TypeError, match=r"weights.* must be .*qmm\.Quantized"):
            qmm.concat(bad)


def test_sparse_and_dense_weights_are_not_mixed():
    with pytest.raises(ValueError, match=r"same sparse, got True and, in weights\[1\], False"):
        qmm.concat([Kind("int4", sparse=True).random(8, 64), Kind("int4").random(8, 64)])


def test_experts_that_lack_each_others_fields_are_stacked_exactly():
    extras = [{}, {"zeros": True, "global_scale": "scalar"}, {"group_index": "even"}, {"global_scale": "rows"}]
    weights = [Kind("int4", 32, **fields).random(6, 100, seed) for seed, fields in enumerate(extras)]
    for some in (weights, weights[:2]):
        expected = torch.stack([qmm.dequantize(q, torch.float64) for q in some])
        assert torch.equal(qmm.dequantize(stack(some), torch.float64), expected)
