"""Every private name of torch's that qmm uses, each with a public fallback in case it goes."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils import _pytree

pytree = _pytree  # This alone has no public counterpart.
_Function = TypeVar("_Function", bound=Callable[..., object])


def _private(path: str, fallback: _Function) -> _Function:
    """The function at `torch._C.<path>`, or `fallback` if this torch has none."""
    try:
        return functools.reduce(getattr, path.split("."), torch._C)  # type: ignore[return-value]
    except AttributeError:
        return fallback


def _empty_on_current_gpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def _maybe() -> bool:
    """The safe answer to a question that cannot be asked: callers then take their general path."""
    return True


current_device = _private("_cuda_getDevice", torch.cuda.current_device)
current_stream = _private("_cuda_getCurrentRawStream", _current_stream)
empty_on_current_gpu = _private("_dynamo.guards._empty_strided_cuda", _empty_on_current_gpu)
may_autocast = _private("_is_any_autocast_enabled", _maybe)
_dispatch_modes = _private("_len_torch_dispatch_stack", _maybe)
_functorch_transforms = _private("_are_functorch_transforms_active", _maybe)
_jit_tracing = _private("_is_tracing", _maybe)


PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_observed(x: torch.Tensor) -> bool:
    """Whether something may trace or intercept torch's operators. If not, going round them saves host time."""
    if is_compiling() or type(x) not in PLAIN_TYPES or x.is_meta:
        return True
    return _dispatch_modes() or _functorch_transforms() or _jit_tracing() or _in_forward_mode()


def _in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_transformed() -> bool:
    """Whether a tensor may carry a tangent or be one of `torch.func`'s, which `requires_grad` does not show."""
    return _in_forward_mode() or (not is_compiling() and _functorch_transforms())


def is_unread(tensor: torch.Tensor) -> bool:
    """Whether `torch.load` has yet to fill the tensor. Its legacy format reads values only after unpickling."""
    return getattr(tensor.untyped_storage(), "_torch_load_uninitialized", False)


def mark_static(tensor: torch.Tensor) -> None:
    """Tell torch.compile that no size varies. A torch that ignores the mark only compiles once more."""
    # This is what `torch._dynamo.mark_static` does, without the second that importing it takes.
    tensor._dynamo_static_indices = set(range(tensor.ndim))  # type: ignore[attr-defined]
