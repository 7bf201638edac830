"""What the kernels that give each warp a rectangle of the tile share: its place, its tokens and its accumulators.

A warp owns `warp_strips` neighbouring strips and every `token_warps`-th octet of tokens. A k-step is 32 bytes of a
token's row, whatever the operand.
"""

import itertools
from typing import NamedTuple

from cutlass import Float32, Int32, cute

from qmm.backends.cute.common import dequant, epilogue, stores, workspace
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.scheduler import WorkTile
from qmm.backends.cute.common.variant import STEP_BYTES, WarpTiled
from qmm.instructions import ptx
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS


class Warp(NamedTuple):
    lane: Int32
    token: Int32  # Its first token within the tile.
    strip: Int32  # Its first strip within the tile.


def place_warp(v: WarpTiled, index: Int32, lane: Int32):
    return Warp(lane, 8 * (index % v.token_warps), index // v.token_warps * v.warp_strips)


def strip_place(v: WarpTiled, warp: Warp, strip: int, stage_bytes: int, strip_bytes: int):
    """Where one of the warp's strips starts, in a part of a stage that goes block by block."""
    return (warp.strip >> 2) * (stage_bytes // v.n_blocks) + (warp.strip & 3) * strip_bytes + strip * strip_bytes


def load_tokens(v: WarpTiled, warp: Warp, base: Int32, step: int):
    """Each octet's two registers, for a k-step of the stage."""
    panel, column = divmod(STEP_BYTES * step, v.panel_bytes)
    row = warp.token + (warp.lane & 7) + (warp.lane >> 4) * v.octet_stride
    first = base + ptx.swizzled(row * v.panel_bytes + column + 2 * (warp.lane & 8), v.panel_bytes)
    octets = []
    for octet in range(0, v.warp_octets, 2):
        registers = ptx.load_matrices(first + (panel * v.tile_m + octet * v.octet_stride) * v.panel_bytes)
        octets += [registers[:2], registers[2:]]
    return octets


def new_acc(v: WarpTiled):
    kind = Int32 if v.operand == "int8" and not v.promotes else Float32
    acc = cute.make_rmem_tensor((4, v.warp_strips, v.warp_octets), kind)
    for i in range(cute.size(acc)):  # `fill` would make them 64-bit pairs, which ptxas copies around a sparse MMA.
        acc[i] = kind(0)
    return acc


def get_quads(v: WarpTiled, acc: cute.Tensor):
    """By strip and octet. A round reads and writes `acc` once, since each access takes long to compile."""
    places = itertools.product(range(v.warp_strips), range(v.warp_octets))
    return {(strip, octet): [acc[i, strip, octet] for i in range(4)] for strip, octet in places}


def set_quads(acc: cute.Tensor, quads: dict):
    for (strip, octet), quad in quads.items():
        for i, value in enumerate(quad):
            acc[i, strip, octet] = value


def features(v: WarpTiled, warp: Warp, work: WorkTile):
    """The lane's even feature in each of the warp's strips."""
    first = work.block * BLOCK_ROWS + warp.strip * STRIP_ROWS + 2 * (warp.lane >> 2)
    return [first + STRIP_ROWS * strip for strip in range(v.warp_strips)]


def _first_token(warp: Warp, work: WorkTile):
    return work.token + warp.token + 2 * (warp.lane & 3)


def load_epilogue_inputs(p: KernelArgs, v: WarpTiled, warp: Warp, work: WorkTile):
    """Each strip's postscales and biases, and each octet's token scales."""
    factors = [epilogue.load_factors(p, v, feature) for feature in features(v, warp, work)]
    postscales, token_scales = [post for _, post in factors], [None] * v.warp_octets
    if v.act_quantized:  # Its mainloop applies no prescale.
        postscales = [[pre[i] * post[i] for i in range(2)] for pre, post in factors]
        if (unit := dequant.fragment_unit(v)) != 1:
            postscales = [[x * (1 / unit) for x in pair] for pair in postscales]
    if v.scales_tokens:
        tokens = [_first_token(warp, work) + octet * v.octet_stride for octet in range(v.warp_octets)]
        token_scales = [[epilogue.load_token_scale(p, v, token + odd) for odd in range(2)] for token in tokens]
    return postscales, [] if v.split else epilogue.load_biases(p, features(v, warp, work)), token_scales


def reduce_and_finish(p: KernelArgs, v: WarpTiled, warp: Warp, work: WorkTile, acc: cute.Tensor, inputs: tuple | None):
    """`inputs` are the epilogue's, if they were loaded ahead. Under split-K, the workspace's kernel finishes."""
    postscales, biases, token_scales = inputs or load_epilogue_inputs(p, v, warp, work)
    quads = {place: [Float32(x) for x in quad] for place, quad in get_quads(v, acc).items()}
    strips = [
        [epilogue.rescale(quads[i, j], postscales[i], token_scales[j]) for j in range(v.warp_octets)]
        for i in range(v.warp_strips)
    ]
    token, feature = _first_token(warp, work), features(v, warp, work)[0]
    if v.split:
        stores.store_strips(workspace.as_output(p, work.part), v, "float32", token, feature, strips, True)
    else:
        epilogue.finish_strips(p, v, warp.lane, token, feature, strips, biases)
