"""A quantized weight that has not been read, and the checks that readers make on its tensors' headers."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from qmm.checkpoints.container import Stored
from qmm.errors import UnsupportedError, one_of
from qmm.formats import GroupSize
from qmm.tensors.quantized import Quantized


@dataclass(frozen=True)
class Layer:
    format: str
    shape: tuple[int, ...]
    group_size: GroupSize
    act: str | None
    parts: tuple[Stored, ...]  # the tensors that it is made of
    read: Callable[[], Quantized]
    sparse: bool = False  # as far as headers and configs tell
    calibrated: bool = False  # whether the config promises a scale for the activations

    @property
    def nbytes(self) -> int:
        """On disk."""
        return sum(part.nbytes for part in self.parts)


def untaken(tensors: Mapping[str, Stored], layers: Mapping[str, Layer]) -> dict[str, Stored]:
    taken = {part.name for layer in layers.values() for part in layer.parts}
    return {name: stored for name, stored in tensors.items() if stored.name not in taken}


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Put `source` in front of a complaint. A wrong type in a file is a wrong value to whoever named the file."""
    try:
        yield
    except (ValueError, TypeError) as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ValueError
        raise kind(f"{source}: {error}") from error


class Parts:
    """The tensors whose names start with `prefix`. Those that are asked for are remembered as one layer's."""

    def __init__(
        self, tensors: Mapping[str, Stored], prefix: str, cut: Callable[[Stored], Stored] | None = None
    ) -> None:
        self._tensors, self.prefix, self._cut, self.is_of_stack = tensors, prefix, cut, cut is not None
        self._taken: dict[str, Stored] = {}

    def __contains__(self, suffix: str) -> bool:
        return self.prefix + suffix in self._tensors

    @property
    def taken(self) -> tuple[Stored, ...]:
        return tuple(self._taken.values())

    def peek(self, suffix: str) -> Stored:
        if (stored := self._tensors.get(self.prefix + suffix)) is None:
            raise ValueError(f"{self.prefix}{suffix} is missing")
        return stored if self._cut is None else self._cut(stored)

    def expert(self, index: int, count: int, transposed: bool) -> "Parts":
        """One of a stack's `count` experts. A tensor with no entry for each is shared by all."""
        return Parts(
            self._tensors, self.prefix, lambda x: x.expert(index, transposed) if x.shape[:1] == (count,) else x
        )

    def take(self, suffix: str, dtypes: Collection[torch.dtype], *shapes: tuple[int | None, ...]) -> Stored:
        """A tensor that has one of `dtypes` and one of `shapes`, in which None is any size but zero."""
        stored = self._taken[suffix] = self.peek(suffix)
        name = stored.name
        if stored.dtype not in dtypes:
            raise ValueError(f"{name} must have dtype {one_of(dtypes)}, got {stored.dtype}")
        if not any(_fits(stored.shape, shape) for shape in shapes):
            wanted = one_of(list(shape) for shape in dict.fromkeys(shapes)).replace("None", "*")
            raise ValueError(f"{name} must have shape {wanted}, got {list(stored.shape)}")
        return stored

    def take_if_there(
        self, suffix: str, dtypes: Collection[torch.dtype], *shapes: tuple[int | None, ...]
    ) -> Stored | None:
        return self.take(suffix, dtypes, *shapes) if suffix in self else None


def _fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    return len(shape) == len(wanted) and all(
        size > 0 if goal is None else size == goal for size, goal in zip(shape, wanted, strict=True)
    )
