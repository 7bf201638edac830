"""Running a transformers model a block at a time, without knowing its architecture.

The model's own `forward` makes each block's arguments, masks and positions included. It is run again for every block,
with the finished ones standing in for themselves, and is stopped at the first that is not finished.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

Sample = torch.Tensor | Mapping[str, Any]
Block = torch.nn.Module


class Stop(Exception):
    """Ends a forward pass that has given what was wanted of it."""


def find_blocks(model: torch.nn.Module) -> dict[Block, str]:
    """transformers marks its blocks as what gradient checkpointing may run again."""
    layers, blocks = sys.modules.get("transformers.modeling_layers"), dict[Block, str]()
    for name, module in model.named_modules() if layers else ():
        is_outermost = name and not any(name.startswith(f"{outer}.") for outer in blocks.values())
        if layers and isinstance(module, layers.GradientCheckpointingLayer) and is_outermost:
            blocks[module] = name
    return blocks


def run(model: torch.nn.Module, sample: Sample) -> None:
    args, kwargs = ((), dict(sample)) if isinstance(sample, Mapping) else ((sample,), {})
    if hasattr(model, "can_generate") and model.can_generate():  # type: ignore[operator]
        kwargs["use_cache"] = False  # A block runs several times on one sample, and a cache would grow each time.
    model(*args, **kwargs)


@dataclass
class Call:
    block: Block
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, weights: dict[str, torch.Tensor]) -> Any:
        """With `weights` in place of the block's own. The input is copied, in case the block overwrites it."""
        args = (self.args[0].clone(), *self.args[1:]) if self.args and torch.is_tensor(self.args[0]) else self.args
        return torch.func.functional_call(self.block, weights, args, self.kwargs)


@dataclass
class _Result:
    output: Any
    shared: dict[str, dict[Any, Any]]  # what the block's mappings held afterwards, such as Gemma's shared keys


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple | list) and value else value


class Stream:
    """One sample's way through the blocks."""

    def __init__(self, model: torch.nn.Module, sample: Sample, blocks: Iterable[Block]) -> None:
        self._model, self._sample, self._blocks = model, sample, blocks
        self._results: dict[Block, _Result] = {}
        self.call: Call | None = None

    def advance(self) -> None:
        """Set `call` to that of the next block, or run to the model's end."""
        self.call = None
        with contextlib.suppress(Stop), contextlib.ExitStack() as stack:
            for block in self._blocks:
                stack.enter_context(_replaced_forward(block, self._stand_in))
            run(self._model, self._sample)

    def finish(self, weights: dict[str, torch.Tensor]) -> None:
        call, self.call = self.call, None
        assert call is not None
        output = call.run(weights)
        shared = {name: dict(value) for name, value in call.kwargs.items() if isinstance(value, MutableMapping)}
        result, hidden = _Result(output, shared), _first(call.args)
        for block, earlier in self._results.items():
            # In a chain of like blocks, each may as well return what the last did, which frees its own result.
            is_link = type(block) is type(call.block) and _first(earlier.output) is hidden
            if is_link and type(earlier.output) is type(output) and hidden.shape == _first(output).shape:
                self._results[block] = result
        self._results[call.block] = result

    def _stand_in(self, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if block not in self._results:
            self.call = Call(block, args, kwargs)
            raise Stop
        for name, entries in self._results[block].shared.items():
            kwargs.get(name, {}).update(entries)
        return self._results[block].output


@contextlib.contextmanager
def _replaced_forward(block: Block, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(block).get("forward")
    vars(block)["forward"] = lambda *args, **kwargs: forward(block, args, kwargs)
    try:
        yield
    finally:
        del vars(block)["forward"]
        if own is not None:
            vars(block)["forward"] = own
