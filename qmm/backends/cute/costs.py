"""An estimate of a kernel's time on Hopper, good enough to rank tilings.

`workload` counts what a launch does, and `microseconds` prices it. The prices are H100 measurements:
`python -m bench tune` collects timings, and `python -m bench fit` prints the prices that explain them.
"""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from qmm.backends.base import Problem
from qmm.backends.cute.kernels.sm90.variants import Direct, Wgmma
from qmm.backends.cute.kernels.variants import Variant
from qmm.formats import ceil_div, round_up
from qmm.layouts.groups import TILE_K, Encoding

# A cluster cannot span two of a card's groups of SMs. These sizes give the counts of clusters that an H100 holds.
_SM_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)
_SPARSE = 0.65  # of a dense MMA's time; it reads twice the tokens, so shared memory limits it
_TWO_BLOCKS = 116  # the tokens that a warpgroup could multiply while it decodes two blocks


class Workload(NamedTuple):
    """Thousands of cycles or instructions of the busiest SM, megabytes, or counts."""

    tensor: float
    decode: float
    promote: float
    steps: float
    chain: float  # one warp's instructions, end to end
    chain_steps: float
    tile_megabytes: float  # from L2, into the busiest SM
    weight_megabytes: float
    streamed: float  # megabytes from memory, into the busiest SM
    weight_share: float  # the busiest SM's megabytes, over those that it has in flight
    waves: float
    outputs: float
    exchanged: float
    is_mma: float
    is_direct: float
    parts: float
    copies: float
    crowding: float  # blocks that share the busiest SM, beyond one
    uneven: float  # 1 if an SM has room for a third block, which it may get while others have one


# A column for each main loop: with 16-bit or int8 activations, FP8 by FP8, and 4-bit weights by FP8.
PRICES: dict[str, tuple[float, float, float]] = {
    "tensor": (0.573, 0.777, 0.684),
    "decode": (0.839, 6.44, 1.19),
    "promote": (0.442, 0.0517, 0.859),
    "steps": (110, 81, 6.22),
    "is_mma": (0.974, 1.01, 1.01),
    "is_direct": (0.805, 0.733, 0.805),
    "chain": (0.989, 1.61, 0.164),
    "chain_steps": (142, 7.64, 234),
    "copies": (21.5, 20.2, 21.5),
    "crowding": (1.41, 0.924, 0.424),
    "company": (0.976, 1.03, 0.831),
    "uneven": (1.08, 1.27, 1.7),
    "parts": (0.113, 0.114, 0.0627),
    "tile_megabytes": (7.65, 8.22, 12.8),
    "weight_megabytes": (0.296, 0.261, 0.109),
    "streamed": (24.1, 21.6, 36.8),
    "weight_share": (0.723, 0.803, 0.731),
    "overlap": (3.35, 36.6, 3.6),
    "sharpness": (3.48, 2.77, 4.41),
    "launch": (0.0971, 0.0116, 0.00418),
    "waves": (1.04, 1.01, 2.43),
    "outputs": (0.0634, 0.0215, 0.0047),
    "exchanged": (0.216, 0.173, 0.0857),
}


def price_column(problem: Problem) -> int:
    return 0 if problem.act != "fp8" else 1 if problem.weight.kind.element.bits == 8 else 2


def prices_of(column: int) -> dict[str, float]:
    return {name: row[column] for name, row in PRICES.items()}


@functools.cache
def decode_instructions(encoding: Encoding, narrow: bool) -> float:
    """For one strip of one K tile."""
    kind = encoding.kind
    if narrow:
        return 10 if kind.element.bits == 8 else 110 if kind.rounded_to is None else 80
    if kind.element.is_integer:
        fragment = 14 if kind.element.bits == 8 or encoding.zeros else 9
        fragment += 25 * (kind.rounded_to is not None) + 10 * (encoding.offset_dtype is not None)
    else:
        fragment = 13 if kind.element.bits == 4 else 16
    return 4 * encoding.chunks * fragment + 4 * encoding.groups_per_tile


