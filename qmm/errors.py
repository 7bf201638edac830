"""The library's one exception, and the argument checks that every layer shares."""

from collections.abc import Collection, Iterable, Sequence

import torch

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)
_NAMES_SHOWN = 3


class UnsupportedError(ValueError):
    """A valid request that a backend or a tile cannot serve."""


def one_of(choices: Iterable[object]) -> str:
    *rest, last = (repr(choice) for choice in choices)
    return f"{', '.join(rest)} or {last}" if rest else last


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be {one_of(choices)}, got {value!r}")


def check_type(name: str, value: object, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {source}, got {type(value).__name__}")


def check_tensor(
    name: str,
    value: object,
    dtypes: Collection[torch.dtype],
    *,
    shape: tuple[int, ...] | None = None,
    device: torch.device | None = None,
) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {one_of(dtypes)}, got {value.dtype}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if shape is not None and tuple(value.shape) != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {value.device}")
    return value


def check_finite(name: str, value: torch.Tensor) -> None:
    if not value.is_meta and not torch.stack(value.aminmax()).isfinite().all():
        raise ValueError(f"{name} must be finite, got NaN or Inf")


def check_range(name: str, value: torch.Tensor, low: int, high: int) -> None:
    if value.is_meta or value.numel() == 0:
        return
    least, most = torch.stack(value.aminmax()).tolist()
    if least < low or most > high:
        raise ValueError(f"{name} must lie in {low}..{high}, got {least if least < low else most}")
