"""The method: one CUDA graph of back-to-back calls over rotating copies of the weight, with every output checked."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from qmm.cli.timing import capture, replay_us

CONTRACT_ERROR = 2.0**-7
_GRAPH_US = 600  # long enough that launching the graph does not show
_HEAVY_US = 30  # from here up, two bursts in a row can reach an H100's power limit
_MOST_CALLS = 512


class Timing(NamedTuple):
    us: float
    error: float  # the worst row's relative norm


def fastest(trials: Mapping[str | None, Timing], allowed_error: float) -> str | None:
    """The fastest of those that are right, or None if none is."""
    right = [name for name, trial in trials.items() if trial.error <= allowed_error]
    return min(right, key=lambda name: trials[name].us, default=None)


def relative_error(outputs: Sequence[torch.Tensor], expected: torch.Tensor) -> float:
    """The worst row's error, since one wrong row of thousands barely moves a matrix's norm. NaN if any value is."""
    together, sizes = max(1, (1 << 24) // expected.numel()), expected.norm(dim=-1).clamp_min(torch.finfo().tiny)
    batches = (torch.stack(list(outputs[i : i + together])) for i in range(0, len(outputs), together))
    return float(torch.stack([((batch - expected).norm(dim=-1) / sizes).max() for batch in batches]).max())


def checked(row: dict[str, Any], is_right: bool) -> dict[str, Any]:
    """The row, marked as failed unless its result is right."""
    return row if is_right else row | {"failed": "wrong result"}


def apart(call: Callable[[Any], torch.Tensor]) -> Callable[[Any], torch.Tensor]:
    """`call` after a tiny kernel of torch's, as in a model. It then cannot overlap with the call before."""
    counter = torch.zeros(1, device="cuda")

    def after_another_kernel(weight: Any) -> torch.Tensor:
        counter.add_(1)
        return call(weight)

    return after_another_kernel


def measure(
    call: Callable[[Any], torch.Tensor],
    weights: Sequence[Any],
    expected: torch.Tensor,
    least_us: float,
    burst_ms: float = 20,
) -> Timing:
    """Time `call` on each of `weights` in turn, and check it. `least_us` is a low estimate of one call."""
    rounds = max(1, min(math.ceil(_GRAPH_US / (least_us * len(weights))), _MOST_CALLS // len(weights)))
    calls = [weight for _ in range(rounds) for weight in weights]
    us, outputs = _replayed([functools.partial(call, weight) for weight in calls], least_us > _HEAVY_US, burst_ms)
    return Timing(us, relative_error(outputs, expected))


def measure_each(
    calls: Sequence[Callable[[], torch.Tensor]], expected: Sequence[torch.Tensor], burst_ms: float = 20
) -> Timing:
    """Time and check calls that differ in their results."""
    us, outputs = _replayed(calls, heavy=True, burst_ms=burst_ms)
    errors = [relative_error([y], exact) for y, exact in zip(outputs, expected, strict=True)]
    return Timing(us, float(torch.tensor(errors).max()))


def _replayed(calls: Sequence[Callable[[], Any]], heavy: bool, burst_ms: float) -> tuple[float, list[torch.Tensor]]:
    graph, outputs = capture(lambda: [call() for call in calls], calls[0])
    poison = math.nan if outputs[0].is_floating_point() else -1
    torch._foreach_mul_(outputs, 0)
    torch._foreach_add_(outputs, poison)
    if heavy:
        torch.cuda.synchronize()
        time.sleep(2 * burst_ms / 1000)  # or the power drawn by the work before would slow this
    return replay_us(graph, burst_ms) / len(outputs), outputs


def floor_us(nbytes: int, flops: int, narrow: bool) -> float:
    """An H100's yardstick: a kernel that only reads, or its tensor cores' measured peak."""
    return max(1.5 + nbytes / 3.23e6, flops / (1487e6 if narrow else 787e6))
