"""peft's adapters on packed layers, and above all on the float model's stacks of experts (`target_parameters`).

peft adapts a stack by parametrizing it for the length of one call. Here it gets a stack of zeros that takes no memory,
so the parametrized value is the adapter's update alone, whose product is added to the packed weight's.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch.nn.utils import parametrize

from qmm.nn.experts import Experts
from qmm.nn.linear import Linear
from qmm.nn.sealed import caller
from qmm.ops.rows import gather
from qmm.tensors.routing import deal, row_ranges
from qmm.tensors.torch_compat import pytree


def note_adapter(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """A hook on every module's new children, since peft has none for a layer that it wraps."""
    if name == "base_layer" and isinstance(child, Linear) and type(parent).__module__ == "peft.tuners.lora.layer":
        vars(parent)["_qmm_autocast"] = False
        parent.register_forward_pre_hook(_follow_autocast)


def _follow_autocast(lora: Any, inputs: tuple[Any, ...]) -> None:
    """peft widens the input to fp32 even where autocast narrows it again, which takes a tenth of a step."""
    if (autocast := torch.is_autocast_enabled("cuda" if inputs and inputs[0].is_cuda else "cpu")) != lora._qmm_autocast:
        lora._qmm_autocast, lora.cast_input_dtype_enabled = autocast, not autocast


class _Zeros(torch.Tensor):
    """Or, with `factors`, a low-rank update that has not been multiplied out."""

    factors: tuple[torch.Tensor, torch.Tensor, float] | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain, kwargs = torch.nn.Parameter.__torch_function__, kwargs or {}  # Its results are plain tensors.
        is_update = function is torch.baddbmm and [type(x) is cls for x in args] == [True, False, False]
        if is_update and args[0].factors is None and kwargs.keys() == {"alpha"}:
            update = args[0].as_subclass(cls)
            update.factors = (*args[1:], kwargs["alpha"])
            return update
        if getattr(getattr(function, "__self__", None), "__name__", None) not in ("shape", "dtype", "device"):
            args, kwargs = pytree.tree_map_only(cls, cls._multiplied_out, (args, kwargs))
        return plain(function, types, args, kwargs)  # type: ignore[no-untyped-call]

    def _multiplied_out(self) -> torch.Tensor:
        return self if self.factors is None else self.factors[0] @ self.factors[1] * self.factors[2]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def data(self) -> NoReturn:  # type: ignore[override]
        raise TypeError("an adapter cannot be merged into packed experts; call model.dequantize() first")


def _low_rank(rows: torch.Tensor, ends: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float) -> torch.Tensor:
    """`rows @ a[e] @ b[e] * scale` for each row's expert, with no wait for `ends`."""
    tiles = deal(ends, len(rows))
    sources, places = tiles.rows.view(-1, 1), tiles.places[:, None]
    # Unused places repeat rows, which `gather` is not told of. With zeros in the middle, they have no gradient.
    x = gather(rows, sources, places).unflatten(0, tiles.rows.shape)
    middle = (x @ a[tiles.experts].to(x.dtype) * scale).where(tiles.used[..., None], 0)
    return gather((middle @ b[tiles.experts].to(x.dtype)).flatten(0, 1), places, sources)


class AdaptableExperts(Experts):
    _parts: dict[str, str]  # Which projection each of the float model's parameters became.
    _stacks_are_transposed: bool  # Whether those were [E, K, N].
    is_transposed: bool  # peft lays an adapter out by this, so it is whatever the float module said.

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        """Only peft is told of the zeros as parameters, since other tools would move, shard or count them."""
        if not recurse and caller().startswith("peft."):
            self._hold_zeros()
            return iter(self._buffers.items())
        return super().named_parameters(prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """peft puts an adapter on the device of the first."""
        zeros = self._buffers.values() if caller().startswith("peft.") else ()
        return itertools.chain(super().parameters(recurse), zeros)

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

    def _project(self, part: str, rows: torch.Tensor, ends: torch.Tensor, bias: bool = True) -> torch.Tensor:
        y = super()._project(part, rows, ends, bias)
        for name in self._parts if "parametrizations" in self._modules and len(rows) else ():
            if self._parts[name] != part or not parametrize.is_parametrized(self, name):
                continue
            update, turned = getattr(self, name), self._stacks_are_transposed
            if (factors := getattr(update, "factors", None)) is not None:
                left, right, scale = factors
                y = y + _low_rank(rows, ends, *((left, right) if turned else (right.mT, left.mT)), scale)
            else:  # peft multiplies out the sum of several active adapters.
                pairs = zip(row_ranges(ends, len(rows)), update if turned else update.mT, strict=True)
                added = torch.cat([rows[own] @ w.to(rows.dtype) for own, w in pairs])
                y = y + torch.nn.functional.pad(added, (0, 0, 0, len(y) - len(added)))
        return y

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """An adapter that trained the biases has them under the float model's names."""
        for name, part in self._parts.items():
            if f"{prefix}{name}_bias" in state_dict:
                state_dict[f"{prefix}{part}.bias"] = state_dict.pop(f"{prefix}{name}_bias")
        super()._load_from_state_dict(state_dict, prefix, *rest)
