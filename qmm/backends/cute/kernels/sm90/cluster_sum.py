"""Adding a tile's partial sums across a cluster: one launch, no workspace, and always in the order of the ranks.

Quad `q` of the tile belongs to rank `q % split_k`. Every block sends each quad straight from registers to its owner's
inbox, so the exchange costs one trip across the cluster.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from qmm.backends.cute.kernels import operands, ptx
from qmm.backends.cute.kernels.variants import QUAD_BYTES
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS


def owned_quads(p, v, rank):
    return (v.quads - 1 - rank + p.split_k) // p.split_k


def send(p, v, shared, rank, strip, lane, quads):
    """`quads` are one strip's."""
    first = strip * len(quads)
    owner = first % p.split_k
    place = shared.inbox + (first - owner + rank) * QUAD_BYTES + 16 * lane
    for quad in quads:
        ptx.send(ptx.in_block(place, owner), quad, ptx.in_block(ptx.address(shared.delivered), owner))
        wraps = owner == p.split_k - 1
        owner = cutlass.select_(wraps, Int32(0), owner + 1)
        place = cutlass.select_(wraps, place + p.split_k * QUAD_BYTES, place)


@cute.jit
def collect(p, v: Constexpr, shared, rank, tile, warp, lane):
    octets = v.tile_m // 8
    cute.arch.mbarrier_wait(shared.delivered, 0)
    for slot in cutlass.range(warp, owned_quads(p, v, rank), v.warps, unroll=1):
        place = shared.inbox + slot * p.split_k * QUAD_BYTES + 16 * lane
        first, second = [ptx.load("shared", place + i * QUAD_BYTES, 16, Float32) for i in range(2)]
        total = [first[i] + second[i] for i in range(4)]
        for source in cutlass.range(2, p.split_k, unroll=2):
            part = ptx.load("shared", place + source * QUAD_BYTES, 16, Float32)
            total = [total[i] + part[i] for i in range(4)]
        quad = slot * p.split_k + rank
        token = tile.token + 8 * (quad % octets) + 2 * (lane & 3)
        feature = tile.block * BLOCK_ROWS + STRIP_ROWS * (quad // octets) + 2 * (lane >> 2)
        operands.store_quads(p, v, token, feature, [total])
