"""What every container shares: moving, sizing, printing and being a pytree."""

from typing import Any, ClassVar, Self

import torch

from qmm.tensors.torch_compat import pytree

Device = torch.device | str | int


class Bundle:
    """Some tensors, of which the first is always there, and a static description of them."""

    _tensor_fields: ClassVar[tuple[str, ...]]
    _static_fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        if "_tensor_fields" in vars(cls):
            pytree.register_pytree_node(
                cls,
                cls._flatten,
                cls._unflatten,
                serialized_type_name=f"qmm.{cls.__name__}",
                flatten_with_keys_fn=cls._flatten_with_keys,
            )

    @classmethod
    def _build(cls, **fields: Any) -> Self:
        """Skip validation, for values that are known to be sound or cannot be looked at."""
        self = object.__new__(cls)
        for name in cls._tensor_fields + cls._static_fields:
            setattr(self, name, fields.get(name))
        return self

    def _replace(self, **changes: Any) -> Self:
        fields = {name: getattr(self, name) for name in self._tensor_fields + self._static_fields}
        return self._build(**fields | changes)

    def _tensors(self) -> dict[str, torch.Tensor]:
        fields = {name: getattr(self, name) for name in self._tensor_fields}
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def _flatten(self) -> tuple[list[Any], Any]:
        tensors = self._tensors()
        return list(tensors.values()), (tuple(tensors), tuple(getattr(self, name) for name in self._static_fields))

    def _flatten_with_keys(self) -> tuple[list[Any], Any]:
        return [(pytree.GetAttrKey(name), leaf) for name, leaf in self._tensors().items()], self._flatten()[1]

    @classmethod
    def _unflatten(cls, leaves: Any, context: Any) -> Self:
        names, static = context
        return cls._build(**dict(zip(names, leaves, strict=True)), **dict(zip(cls._static_fields, static, strict=True)))

    @property
    def device(self) -> torch.device:
        first: torch.Tensor = getattr(self, self._tensor_fields[0])
        return first.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def to(self, device: Device) -> Self:
        """The same values on `device`. A dtype is refused, since casting would destroy the codes."""
        if not isinstance(device, Device):
            raise TypeError(f"{type(self).__name__}.to takes a device, got {device!r}")
        return self._replace(**{name: tensor.to(device) for name, tensor in self._tensors().items()})

    def _summary(self) -> dict[str, object]:
        raise NotImplementedError

    def __repr__(self) -> str:
        fields = self._summary() | {"device": str(self.device), "nbytes": self.nbytes}
        shown = ", ".join(f"{name}={value!r}" for name, value in fields.items() if value is not None)
        return f"{type(self).__name__}({shown})"
