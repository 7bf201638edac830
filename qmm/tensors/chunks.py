"""Row ranges for working through a large matrix, or a stack of them, in little memory."""

import itertools

from qmm.formats import round_up

_FEWEST_ELEMENTS = 1 << 18  # below this, launches cost more than the memory is worth
_MOST_ELEMENTS = 1 << 24
_LARGE_ELEMENTS = 1 << 26


def _ranges(count: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def stack_chunks(
    experts: int, rows: int, columns: int, multiple: int = 1, *, meta: bool = False, large: bool = False
) -> list[tuple[slice, slice]]:
    """Experts and their rows, in order: several whole experts at a time, or a `multiple` of the rows of one."""
    # A chunk is usually a twentieth of the rows, so that several fp32 temporaries weigh less than a 16-bit matrix.
    elements = _LARGE_ELEMENTS if large else min(max(experts * rows * columns // 20, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
    step = experts * rows if meta else elements // columns  # Meta tensors are slow, and weigh nothing.
    step = round_up(max(1, step), multiple)
    return list(itertools.product(_ranges(experts, max(1, step // round_up(rows, multiple))), _ranges(rows, step)))
