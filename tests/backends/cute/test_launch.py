"""What the real launcher hands to a compiled kernel."""

import pytest
import torch

import qmm
from qmm.backends.base import Target
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.variant import HOPPER_SHARED_BYTES, RESERVED_SHARED_BYTES
from qmm.backends.cute.runtime import cache, launch
from qmm.formats import BLOCK
from tests.support import BF16, FP16, FP32, Kind, plan_for
from tests.tilings import MMA, multistage, wgmma

STREAM = 77


@pytest.fixture
def launches(with_compiler, monkeypatch):
    recorded = []
    plan_for(monkeypatch, Target.named("sm_90"))
    monkeypatch.setattr(cache, "load", lambda variant, arch: lambda *values: recorded.append(values))
    monkeypatch.setattr(launch, "current_stream", lambda device: STREAM)
    return recorded


def weight_fields(b_packed, scales):
    tensors = {"words": b_packed._words, "groups": scales._groups, "rows": scales._rows, "foldable": scales._foldable}
    return {name: tensor.data_ptr() for name, tensor in tensors.items()}


def test_strided_tensors_and_a_workspace(launches):
    packed, bias = qmm.pack(Kind("int4").random(200, 640, device="cpu")), torch.zeros(200, dtype=FP16)
    a, out = torch.zeros(40, 704, dtype=BF16)[:, :640], torch.zeros(40, 300)[:, :200]
    qmm.matmul(a, *packed, bias=bias, out=out, backend="cute", config=multistage(32, 128, 4, 3, 2))
    ((*values, stream),) = launches
    got = KernelArgs(*values)
    assert stream == STREAM and got.workspace != 0 and got.prefetch_tiles > 0
    assert got == KernelArgs(
        **weight_fields(*packed),
        residual=0,
        residual_stride=0,
        a=a.data_ptr(),
        a_stride=2 * 704,
        token_scales=0,
        act_group_scales=0,
        bias=bias.data_ptr(),
        bias_kind=2,
        out=out.data_ptr(),
        out_stride=4 * 300,
        workspace=got.workspace,
        ends=0,
        experts=0,
        m=40,
        n=200,
        k=640,
        record_tiles=5,
        plane_rows=256,
        split_k=2,
        grid=8,
        prefetch_tiles=got.prefetch_tiles,
        tile_tokens=32,
        token_tiles=2,
        shared_bytes=got.shared_bytes,
    )


def test_quantized_activations_and_experts(launches):
    packed = qmm.pack(Kind("fp8", BLOCK, FP32, act="fp8").stack(3, 130, 300, device="cpu"))
    a = qmm.quantize_activations(torch.ones(50, 300, dtype=BF16), "fp8", group_size=128)
    ends = torch.tensor([7, 7, 50], dtype=torch.int32)
    out = qmm.grouped_matmul(a, *packed, ends, backend="cute", config=wgmma(16, 64, 4, 4))
    got = KernelArgs(*launches[0][:-1])
    assert got == KernelArgs(
        **weight_fields(*packed),
        residual=0,
        residual_stride=0,
        a=a._codes.data_ptr(),
        a_stride=320,
        token_scales=a._token_scales.data_ptr(),
        act_group_scales=a._group_scales.data_ptr(),
        bias=0,
        bias_kind=0,
        out=out.data_ptr(),
        out_stride=2 * 130,
        workspace=0,
        ends=ends.data_ptr(),
        experts=3,
        m=50,
        n=130,
        k=300,
        record_tiles=3,
        plane_rows=192,
        split_k=1,
        grid=15,
        prefetch_tiles=got.prefetch_tiles,
        tile_tokens=16,
        token_tiles=5,
        shared_bytes=got.shared_bytes,
    )


@pytest.mark.parametrize(
    ("act", "n", "config", "share"),
    [
        ("none", 4096, wgmma(16, 64, 4, 4, 2), 1),
        ("none", 8192, wgmma(16, 64, 4, 4, 2), 2),
        ("none", 2048, wgmma(16, 64, 4, 4, 4), 2),  # Only 30 clusters of four fit one to an SM.
        ("fp8", 4096, MMA, 1),
        ("none", 4096, MMA, 4),  # This is all that fit.
    ],
)
def test_no_sm_can_take_more_than_its_share_of_ctas(launches, act, n, config, share):
    packed, a = qmm.pack(Kind("int4").random(n, 512, device="cpu")), torch.ones(9, 512, dtype=BF16)
    a = a if act == "none" else qmm.quantize_activations(a, act)
    qmm.matmul(a, *packed, backend="cute", config=config)
    assert HOPPER_SHARED_BYTES // (KernelArgs(*launches[0][:-1]).shared_bytes + RESERVED_SHARED_BYTES) == share
