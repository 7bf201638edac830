"""What a layer's `weight` gives to code that was written for `torch.nn.Linear`."""

import sys
import traceback
from typing import Any, NoReturn

import torch

_ADVICE = (
    "the weight of a qmm layer is packed and has only a shape, dtype and device, but was asked for {}; "
    "call the layer, use qmm.dequantize(layer.to_quantized()), or to merge an adapter call model.dequantize() first"
)


def caller(through: tuple[str, ...] = ()) -> str:
    """The function that called the one that asks, as "module.name", past any whose names start as one of `through`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    names = (f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames)
    return next((name for name in names if not name.startswith(through)), "")


class SealedWeight:
    """Answers questions about the weight, and refuses to be read or written, since a write would be lost."""

    requires_grad = False
    _is_hf_initialized = True  # or transformers would try to fill it with random values

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, device
        self.ndim = len(shape)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_ADVICE.format(f".{name}"))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise TypeError(_ADVICE.format(f"{function.__name__}()"))

    def __repr__(self) -> str:
        return f"<packed weight of shape {list(self.shape)} on {self.device}>"
