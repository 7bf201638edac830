"""An estimate of the time of a kernel on `mma.sync`, good enough to rank tilings.

The constants were fitted to timings of the weight-only kernels on an H100. The rates of the other architectures are
rough ones, from their cards' nominal throughput, and none has been timed.
"""

from qmm.backends.base import Problem, Target
from qmm.backends.cute.costs import decode_instructions, norm
from qmm.backends.cute.kernels.variants import RESERVED_SHARED_BYTES, STEP_BYTES, Variant, WarpTiled
from qmm.formats import ceil_div
from qmm.layouts.groups import TILE_K

# Cycles that an MMA holds its scheduler's tensor core, and bytes of memory for each SM in a cycle.
_RATES = {80: (8, 10), 86: (16, 6), 89: (16, 3), 90: (4.7, 14), 120: (16, 4), 121: (16, 2)}
H100_MEMORY_RATE = 132 * _RATES[90][1]
_L2_BYTES_PER_CYCLE = 40  # into one SM
_SHARED_BYTES_PER_CYCLE = 640  # more than there are, since most reads hide behind the MMAs
_LATENCY = 600  # cycles, of memory
_SECOND_LAUNCH = 6000


def memory_rate(target: Target) -> float:
    return target.processors * _RATES[target.capability][1]


def cycles(problem: Problem, kernel: Variant, split_k: int) -> float:
    """Of the busiest SM."""
    target, (m, n, k) = problem.target, (problem.m, problem.weight.n, problem.weight.k)
    load = ceil_div(problem.token_tiles(kernel.tile_m) * ceil_div(n, kernel.tile_n) * split_k, target.processors)
    fitting = (target.shared_bytes + RESERVED_SHARED_BYTES) // (kernel.shared_bytes + RESERVED_SHARED_BYTES)
    together = min(load, fitting, kernel.resident)
    stages = load * ceil_div(ceil_div(k, kernel.tile_k), split_k)

    mmas = kernel.strips * ceil_div(kernel.tile_m, 8) * kernel.row_bytes // STEP_BYTES // (1 + kernel.sparse)
    decode = kernel.strips * decode_instructions(kernel.encoding, kernel.narrow) * kernel.tile_k / TILE_K
    decode *= (kernel.token_warps if isinstance(kernel, WarpTiled) else 1) * (not kernel.narrow)
    issue = (mmas * _RATES[target.capability][0] + decode) / 4
    if isinstance(kernel, WarpTiled):
        reads = kernel.team_warps / kernel.token_warps * kernel.activation_bytes / _SHARED_BYTES_PER_CYCLE
        lone = together * kernel.warps == 4  # a warp with its scheduler to itself cannot hide a barrier
        issue = (issue + reads + 16 * kernel.team_warps) * (1.17 if lone else 1)
        issue *= 1.1 if kernel.stages == 2 else 1  # any late copy then stalls the MMAs
    in_flight = together * (kernel.stages - 1) * (1 if isinstance(kernel, WarpTiled) else kernel.warps)
    weight_bytes = problem.token_tiles(m) * n / kernel.tile_n * k / kernel.tile_k * kernel.code_bytes
    limits = (
        stages * issue,
        stages * kernel.stage_bytes / _L2_BYTES_PER_CYCLE,
        stages * _LATENCY / in_flight,
        weight_bytes / memory_rate(target),
    )
    ends = ceil_div(load, together) * _LATENCY + load * kernel.tile_m * kernel.tile_n / 5
    if isinstance(kernel, WarpTiled) and kernel.teams > 1:  # which hide each other's
        ends /= load
    exchange = _SECOND_LAUNCH + 8 * split_k * m * n / (target.processors * _L2_BYTES_PER_CYCLE / 2)
    return float(norm(limits, 3)) + ends + exchange * (split_k > 1)