@functools.cache
def _clusters(processors: int, size: int, resident: int) -> int:
    """How many run at once."""
    if size <= 2:
        return max(1, processors * resident // size)
    return max(1, sum(group * resident // size for group in _SM_GROUPS) * processors // 132)


def tile_width(problem: Problem, kernel: Variant, split_k: int) -> int:
    """The tokens that each tile multiplies: an even share of M, among as many tiles as need no further wave."""
    if not kernel.follows_share:
        return kernel.tile_m
    count = ceil_div(problem.m, kernel.tile_m)
    if split_k == 1:
        across = ceil_div(problem.weight.n, kernel.tile_n)
        count = round_up(count * across, problem.target.processors) // across
    return next(width for width in reversed(kernel.widths) if width * count >= problem.m)


def workload(problem: Problem, kernel: Variant, split_k: int) -> Workload:
    processors, wgmma = problem.target.processors, isinstance(kernel, Wgmma)
    tokens = tile_width(problem, kernel, split_k)
    token_tiles = problem.token_tiles(tokens)
    tiles = token_tiles * ceil_div(problem.weight.n, kernel.tile_n)
    resident = min(kernel.fitting, 3) if kernel.warps == 4 and kernel.tile_m <= 64 else min(kernel.resident, 2)
    if split_k == 1:
        load = ceil_div(tiles, processors)
    else:
        waves, rest = divmod(tiles, _clusters(processors, split_k, resident))
        load = waves * resident + next(
            i for i in range(resident + 1) if not rest or (i and rest <= _clusters(processors, split_k, i))
        )
    together, k_tiles = min(load, resident), ceil_div(ceil_div(problem.weight.k, TILE_K), split_k)
    if not wgmma:
        k_tiles = ceil_div(k_tiles, kernel.warps) * kernel.warps
    units = load * k_tiles * kernel.strips / 4 / 1000  # strips of K tiles, for each of the SM's four schedulers
    weight_stage = kernel.code_bytes + kernel.record_bytes
    in_flight = together * weight_stage * (kernel.stages - 1) * (1 if wgmma else kernel.warps)
    tile = tokens * kernel.tile_n / 1000
    promoted, direct = isinstance(kernel, Wgmma) and kernel.promotes, isinstance(kernel, Direct)
    decode = 0 if direct else units * decode_instructions(kernel.encoding, kernel.narrow)
    promote = units * kernel.tile_m * promoted * (1 if problem.act_group is None or direct else 2.5)
    width = max(tokens, _TWO_BLOCKS if kernel.follows_share and kernel.tile_n == 256 else 8)
    return Workload(
        tensor=units * width * (2 if kernel.narrow else 4 if wgmma else 6) * _SPARSE**kernel.sparse,
        decode=decode,
        promote=promote,
        steps=load * k_tiles * (kernel.warps if wgmma else 1) / 4 / 1000,
        chain=(decode + promote / 2) * 4 / (together * kernel.warps),
        chain_steps=ceil_div(load, resident) * k_tiles / 1000 / (1 if wgmma else kernel.warps),
        tile_megabytes=load * k_tiles * (kernel.stage_bytes - (kernel.tile_m - tokens) * kernel.row_bytes) / 1e6,
        weight_megabytes=problem.token_tiles(problem.m)
        * problem.weight.n
        / kernel.tile_n
        * problem.weight.k
        / TILE_K
        * weight_stage
        / 1e6,
        streamed=load * k_tiles * weight_stage / 1e6 * problem.token_tiles(problem.m) / token_tiles,
        weight_share=load * k_tiles * weight_stage / in_flight,
        waves=ceil_div(load, resident),
        outputs=load * tile / split_k,
        exchanged=load * tile * (split_k > 1),
        is_mma=not wgmma,
        is_direct=direct,
        parts=split_k - 1,
        copies=load * k_tiles * kernel.blocks / 1000 * direct,
        crowding=together - 1,
        uneven=load == 2 < resident,
    )


def norm(parts: Sequence[Any], power: Any) -> Any:
    """How the times of units that work at once add up."""
    total = sum(parts)  # which keeps the powers in range
    return total * sum((part / total) ** power for part in parts) ** (1 / power)


def microseconds(work: Workload, given: Mapping[str, Any]) -> Any:
    """Plain arithmetic, so that fitting can pass tensors."""
    prices = SimpleNamespace(**given)
    issue = prices.decode * work.decode + prices.promote * work.promote + prices.steps * work.steps
    compute = norm((prices.tensor * work.tensor, issue), prices.overlap)
    compute = compute * prices.is_mma**work.is_mma * prices.is_direct**work.is_direct * prices.uneven**work.uneven
    hidden = prices.company**work.crowding  # one block computes while another waits
    limits = (
        compute * hidden,
        prices.chain * work.chain + prices.chain_steps * work.chain_steps,
        prices.tile_megabytes * work.tile_megabytes,
        prices.weight_megabytes * work.weight_megabytes,
        prices.streamed * work.streamed,
        prices.weight_share * work.weight_share * prices.crowding**work.crowding,
    )
    ends = hidden * (prices.waves * work.waves + prices.outputs * work.outputs + prices.exchanged * work.exchanged)
    ends = ends + prices.parts * work.parts + prices.copies * work.copies + prices.launch * (1 - work.is_mma)
    return norm(limits, prices.sharpness) + ends
