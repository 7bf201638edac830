"""Quantizing a model's layers in the order that they run, each for the inputs that it will really get.

Every sample goes through a block twice: as in the float model, and as in the model quantized so far. The second gives
the Hessian, and the difference lets a layer make up for some of the error that reaches it.
"""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from qmm.errors import check_finite, some_of
from qmm.models import replay, statistics
from qmm.models.replay import Block, Call, Sample, Stop, Stream
from qmm.models.statistics import Hessians, Inputs, Layer, as_weight, fields, watching
from qmm.quantization.moments import corrected
from qmm.reference import dequantize
from qmm.tensors.quantized import Quantized

_PASS_BYTES = 2 << 30  # of Hessians, for layers that are in no block
_FORMS = "calibration must be an iterable of the model's inputs, as tensors or mappings of keywords"


def checked_samples(model: Any, calibration: Iterable[Sample], layers: Mapping[Layer, str]) -> list[Sample]:
    """On the model's device. Each is run once, so that a bad one is met while the model is still whole."""
    if isinstance(calibration, str | Mapping) or not isinstance(calibration, Iterable):
        raise TypeError(f"{_FORMS}, got {type(calibration).__name__}")
    samples, device = list(calibration), next(model.parameters()).device
    if not samples:
        raise ValueError(f"{_FORMS}, got an empty one")
    if device.type == "meta":
        raise ValueError("calibration needs a model with values, got one on the meta device")
    for layer, name in layers.items():
        for field in fields(layer):
            check_finite(f"{name}.{field}", getattr(layer, field).detach())

    def placed(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        is_unbatched_text = value.ndim == 1 and not value.is_floating_point() and hasattr(model, "can_generate")
        return (value[None] if is_unbatched_text and is_unbatched else value).to(device)

    def check(layer: Layer, inputs: Inputs) -> None:
        if inputs[0].numel():
            check_finite(f"the input of {layers[layer]} on calibration[{index}]", inputs[0])

    with calibrating(model), watching(layers, check):
        for index, sample in enumerate(samples):
            if isinstance(sample, Mapping):
                is_unbatched = getattr(sample.get("input_ids"), "ndim", None) == 1
                samples[index] = {name: placed(value) for name, value in sample.items()}
            elif is_unbatched := torch.is_tensor(sample):
                samples[index] = placed(sample)
            else:
                raise TypeError(f"{_FORMS}, got {type(sample).__name__} as calibration[{index}]")
            replay.run(model, samples[index])
    return samples


@contextlib.contextmanager
def calibrating(model: torch.nn.Module) -> Iterator[None]:
    """No gradients, and no dropout. Modules go by name, since layers are replaced meanwhile."""
    modes = {name: module.training for name, module in model.named_modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for name, module in model.named_modules():
            module.training = modes.get(name, modes.get(name.rpartition(".")[0], False))


def calibrate(
    model: torch.nn.Module,
    samples: list[Sample],
    layers: dict[Layer, str],
    quantize: Callable[[str, torch.Tensor, torch.Tensor], Quantized],
    loaded: Callable[[Block], AbstractContextManager[object]] = contextlib.nullcontext,
) -> Iterator[None]:
    """Call `quantize` with each weight's name, values and Hessian. Run it under `calibrating`.

    It pauses whenever the layers quantized so far may be replaced, and empties `layers` so that they can be freed.
    Layers that never run get a warning and no call. A block is touched only inside `loaded`.
    """
    blocks, reals = replay.find_blocks(model), [_real_tokens(sample) for sample in samples]
    streams = [
        (Stream(model, sample, blocks), Stream(model, sample, blocks), real)
        for sample, real in zip(samples, reals, strict=True)
    ]
    for _ in blocks:
        for exact, actual, _real in streams:
            exact.advance()
            actual.advance()
        if not (reached := Counter(actual.call.block for _, actual, _ in streams if actual.call)):
            break
        # A branch that few samples take, such as a vision tower, is first.
        block = min(reached, key=reached.__getitem__)
        with loaded(block):
            here = [pair for pair in streams if all(each.call and each.call.block is block for each in pair[:2])]
            _Block(block, here, layers, quantize).calibrate()
        yield

    inside = {id(module) for block in blocks for module in block.modules()}
    outside = [layer for layer in layers if id(layer) not in inside]
    while outside:
        batch, size = [], 0
        while outside and size < _PASS_BYTES:
            batch.append(layer := outside.pop(0))
            weights = [as_weight(layer, getattr(layer, field)) for field in fields(layer)]
            size += sum(4 * w.shape[:-2].numel() * w.shape[-1] ** 2 for w in weights)
        _in_one_pass(batch, [(actual.advance, real) for _, actual, real in streams], layers, quantize)
        yield
    if layers:
        warnings.warn(f"the calibration never ran {some_of(list(layers.values()))}, quantized without it", stacklevel=4)


def _real_tokens(sample: Sample) -> torch.Tensor | None:
    mask = sample.get("attention_mask") if isinstance(sample, Mapping) else None
    return mask.flatten() != 0 if torch.is_tensor(mask) and mask.ndim == 2 and not mask.all() else None


def _in_one_pass(
    batch: list[Layer],
    runs: Iterable[tuple[Callable[[], object], torch.Tensor | None]],
    layers: dict[Layer, str],
    quantize: Callable[[str, torch.Tensor, torch.Tensor], object],
) -> None:
    """For layers whose rows in the float model cannot be paired with their own, such as experts."""
    hessians = Hessians()
    with watching(batch, hessians.see):
        for run, hessians.real in runs:
            run()
            hessians.flush()
    for layer in batch:
        name = layers[layer]
        for field in fields(layer):
            if (hessian := hessians.of(layer, field)) is not None:
                quantize(f"{name}.{field}", as_weight(layer, getattr(layer, field)), hessian)
                layers.pop(layer, None)


class _Block:
    """The work on one block. Its own weights stay in floats, and `_weights` holds the quantized ones' values."""

    def __init__(
        self,
        block: Block,
        streams: list[tuple[Stream, Stream, torch.Tensor | None]],
        layers: dict[Layer, str],
        quantize: Callable[[str, torch.Tensor, torch.Tensor], Quantized],
    ) -> None:
        self._streams, self._layers, self._quantize = streams, layers, quantize
        self._calls = [(exact.call, actual.call, real) for exact, actual, real in streams if exact.call and actual.call]
        self._own = {module: name for name, module in block.named_modules() if module in layers}
        self._places = {f"{layers[layer]}.{field}": (layer, field) for layer in self._own for field in fields(layer)}
        self._weights: dict[str, torch.Tensor] = {}

    def calibrate(self) -> None:
        for stage in self._stages():
            self._calibrate_stage(stage)
        if rest := [layer for layer in self._own if layer in self._layers]:
            runs = [(functools.partial(actual.run, self._weights), real) for _, actual, real in self._calls]
            _in_one_pass(rest, runs, self._layers, self._keep)
            del runs
        self._calls.clear()  # Each input is then freed as its output is made.
        for exact, actual, _ in self._streams:
            exact.finish({})
            actual.finish(self._weights)

    def _keep(self, key: str, w: torch.Tensor, hessian: torch.Tensor) -> None:
        layer, field = self._places[key]
        values = torch.empty_like(getattr(layer, field))
        as_weight(layer, values).copy_(dequantize(self._quantize(key, w, hessian), values.dtype))
        self._weights[f"{self._own[layer]}.{field}"] = values

    def _stages(self) -> list[list[Layer]]:
        """The linear layers that take every token once, in order, and together if they take one tensor."""
        call, seen = self._calls[0][0], list[tuple[Layer, torch.Tensor]]()
        with watching(self._own, lambda layer, inputs: seen.append((layer, inputs[0]))):
            call.run({})
        counts, stages = Counter(layer for layer, _ in seen), dict[int, list[Layer]]()
        for layer, x in seen:
            if counts[layer] == 1 and len(fields(layer)) == 1 and x.shape[:-1].numel() == seen[0][1].shape[:-1].numel():
                stages.setdefault(id(x), []).append(layer)
        return list(stages.values())

    def _calibrate_stage(self, stage: list[Layer]) -> None:
        hessian = cross = None
        for exact_call, actual_call, real in self._calls:
            exact, x = _input(stage[0], exact_call, {}), _input(stage[0], actual_call, self._weights)
            if x is None or exact is None or x.shape != exact.shape:
                continue
            exact, x = statistics.rows(exact, real), statistics.rows(x, real)
            hessian = statistics.add_product(hessian, x)
            # A correction needs few bits, but more range than fp16 has.
            narrow = torch.float32 if x.dtype == torch.float32 else torch.bfloat16
            cross = torch.zeros_like(hessian) if cross is None else cross
            cross += (exact - x).to(narrow).T @ x.to(narrow)
        if hessian is None or cross is None:
            return
        check_finite(f"the input of {self._layers[stage[0]]}", hessian)
        weights = [as_weight(layer, layer.get_parameter("weight")) for layer in stage]
        drifts = [w.float() @ cross for w in weights]
        del cross
        for layer, w in zip(stage, weights, strict=True):
            self._keep(f"{self._layers.pop(layer)}.weight", corrected(w, hessian, drifts.pop(0)), hessian)


def _input(layer: Layer, call: Call, weights: dict[str, torch.Tensor]) -> torch.Tensor | None:
    found = []

    def take(layer: Layer, inputs: Inputs) -> None:
        found.append(inputs[0])
        raise Stop

    with contextlib.suppress(Stop), watching([layer], take):
        call.run(weights)
    return found[0] if found else None
