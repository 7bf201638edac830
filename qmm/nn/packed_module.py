"""What the layers share: holding a packed weight, moving it, and saving it in the portable form."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch

from qmm.checkpoints import native
from qmm.errors import FLOAT_DTYPES
from qmm.layouts.packing import describe, pack
from qmm.nn.sealed import SealedWeight, caller
from qmm.ops.weights import unpack
from qmm.tensors.packed import Packed, Scales, Spec
from qmm.tensors.quantized import Quantized
from qmm.tensors.torch_compat import is_unread, may_autocast

_BUFFERS = (*Packed._tensor_fields, *Scales._tensor_fields)


def autocast_input(x: torch.Tensor) -> torch.Tensor:
    if may_autocast() and isinstance(x, torch.Tensor) and x.dtype in FLOAT_DTYPES:
        device = x.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            return x.to(torch.get_autocast_dtype(device))
    return x


class PackedModule(torch.nn.Module):
    """A frozen packed weight and its bias. A `Parameter` is shared as the bias, and any other tensor is copied."""

    bias: torch.nn.Parameter
    _has_act = True  # for pickles from before the attribute, which may have one

    def __init__(self, q: Quantized, bias: torch.Tensor | None, act: str | None) -> None:
        torch.nn.Module.__init__(self)  # not `super()`, which for a `Linear` would allocate a float weight
        self._dtype = torch.get_default_dtype() if bias is None else bias.dtype
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias.detach().clone())
        self.register_parameter("bias", bias)
        self._hold(*self._pack(q, act=act))

    @property
    def _shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def _spec(self) -> Spec:
        """Of the weight as it was given."""
        return self._packed()[0]._spec

    def _pack(self, q: Quantized, **options: Any) -> tuple[Packed, Scales]:
        return pack(q, **options)

    def to_quantized(self) -> Quantized:
        """The weight, exactly as it was given."""
        return unpack(*self._packed())

    @property
    def weight(self) -> SealedWeight:
        return SealedWeight(self._shape, self._dtype, self._packed()[0].device)

    def _describe_weight(self) -> str:
        spec = self._spec
        return (
            f"format={spec.format!r}, group_size={spec.group_size!r}, act={spec.act!r}" + ", sparse=True" * spec.sparse
        )

    def _hold(self, b_packed: Packed, scales: Scales) -> None:
        """Buffers, which tools know how to move and count, and all integers, which no tool casts."""
        self._key, self._has_act = b_packed._key, b_packed._spec.act not in (None, "none")
        tensors = b_packed._tensors() | scales._tensors()
        for name in _BUFFERS:
            tensor = tensors.get(name)
            is_float = tensor is not None and tensor.is_floating_point()
            self._buffers[name] = tensors[name].view(torch.int32) if is_float else tensor

    def _packed(self) -> tuple[Packed, Scales]:
        """Built anew for each call, since anyone may have swapped the buffers; by hand, since `_build` is slower."""
        held: dict[str, Any] = self._buffers
        b_packed, scales, act_scale = object.__new__(Packed), object.__new__(Scales), held["_act_scale"]
        b_packed._key = scales._key = self._key
        b_packed._words, scales._groups, scales._foldable = held["_words"], held["_groups"], held["_foldable"]
        scales._columns, scales._group_index = held["_columns"], held["_group_index"]
        scales._rows = held["_rows"].view(torch.float32)
        scales._act_scale = None if act_scale is None else act_scale.view(torch.float32)
        return b_packed, scales

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def guarded(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_floating_point():
                return fn(tensor)
            # `Module.type` casts integers too, and `channels_last` would reorder or refuse the kernels' layouts.
            probe = fn(tensor.new_empty(0))
            if probe.dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor) if tensor.ndim < 4 else fn(tensor.flatten()).view(tensor.shape).detach()

        self._dtype = fn(self._packed()[0]._words.new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(guarded, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the portable form, since the packed layout may change between releases."""
        whole = super().__getstate__()  # type: ignore[no-untyped-call]
        state = {name: value for name, value in whole.items() if name not in ("_buffers", "_key")}
        others = {name: tensor for name, tensor in self._buffers.items() if name not in _BUFFERS}
        return state | {"_portable": (others, *native.to_tensors(self.to_quantized()))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1 pickled the packed buffers themselves, which are still the kernels' layout."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_portable" in state and not is_unread(state["_portable"][2]["codes"]):
            self._buffers = self._buffers  # This packs the weight now, rather than in its first call.

    @functools.cached_property
    def _buffers(self) -> dict[str, torch.Tensor | None]:  # type: ignore[override]
        """The buffers of an unpickled layer. Any other layer has them from the start."""
        vars(self)["_buffers"], *portable = vars(self).pop("_portable")
        self._hold(*self._pack(native.from_tensors(*portable)))
        return self._buffers

    def __copy__(self) -> Self:
        """Copies keep the packed buffers, which saves unpacking and packing them."""
        twin = object.__new__(type(self))
        vars(twin).update({"_buffers": self._buffers} | torch.nn.Module.__getstate__(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if caller(through=("copy.", "qmm.")).startswith("peft.utils.other."):
            raise TypeError(
                "modules_to_save must hold no quantized layer, since its weight cannot be trained; "
                "name it in skip when quantizing, or call model.dequantize() first"
            )
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(copy.copy(self)), memo))
        return twin

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in _BUFFERS:
            destination.pop(prefix + name, None)
        destination.update(native.flatten(f"{prefix}weight", self.to_quantized()))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, buffers = f"{prefix}weight", [prefix + name for name in _BUFFERS]
        stored = [native.stored_name(key, field) for field in native.FIELDS]
        if key in state_dict:
            error_msgs.append(f"{key} must be quantized, got a plain tensor; load it before quantizing the model")
        elif not any(name in state_dict for name in stored):
            missing_keys.extend(native.stored_name(key, field) for field in ("codes", native.DESCRIPTION))
        else:
            try:
                self._load(
                    key, native.unflatten(key, state_dict), local_metadata.get("assign_to_params_buffers", False)
                )
            except ValueError as error:  # torch gathers these from every module
                error_msgs.append(str(error))
        rest = {name: value for name, value in state_dict.items() if name not in (key, *stored, *buffers)}
        missing: list[str] = []
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys.extend(name for name in missing if name not in buffers)
        unexpected_keys.extend(name for name in buffers if name in state_dict)

    def _load(self, key: str, q: Quantized, assign: bool) -> None:
        if q.shape != self.weight.shape:
            raise ValueError(f"{key} must have shape {list(self.weight.shape)}, got {list(q.shape)}")
        if assign:
            self._hold(*self._pack(q))
            return
        if self.weight.device.type == "meta" or q.device.type == "meta":
            raise ValueError(f"{key} cannot be copied to or from the meta device; pass assign=True")
        held, q = self._spec, q.to(self.weight.device)
        if (q.act or "none") == (held.act or "none"):
            q = q._replace(act=held.act)
        if describe(q) != held:
            raise ValueError(
                f"{key} and the layer must be of one kind, got {describe(q).difference(held)}; "
                "pass assign=True to replace the layer's"
            )
        with torch.inference_mode(self._packed()[0]._words.is_inference()):  # the views must be of the buffers' sort
            self._pack(q, out=self._packed())
