"""The tile scheduler: which output tile, and which range of K, a CTA works on.

Every role of a persistent kernel runs the same loop, and so sees the same work in the same order:

    for index in range(schedule.first, count(whole, v, schedule), schedule.stride):
        p, work = locate(whole, v, schedule, index)
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from qmm.backends.cute.common import addresses, experts, slots
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.variant import Variant
from qmm.instructions import ptx

_SHORT_K = 512


class WorkTile(NamedTuple):
    token: Int32  # The tile's first token.
    strip: Int32  # The tile's first strip of 16 features.
    read_once: Boolean  # No other tile reads these weights.
    leads: Boolean  # It is the first that reads them.
    exists: Boolean  # A grid that is not persistent has room for any routing, and so some CTAs to spare.
    part: Int32  # Which of split-K's parts this is.
    k_start: Int32  # Its range of K, in rounds of `round_k` columns.
    k_stop: Int32

    @property
    def block(self):
        return self.strip >> 2


class Schedule(NamedTuple):
    first: Int32
    stride: Int32
    k_range: tuple  # A cluster's CTA keeps its part, start and stop, so they are worked out ahead of the PDL wait.
    stop: Int32 | None = None  # This and the next are `take_run`'s.
    last_found: cute.Tensor | None = None


def _parts(p: KernelArgs, v: Variant):
    """The indices that one output tile takes. A cluster counts as one."""
    return p.split_k if v.workspace_split else 1


def k_range(p: KernelArgs, v: Variant, index: Int32):
    """A work tile's part, and its first and last rounds."""
    rounds = addresses.k_tiles(p) if v.k_tiles == 1 else ptx.ceil_div(p.k, v.round_k)
    if not v.split:
        return Int32(0), Int32(0), rounds
    part = cute.arch.block_idx_in_cluster() if v.cluster_split else ptx.divide(index, p.split_k)[1]
    return part, *(ptx.divide((part + i) * rounds, p.split_k)[0] for i in range(2))


def start(p: KernelArgs, v: Variant):
    if v.cluster_split:
        first, stride = cute.arch.cluster_idx()[0], cute.arch.cluster_dim()[0]
    else:
        first, stride = cute.arch.block_idx()[0], p.grid
    return Schedule(first, stride, k_range(p, v, first))


def count(p: KernelArgs, v: Variant, schedule: Schedule, early: bool = False):
    """The end of the indices. For experts this reads `ends`, as `locate` does: with a whole warp, after the wait."""
    if schedule.stop is not None:
        return schedule.stop
    token_tiles = experts.find(p, v, Int32(0), early)[0].total if v.grouped and not v.by_slot else p.token_tiles
    tiles = token_tiles * ptx.ceil_div(p.n, v.tile_n)
    # A cluster's reduction serves one tile. Only ends that go backwards could ask for more.
    return cutlass.min(tiles, schedule.stride) if v.cluster_split else tiles * _parts(p, v)


def take_run(p: KernelArgs, v: Variant, schedule: Schedule, early: bool = False):
    """If K is short, give this CTA neighbouring work tiles, so that it seldom has to search for an expert.

    With a long K the search is hidden, and CTAs that stride share more of their operands in L2.
    """
    if not v.takes_runs:
        return schedule
    cta, tiles = schedule.first, count(p, v, schedule, early)
    each, rest = ptx.divide(tiles, schedule.stride)
    run = *(x * each + cutlass.min(x, rest) for x in (cta, cta + 1)), Int32(1)
    choices = zip(run, (cta, tiles, schedule.stride), strict=True)
    first, stop, stride = (cutlass.select_(p.k <= _SHORT_K, *both) for both in choices)
    return Schedule(first, stride, schedule.k_range, stop, experts.nothing_found())


def _raster(v: Variant, index: Int32, token_tiles: Int32, feature_tiles: Int32):
    """The token tile and the feature tile at an index."""
    if not v.raster_tokens:
        return ptx.divide(index, token_tiles)[::-1]
    height = v.raster_tokens // v.tile_m
    group, within = ptx.divide(index, height * feature_tiles)
    rows = cutlass.max(cutlass.min(token_tiles - group * height, height), 1)
    feature_tile, row = ptx.divide(within, rows)
    return group * height + row, feature_tile


def locate(p: KernelArgs, v: Variant, schedule: Schedule, index: Int32, early: bool = False):
    """The arguments as a work tile sees them, and the work tile. See `slots` for `early`."""
    tile, feature_tiles = ptx.divide(index, _parts(p, v))[0], ptx.ceil_div(p.n, v.tile_n)
    first_token, exists = Int32(0), Boolean(True)
    if v.grouped:
        found, exists = experts.find(p, v, ptx.divide(tile, feature_tiles)[0], early, schedule.last_found)
        p, first_token = addresses.of_expert(p, v, found.expert, found.stop), found.start
        tile -= found.before * feature_tiles
    token_tiles = cutlass.max(ptx.ceil_div(p.m - first_token, v.tile_m), 1) if v.grouped else p.token_tiles
    token_tile, feature_tile = _raster(v, tile, token_tiles, feature_tiles)
    token = first_token + token_tile * (p.tile_tokens if v.balances_tokens else v.tile_m)
    if v.balances_tokens:
        p = p._replace(m=cutlass.min(p.m, token + p.tile_tokens))
    own = schedule.k_range if v.reduces_in_cluster else k_range(p, v, index)
    return p, WorkTile(token, feature_tile * v.strips, token_tiles == 1, exists & (token_tile == 0), exists, *own)


def claim(p: KernelArgs, v: Variant, thread: Int32):
    """`locate`, for a CTA that has one work tile.

    It waits for the previous kernel unless `v.knows_work_early`, and does not return if the CTA has nothing to do.
    """
    if not v.knows_work_early:
        ptx.pdl_wait()
    schedule = start(p, v)
    own, work = locate(p, v, schedule, schedule.first, v.combines)
    if v.grouped and not v.routed:
        experts.clear_unrouted(p, v, thread)
    if v.combines:  # Or a launch with no work at all could end before the one ahead of it.
        ptx.pdl_wait(~work.exists)
    if v.grouped:
        ptx.exit_if(~work.exists)
    return own, work


def claim_choice(p: KernelArgs, v: Variant, choice: Int32):
    """`claim`, for a warp whose CTA has all of a token's slots. A warp with no expert gets no K."""
    token, feature_tile = ptx.divide(cute.arch.block_idx()[0], ptx.ceil_div(p.n, v.tile_n))
    slot = token * p.top_k + cutlass.min(choice, p.top_k - 1)
    expert = slots.expert_of(p, slot, early=True)
    exists = (choice < p.top_k) & (expert < p.experts)
    rounds = (Int32(0), Int32(0), cutlass.select_(exists, addresses.k_tiles(p), Int32(0)))
    own = addresses.of_expert(p, v, cutlass.min(expert, p.experts - 1), slot + 1)
    return own, WorkTile(slot, feature_tile * v.strips, Boolean(True), exists, exists, *rounds)


def strip_of(v: Variant, work: WorkTile, index: Int32):
    """The weight's strip at an index of the tile. A tile that starts halfway through a block takes that half last."""
    if v.strips % 4 == 0:
        return work.strip + index
    index = index + (work.strip & 2)
    return work.strip + cutlass.select_(index < v.strips, index, index - v.strips)
