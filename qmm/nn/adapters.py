"""Experts that take peft's adapters on the float model's stacks (`target_parameters`).

peft adapts a stack by parametrizing it for the length of one call. Here it gets a stack of zeros that takes no memory,
so the parametrized value is the adapter's update alone, whose product is added to the packed weight's.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch.nn.utils import parametrize

from qmm.nn.experts import Experts
from qmm.tensors.routing import row_ranges


def _peft_asks() -> bool:
    """Only peft is told of the zeros as parameters, since other tools would move, shard or count them."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("peft.")


class _Zeros(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch.nn.Parameter.__torch_function__(function, types, args, kwargs or {})  # Results are plain tensors.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def data(self) -> NoReturn:  # type: ignore[override]
        raise TypeError("an adapter cannot be merged into packed experts; merge it into the float model, and quantize")


class AdaptableExperts(Experts):
    _parts: dict[str, str]  # Which projection each of the float model's parameters became.
    _stacks_are_transposed: bool  # Whether those were [E, K, N].
    is_transposed: bool  # peft lays an adapter out by this, so it is whatever the float module said.

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        if _peft_asks() and not recurse:
            self._hold_zeros()
            return iter(self._buffers.items())
        return super().named_parameters(prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """peft puts an adapter on the device of the first."""
        return itertools.chain(super().parameters(recurse), self._buffers.values() if _peft_asks() else ())

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = False) -> None:
        """The zeros are no state, though ending a parametrization registers them as such."""
        super().register_buffer(name, tensor, persistent=False)

    def _hold_zeros(self) -> None:
        for name, part in self._parts.items():
            weight = getattr(self, part).weight
            zeros = torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
            self.register_buffer(name, (zeros.mT if self._stacks_are_transposed else zeros).as_subclass(_Zeros))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The zeros are made anew, since moving them would fill them in."""
        had_zeros = bool(self._buffers)
        self._buffers.clear()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if had_zeros:
            self._hold_zeros()
        return self

    def _can_fuse(self, x: torch.Tensor, weights: torch.Tensor) -> bool:
        return "parametrizations" not in self._modules and super()._can_fuse(x, weights)

    def _project(self, part: str, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        y = super()._project(part, rows, ends)
        for name in self._parts if "parametrizations" in self._modules else ():
            if self._parts[name] == part and parametrize.is_parametrized(self, name):
                updates = getattr(self, name) if self._stacks_are_transposed else getattr(self, name).mT
                ranges = row_ranges(ends, len(rows))
                added = torch.cat([rows[own] @ w.to(rows.dtype) for own, w in zip(ranges, updates, strict=True)])
                y = y + torch.nn.functional.pad(added, (0, 0, 0, len(y) - len(added)))
        return y
