"""Adding a tile's partial sums across a cluster: one launch, no workspace, and always in the order of the ranks.

Quad `q` of the tile belongs to rank `q % split_k`. Every block sends each quad straight from registers to its owner's
inbox, so the exchange costs one trip across the cluster. A large tile's inbox lies over its stages.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from qmm.backends.cute.kernels import ptx
from qmm.backends.cute.kernels.variants import QUAD_BYTES


def octets(p, v):
    return p.tile_tokens >> 3 if v.follows_share else v.tile_m // 8


def owned_quads(p, v, rank):
    return ptx.ceil_div(v.strips * octets(p, v) - rank, p.split_k)


def wait_for_inboxes(v):
    """For every multiplying thread, once it has left its main loop. The producers count as arrived when they exit."""
    if v.inbox_in_ring:
        cute.arch.cluster_arrive_relaxed()  # its reads have all returned, and a fence would reach across the GPU
        cute.arch.cluster_wait()


def send(p, v, shared, rank, run, lane, quads):
    """`quads` are one of the tile's runs of that many. Those of tokens that a tile does not take are left out."""
    count = octets(p, v) if v.follows_share else len(quads)
    first = run * count
    owner = ptx.divide(first, p.split_k)[1]
    place = shared.inbox + (first - owner + rank) * QUAD_BYTES + 16 * lane
    for i, quad in enumerate(quads):
        barrier = ptx.in_block(ptx.address(shared.delivered), owner)
        ptx.send(ptx.in_block(place, owner), quad, barrier, i < count if v.follows_share else None)
        wraps = owner == p.split_k - 1
        owner = cutlass.select_(wraps, Int32(0), owner + 1)
        place = cutlass.select_(wraps, place + p.split_k * QUAD_BYTES, place)


@cute.jit
def collect(p, v: Constexpr, shared, rank, warp, lane, store: Constexpr):
    """`store` takes a quad's index in the tile, and its sums."""
    cute.arch.mbarrier_wait(shared.delivered, 0)
    for slot in cutlass.range(warp, owned_quads(p, v, rank), v.warps, unroll=1):
        place = shared.inbox + slot * p.split_k * QUAD_BYTES + 16 * lane
        first, second = [ptx.load("shared", place + i * QUAD_BYTES, 16, Float32) for i in range(2)]
        total = [first[i] + second[i] for i in range(4)]
        for source in cutlass.range(2, p.split_k, unroll=2):
            part = ptx.load("shared", place + source * QUAD_BYTES, 16, Float32)
            total = [total[i] + part[i] for i in range(4)]
        store(slot * p.split_k + rank, total)
