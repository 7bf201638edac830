"""One of the two processes that `test_two_processes_over_gloo` starts."""

import copy
import datetime
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F

import qmm
from qmm.parallel import ColumnParallelLinear, RowParallelLinear


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4 * theirs.abs().max().item())


def check_an_mlp_and_its_gradients(rank, whole_between):
    up, down = qmm.quantize(torch.randn(384, 64), "nvfp4"), qmm.quantize(torch.randn(48, 384), "int4", symmetric=False)
    x, up_bias, down_bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 64), (384,), (48,)))
    expected = F.linear(F.silu(F.linear(x, qmm.dequantize(up), up_bias)), qmm.dequantize(down), down_bias)
    gradients = torch.autograd.grad(expected.square().sum(), (x, up_bias, down_bias))

    column = ColumnParallelLinear(up, up_bias, gather_output=whole_between)
    row = copy.deepcopy(RowParallelLinear(down, down_bias, process_group=dist.group.WORLD, split_input=whole_between))
    between = column(x)
    assert between.shape == (2, 3, 384 if whole_between else 192)
    y = row(F.silu(between))
    y.square().sum().backward()
    close(y, expected)
    close(x.grad, gradients[0])
    close(column.local.bias.grad, gradients[1].chunk(2)[rank])
    close(row.local.bias.grad, gradients[2])
    with torch.inference_mode():
        assert torch.equal(row(F.silu(column(x))), y)


def check_partial_sums_stay_in_fp32():
    codes = torch.tensor([9, 7], dtype=torch.uint8).repeat_interleave(4096).expand(8, -1)
    layer = RowParallelLinear(qmm.Quantized("int4", codes, None), torch.arange(8.0))
    y = layer(torch.full((1, 4096), 64, dtype=torch.float16))  # each rank's sum is beyond fp16
    assert y.dtype == torch.float16 and y.tolist() == [list(range(8))]


if __name__ == "__main__":
    rank, timeout = int(sys.argv[2]), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", sys.argv[1], timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    check_an_mlp_and_its_gradients(rank, whole_between=False)
    check_an_mlp_and_its_gradients(rank, whole_between=True)
    check_partial_sums_stay_in_fp32()
    dist.destroy_process_group()
