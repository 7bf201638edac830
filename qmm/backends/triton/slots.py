"""Launching the kernels around an expert layer's products."""

import functools

import torch

from qmm.backends.base import Problem, Slots, Target
from qmm.backends.triton.kernels.variants import Output, Summation
from qmm.backends.triton.programs import Pointer, Program, machine
from qmm.epilogue import PLAIN
from qmm.formats import ceil_div

WORDS = Pointer(torch.int32, aligned=False)
_WIDTH = 1024  # The slots, or the features, of a step.


def _variant(target: Target, aligned: bool = False) -> Summation:
    return Summation(machine(target), Output(False, PLAIN, False, aligned), _WIDTH)


@functools.lru_cache(maxsize=64)
def _sorter(target: Target) -> Program:
    return Program("slots.sort", (WORDS, WORDS, *["i32"] * 4), _variant(target), 4, 1, target)


@functools.lru_cache(maxsize=256)
def _combiner(target: Target, by_slot: bool, weights: torch.dtype, dtype: torch.dtype, aligned: bool) -> Program:
    pointers = (WORDS, None if by_slot else WORDS, Pointer(weights, False), Pointer(dtype), Pointer(dtype, aligned))
    return Program("slots.combine", (*pointers, *["i32"] * 5), _variant(target, aligned), 4, 1, target)


def usual_programs(problem: Problem) -> list[Program]:
    if problem.routing is None or problem.routing.gathers:
        return [_sorter(problem.target)] * (problem.routing is not None and not problem.by_slot)
    types = (problem.out_dtype, problem.weight.n % 8 == 0)
    return [_combiner(problem.target, problem.by_slot, weights, *types) for weights in (torch.float32, problem.dtype)]


def id_arguments(slots: Slots) -> tuple[torch.Tensor, int, int]:
    """The ids as int32, the words of each, and a token's count of them."""
    return slots.ids.view(-1).view(torch.int32), slots.ids.itemsize // 4, slots.ids.shape[1]


def sort(slots: Slots, experts: int) -> None:
    ids, *sizes = id_arguments(slots)
    _sorter(Target.of(ids.device))((experts, 1, 1), ids, slots.table, *sizes, slots.ids.numel(), experts)


def combine(slots: Slots, experts: int, rows: torch.Tensor, out: torch.Tensor) -> None:
    (ids, *sizes), (tokens, n) = id_arguments(slots), out.shape
    launch = _combiner(Target.of(ids.device), slots.table is None, slots.weights.dtype, out.dtype, n % 8 == 0)
    launch(
        (tokens * ceil_div(n, _WIDTH), 1, 1), ids, slots.table, slots.weights, rows, out, *sizes, len(rows), experts, n
    )
