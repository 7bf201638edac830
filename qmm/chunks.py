"""Row ranges for working through a large matrix in little memory."""

from qmm.formats import round_up

_FEWEST_ELEMENTS = 1 << 18  # below this, launches cost more than the memory is worth
_MOST_ELEMENTS = 1 << 24


def row_chunks(rows: int, columns: int, multiple: int = 1, *, meta: bool = False) -> list[slice]:
    """About a twentieth each, so that several fp32 temporaries weigh less than a 16-bit matrix."""
    elements = min(max(rows * columns // 20, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
    step = round_up(rows if meta else max(1, elements // columns), multiple)  # meta tensors are slow, and weigh nothing
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
