"""Turning the tensors of one product into a kernel's `KernelArgs`."""

import functools
import operator
from collections.abc import Callable

import torch

from qmm.backends.base import GemmArgs, Launcher, Problem
from qmm.backends.cute.common.args import BIAS_KINDS, KernelArgs
from qmm.backends.cute.common.variant import WORKSPACE_FEATURES, Variant
from qmm.backends.cute.planning import grid
from qmm.formats import round_up
from qmm.layouts.groups import record_tiles
from qmm.tensors.torch_compat import current_stream

_BIAS_KINDS = {getattr(torch, name): kind for name, kind in BIAS_KINDS.items()}
# Values are given by name, and these put them in the table's order. A `KernelArgs` would take a microsecond to build.
_FIRST_SIZE = KernelArgs._fields.index("experts")
_pack_tensors = operator.itemgetter(*KernelArgs._fields[:_FIRST_SIZE])
_pack_sizes = operator.itemgetter(*KernelArgs._fields[_FIRST_SIZE:])


def bind(function: Callable[..., None], problem: Problem, kernel: Variant, split_k: int) -> Launcher:
    weight, out_size, device = problem.weight, problem.out_dtype.itemsize, problem.target.index

    @functools.lru_cache(maxsize=512)
    def sizes(m: int) -> tuple[int, ...]:
        shape = {"experts": weight.experts or 0, "m": m, "n": weight.n, "k": weight.k}
        shares = grid.of(problem.with_m(m), kernel, split_k)._asdict()
        return tuple(_pack_sizes({**shape, **shares, "record_tiles": record_tiles(weight)}))

    def launch(args: GemmArgs) -> None:
        a, scales, bias, out, residual, workspace = args.a, args.scales, args.bias, args.out, args.residual, None
        assert out is not None
        if isinstance(a, torch.Tensor):
            codes, a_stride, token_scales, group_scales = a, 2 * args.a_stride, None, None
        else:
            codes, a_stride, token_scales, group_scales = a._codes, args.a_stride, a._token_scales, a._group_scales
        if kernel.workspace_split:
            workspace = out.new_empty((split_k, args.m, round_up(weight.n, WORKSPACE_FEATURES)), dtype=torch.float32)
        tensors = {
            "a": codes.data_ptr(),
            "a_stride": a_stride,
            "token_scales": 0 if token_scales is None else token_scales.data_ptr(),
            "act_group_scales": 0 if group_scales is None else group_scales.data_ptr(),
            "words": args.b_packed._words.data_ptr(),
            "groups": scales._groups.data_ptr(),
            "rows": scales._rows.data_ptr(),
            "foldable": scales._foldable.data_ptr(),
            "bias": 0 if bias is None else bias.data_ptr(),
            "bias_kind": 0 if bias is None else _BIAS_KINDS[bias.dtype],
            "out": out.data_ptr(),
            "out_stride": out_size * args.out_stride,
            "workspace": 0 if workspace is None else workspace.data_ptr(),
            "ends": 0 if args.ends is None else args.ends.data_ptr(),
            "residual": 0 if residual is None else residual.data_ptr(),
            "residual_stride": 0 if residual is None else residual.itemsize * residual.stride(0),
        }
        function(*_pack_tensors(tensors), *sizes(args.m), current_stream(device))

    return launch
