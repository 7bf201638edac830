"""An estimate of a kernel's time on Hopper. `workload` counts what a launch does, and `microseconds` prices it."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from qmm.backends.base import Problem
from qmm.backends.cute.common.variant import Variant
from qmm.backends.cute.planning import pairs
from qmm.backends.cute.planning.grid import clusters, evens_out, tile_width
from qmm.backends.cute.planning.warp_model import dequant_instructions, norm
from qmm.formats import ceil_div
from qmm.layouts.groups import TILE_K

_COMBINE_MICROSECONDS = 2.0  # The launch that adds up a few tokens' slots.
_ROUNDING_INSTRUCTIONS = 80  # What FP8 adds to a strip of a K tile: the slower fp16 decoder, and the conversions.
_FEWEST_FITTED = 12e6
_TWO_BLOCKS = 116  # The tokens that a warpgroup could multiply while it dequantizes two blocks.


def table(problem: Problem) -> str:
    """The name of the prices. Promoted FP8 has them by the weight's width, and other dense products by tokens."""
    if pairs.promotes(problem):
        return f"hopper_w{problem.weight.kind.element.bits}_fp8"
    if problem.grouped:
        return "hopper"
    if pairs.is_unpromoted(problem):
        return "hopper_fast" if problem.m > 32 else "hopper_fast_few"
    weight = problem.weight  # The prices for few tokens come from large 4-bit weights, and underrate `mma` on others.
    is_unlike = weight.n * weight.k < _FEWEST_FITTED or (problem.act is None and weight.kind.element.bits > 4)
    return "hopper" if problem.m > 32 or is_unlike else "hopper_few"


def _load(processors: int, tiles: int, split_k: int, room: int) -> int:
    """The work tiles of the busiest SM, if each holds `room` at once."""
    if split_k == 1:
        return ceil_div(tiles, processors)
    waves, rest = divmod(tiles, clusters(processors, split_k, room))
    return waves * room + (rest and next(i for i in range(1, room + 1) if rest <= clusters(processors, split_k, i)))


def workload(problem: Problem, kernel: Variant, split_k: int) -> SimpleNamespace:
    """Thousands of cycles or instructions of the busiest SM, megabytes, or counts. Most have a price of that name."""
    weight, rings, tokens = problem.weight, kernel.rings, tile_width(problem, kernel, split_k)
    token_tiles, weight_reads = problem.token_tiles(tokens), problem.token_tiles(problem.m)
    choices = problem.routing.top_k if problem.routing and kernel.combines_in_cta else 1  # The experts of one CTA.
    is_small = kernel.warps == 4 and kernel.tile_m <= 64
    room = min(kernel.ctas_in_shared, 3) if is_small else min(kernel.ctas_per_sm, 2)
    load = _load(
        problem.target.processors, ceil_div(token_tiles, choices) * ceil_div(weight.n, kernel.tile_n), split_k, room
    )
    resident = min(room, kernel.ctas_per_sm) if kernel.persistent else room  # Its grid has no more CTAs than that.
    together, waves = min(load, resident), ceil_div(load, resident)
    turns = ceil_div(ceil_div(ceil_div(weight.k, TILE_K), split_k), rings // choices)
    stages, weight_stage = load * turns * rings, kernel.code_bytes + kernel.record_bytes
    units = stages * kernel.strips / 4 / 1000  # Strips of K tiles, for each of the SM's four schedulers.
    width = max(tokens, _TWO_BLOCKS if kernel.follows_share and kernel.tile_n == 256 else 8)
    dequant = dequant_instructions(kernel.encoding, kernel.act_quantized and not kernel.rounds_weights)
    dequant += _ROUNDING_INSTRUCTIONS * kernel.rounds_weights
    tile, on_warps = tokens * kernel.tile_n / 1000, not kernel.reduces_in_cluster
    return SimpleNamespace(
        tensor=units * width * (2 if kernel.act_quantized else 6 if on_warps else 4),
        dequant=units * dequant * kernel.dequantizes,
        promote=units * kernel.tile_m * kernel.promotes,
        steps=stages * kernel.warps / rings / 4 / 1000,
        chain=4 / (together * kernel.warps),  # One warp's share of the instructions, which it runs end to end.
        chain_steps=waves * turns / 1000,
        tile_megabytes=stages * (kernel.stage_bytes - (kernel.tile_m - tokens) * kernel.row_bytes) / 1e6,
        weight_megabytes=weight_reads * weight.n / kernel.tile_n * weight.k / TILE_K * weight_stage / 1e6,
        streamed=stages * weight_stage / 1e6 * weight_reads / token_tiles,  # These come from memory, not from L2.
        weight_share=stages / (together * (kernel.stages - 1) * rings),  # The reads that follow one another.
        waves=waves,
        outputs=load * tile / split_k,
        exchanged=load * tile * (split_k > 1),
        parts=split_k - 1,
        copies=stages * kernel.n_blocks / 1000 * (not kernel.dequantizes),
        crowding=together - 1,  # The CTAs that share the busiest SM, beyond one.
        uneven=load == 2 < room and not evens_out(problem, kernel),  # One SM may get three CTAs while others have one.
        warps_share_k=on_warps,
        weights_from_shared=not kernel.dequantizes,
        sparse=kernel.sparse,
        token_scales=kernel.act_group_scales and kernel.dequantizes,  # Each column of an MMA has its own scale.
        combine=kernel.combines_apart,
        tail=on_warps and waves > 1 + problem.grouped,
    )


def microseconds(work: SimpleNamespace, given: Mapping[str, Any]) -> Any:
    """This is plain arithmetic, so that the fit can pass tensors."""
    prices = SimpleNamespace(**given)
    promote = work.promote * prices.token_scales**work.token_scales
    issue = prices.dequant * work.dequant + prices.promote * promote + prices.steps * work.steps
    compute = norm((prices.tensor * work.tensor * prices.sparse**work.sparse, issue), prices.overlap)
    for name in ("uneven", "warps_share_k", "weights_from_shared"):
        compute = compute * given[name] ** getattr(work, name)
    hidden = prices.company**work.crowding  # One CTA computes while another waits.
    limits = (
        compute * hidden,
        prices.chain * work.chain * (work.dequant + promote / 2) + prices.chain_steps * work.chain_steps,
        prices.tile_megabytes * work.tile_megabytes,
        prices.weight_megabytes * work.weight_megabytes,
        prices.streamed * work.streamed,
        prices.weight_share * work.weight_share * prices.crowding**work.crowding,
    )
    per_tile = prices.waves * work.waves + prices.outputs * work.outputs + prices.exchanged * work.exchanged
    fixed = prices.parts * work.parts + prices.copies * work.copies + prices.launch * (1 - work.warps_share_k)
    fixed = fixed + _COMBINE_MICROSECONDS * work.combine
    return (norm(limits, prices.sharpness) + hidden * per_tile + fixed) * prices.tail**work.tail
