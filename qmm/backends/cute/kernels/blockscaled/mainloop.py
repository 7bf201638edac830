"""The `blockscaled` kernel's mainloop. Each k-step's operands are read while the step before multiplies."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute

from qmm.backends.cute.common import narrow, pipeline, warp_tile
from qmm.backends.cute.common.narrow import Fragments
from qmm.backends.cute.common.pipeline import Pipeline, State
from qmm.backends.cute.common.scheduler import WorkTile
from qmm.backends.cute.common.warp_tile import Warp
from qmm.backends.cute.kernels.blockscaled.producer import scale_place
from qmm.backends.cute.kernels.blockscaled.variant import SCALE_TILE_TOKENS, BlockScaled
from qmm.instructions import ptx
from qmm.instructions.ptx import BYTES
from qmm.layouts.groups import TILE_K

_ONE = {"e4m3": 0x38, "e8m0": 127}


class Tile(NamedTuple):
    """What stays the same through one tile's mainloop."""

    ring: Pipeline
    warp: Warp
    work: WorkTile


def _load_weight_scales(v: BlockScaled, warp: Warp, stage: Int32, column: int):
    """A word for each strip. The MMA reads one row's from the first lane of each four, and the next from the second."""
    row = 2 * (warp.lane >> 2) + (warp.lane & 1)
    place = v.encoding.groups_per_tile * row + column % TILE_K // v.scale_k
    records = narrow.record_places(v, warp, stage, column)
    return [ptx.load("shared", record + place, v.word_k // v.scale_k)[0] for record in records]


def _load_token_scales(v: BlockScaled, warp: Warp, work: WorkTile, stage: Int32, column: int):
    """A word for each octet. In a 128x4 tile, those of tokens 32 apart are neighbours, and come in one load."""
    token = work.token % SCALE_TILE_TOKENS if v.tile_m < SCALE_TILE_TOKENS and not v.grouped else 0
    token += warp.token + (warp.lane >> 2)
    first = stage + v.token_scales_at + scale_place(token) + 512 * (column // v.word_k)
    count, words = max(1, min(v.tile_m, SCALE_TILE_TOKENS) // 32), {}
    for i, start in enumerate(range(0, v.tile_m, SCALE_TILE_TOKENS)):
        for row in range(0, min(v.tile_m, 32), v.octet_stride):
            loaded = ptx.load("shared", first + (i * v.k_tiles * v.scale_tile_bytes + 16 * row), 4 * count)
            words |= {start + row + 32 * j: word for j, word in enumerate(loaded)}
    return [words[octet * v.octet_stride] for octet in range(v.warp_octets)]


def _load(v: BlockScaled, warp: Warp, work: WorkTile, stage: Int32, step: int, held: Fragments | None):
    held, column = narrow.load(v, warp, stage, step, held), step * v.step_k
    if v.scale_tile_bytes and column % v.word_k == 0:
        held = held._replace(token_scales=_load_token_scales(v, warp, work, stage, column))
        if v.encoding.scale_dtype is not None:
            held = held._replace(weight_scales=_load_weight_scales(v, warp, stage, column))
    return held


def _scale_words(v: BlockScaled, held: Fragments, step: int):
    """For each strip and each octet, a word that starts with this step's scales."""
    byte, one = step * v.step_k // v.mma_k * v.mma_k % v.word_k // v.scale_k, _ONE[v.scale_type] * BYTES
    return [
        [ptx.shift_right(x, 8 * byte) for x in words] if words and not v.promotes else [one] * count
        for words, count in ((held.weight_scales, v.warp_strips), (held.token_scales, v.warp_octets))
    ]


def _wait_full(v: BlockScaled, ring: Pipeline, at: State):
    if v.sparse and v.operand_bits == 4 and v.tile_k == 256:  # Around the pipeline's own loop, ptxas would spill.
        cute.arch.mbarrier_wait(pipeline.pointer(pipeline.full(v, ring, at.stage)), at.phase)
    else:
        pipeline.wait_full(v, ring, at)


def _move_on(v: BlockScaled, ring: Pipeline, at: State, waits: bool):
    """Release a stage, and wait for the next if it is to be read too."""
    following = pipeline.advance(v, ring, at)
    # Before the wait, the fence stalls on the last reads, and in ping-pong a warp has no other beside it to hide that.
    if waits and v.consumer_groups > 1:
        _wait_full(v, ring, following)
    pipeline.release(v, ring, at.stage, fence=True)
    if waits and v.consumer_groups == 1:
        _wait_full(v, ring, following)
    return following


def _round(v: BlockScaled, tile: Tile, at: State, held: Fragments, acc: cute.Tensor, end_turn: Callable | None):
    """Multiply `round_k` columns. Only a work tile's last round has `end_turn`."""
    steps, quads, parts = v.round_k // v.step_k, warp_tile.get_quads(v, acc), {}
    for step in range(1, steps + 1):
        following, goes_on = None, step < steps or end_turn is None
        if step % v.steps_per_stage == 0:
            at = _move_on(v, tile.ring, at, goes_on)
        if goes_on:
            following = _load(v, tile.warp, tile.work, at.stage, step % steps, held if step < steps else None)
        elif v.passes_turn_early:
            end_turn()
        block_scales = None if v.operand == "int8" else _scale_words(v, held, step - 1)
        narrow.multiply(v, held, step - 1, quads, parts, block_scales)
        if not (goes_on or v.passes_turn_early):
            end_turn()
        held = following
    warp_tile.set_quads(acc, quads)
    return at, held


@cute.jit
def run(v: Constexpr[BlockScaled], tile: Tile, at: State, acc: cute.Tensor, end_turn: Constexpr[Callable]):
    """Multiply a work tile into `acc`, and return the pipeline's next state. `end_turn` follows the last read."""
    _wait_full(v, tile.ring, at)
    held = _load(v, tile.warp, tile.work, at.stage, 0, None)
    for _ in cutlass.range(tile.work.k_start, tile.work.k_stop - 1, unroll=1):
        at, held = _round(v, tile, at, held, acc, None)
    return _round(v, tile, at, held, acc, end_turn)[0]
