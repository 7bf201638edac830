"""Instructions that compute nothing, and are there to steer LLVM and ptxas."""

from cutlass import Int32

from qmm.instructions import ptx


def never(stage: Int32):
    """A condition that is always false, though ptxas cannot tell.

    An MMA that accumulates under it reuses the registers of its accumulators, where a fresh one would spill.
    """
    return stage < 0


def keep_live(stage: Int32, words: ptx.Words):
    """Keep ptxas from reusing registers before this point, as it would while an MMA still reads its metadata."""
    for word in words:
        ptx.store("shared", stage, [word], when=never(stage))


def pinned(x: Int32):
    """Keep the compiler from sinking the computation of `x` past the instructions that follow."""
    return ptx.asm("mov.b32 $0, $1;", x, returns=[Int32])[0]


def fence_accumulators(acc: ptx.Floats):
    """Keep the compiler from reading the results of `wgmma` before the wait that precedes this."""
    return ptx.asm("", updates=acc)
