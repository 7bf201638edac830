"""An estimate of the time of a kernel on `mma.sync`. `workload` counts what a launch does; `microseconds` prices it.

The prices are Hopper's. The other architectures' rates are their cards' nominal ones, and none has been timed.
"""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from qmm.backends.base import Problem, Target
from qmm.backends.cute.common.variant import STEP_BYTES, Variant, WarpTiled
from qmm.elements import INT4
from qmm.formats import ceil_div
from qmm.layouts.groups import TILE_K, Encoding

# The cycles that an MMA holds its scheduler's tensor core, and the bytes of memory for each SM in a cycle.
_RATES = {80: (8, 10), 86: (16, 6), 89: (16, 3), 90: (4.7, 14), 120: (16, 4), 121: (16, 2)}
# On these architectures, a GeForce card takes twice as long over a 16-bit MMA with fp32 sums. A plan may depend only on
# what `qmm precompile` is told, so the SM count stands for the cards that do not: A10, A40, L4, L40S and RTX PRO.
_FULL_RATE_PROCESSORS = {86: (72, 84), 89: (58, 142), 120: (110, 188)}
_L2_BYTES_PER_CYCLE = 40  # These go into one SM.
_SHARED_BYTES_PER_CYCLE = 640  # This is more than there are, since most reads hide behind the MMAs.
_MEMORY_LATENCY, _SECOND_LAUNCH = 600, 6000  # In cycles.


def memory_rate(target: Target) -> int:
    """The card's bytes in a cycle."""
    return target.processors * _RATES[target.capability][1]


def mma_cycles(target: Target, is_16_bit: bool) -> float:
    is_geforce = target.processors not in _FULL_RATE_PROCESSORS.get(target.capability, (target.processors,))
    return _RATES[target.capability][0] * (2 if is_geforce and is_16_bit else 1)


@functools.cache
def dequant_instructions(encoding: Encoding, to_bytes: bool) -> float:
    """The instructions that one strip of one K tile takes."""
    kind = encoding.kind
    if to_bytes:
        return 10 if kind.element.bits == 8 else 180 if kind.name == "mxfp4" else 80 if kind.rounded_to else 110
    more = 5 * (encoding.zeros and kind.element.bits == 4) + 10 * (encoding.offset_dtype is not None)
    return 4 * encoding.chunks * (encoding.codec.dequant_instructions + more) + 4 * encoding.groups_per_tile


def _strip_instructions(kernel: Variant) -> float:
    encoding = kernel.encoding
    if kernel.act_quantized and encoding.kind.element != INT4:  # The MMA takes these nearly as they are.
        return 0
    if kernel.operand == "int8":
        return 56 if encoding.zeros else 24
    return dequant_instructions(encoding, kernel.act_quantized)


def norm(parts: Sequence[Any], power: Any) -> Any:
    """The time of units that work at once."""
    total = sum(parts)  # Dividing by this keeps the powers in range.
    return total * sum((part / total) ** power for part in parts) ** (1 / power)


def table(problem: Problem) -> str:
    return "warp"


def workload(problem: Problem, kernel: Variant, split_k: int) -> SimpleNamespace:
    """Cycles of the busiest SM. A warp that is alone on its scheduler, or has two stages, hides no delay."""
    target, (m, n, k) = problem.target, (problem.m, problem.weight.n, problem.weight.k)
    load = ceil_div(problem.token_tiles(kernel.tile_m) * ceil_div(n, kernel.tile_n) * split_k, target.processors)
    together = min(load, kernel.ctas_in_shared, kernel.ctas_per_sm)
    stages = load * ceil_div(ceil_div(k, kernel.tile_k), split_k)

    mmas = kernel.strips * ceil_div(kernel.tile_m, 8) * kernel.row_bytes // STEP_BYTES // (1 + kernel.sparse)
    dequant = kernel.strips * _strip_instructions(kernel) * kernel.tile_k / TILE_K
    dequant *= kernel.token_warps if isinstance(kernel, WarpTiled) else 1
    issue = (mmas * mma_cycles(target, not kernel.act_quantized) + dequant) / 4
    overhead = ceil_div(load, together) * _MEMORY_LATENCY + load * kernel.tile_m * kernel.tile_n / 5
    if isinstance(kernel, WarpTiled):
        reads = kernel.stage_readers / kernel.token_warps * kernel.activation_bytes / _SHARED_BYTES_PER_CYCLE
        issue += reads + 16 * kernel.stage_readers
        overhead /= load if kernel.consumer_groups > 1 else 1  # In ping-pong, each group hides the other's.
    exchange = _SECOND_LAUNCH + 8 * split_k * m * n / (target.processors * _L2_BYTES_PER_CYCLE / 2)
    return SimpleNamespace(
        issue=stages * issue,
        l2=stages * kernel.stage_bytes / _L2_BYTES_PER_CYCLE,
        latency=stages * _MEMORY_LATENCY / (together * (kernel.stages - 1) * kernel.rings),
        memory=problem.token_tiles(m) * n / kernel.tile_n * k / kernel.tile_k * kernel.code_bytes / memory_rate(target),
        overhead=overhead + exchange * (split_k > 1),
        lone_warp=isinstance(kernel, WarpTiled) and together * kernel.warps == 4,
        two_stages=isinstance(kernel, WarpTiled) and kernel.stages == 2,
    )


def microseconds(work: SimpleNamespace, prices: Mapping[str, Any]) -> Any:
    issue = work.issue * prices["lone_warp"] ** work.lone_warp * prices["two_stages"] ** work.two_stages
    return prices["cycle"] * (norm((issue, work.l2, work.latency, work.memory), 3) + work.overhead)
