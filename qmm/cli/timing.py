"""Timing GPU work without the host in the way, by replaying a CUDA graph."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch

from qmm.tensors.torch_compat import pytree

COLD_BYTES = 250_000_000  # five times an H100's L2
_MOST_COPIES = 200
_MOST_IDLE_BYTES = 1 << 30


def copies_needed(nbytes: int) -> int:
    return max(2, math.ceil(COLD_BYTES / nbytes))


def cold_copies(weight: Any) -> list[Any]:
    """The weight, and as many copies as make each leave L2 before its next turn."""
    count = min(math.ceil(COLD_BYTES / sum(tensor.nbytes for tensor in pytree.tree_leaves(weight))), _MOST_COPIES)
    return [weight, *(pytree.tree_map_only(torch.Tensor, torch.clone, weight) for _ in range(count - 1))]


def capture(work: Callable[[], Any], warm_up: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Unlike `torch.cuda.graph`, this does not wait for the GPU, and seldom empties its cache."""
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MOST_IDLE_BYTES:
        torch.cuda.empty_cache()  # It holds earlier graphs' pools, which nothing frees during a capture.
    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        warm_up()  # on this stream, since cuBLAS keeps state for each
        graph.capture_begin(capture_error_mode="relaxed")  # collected objects and other threads may call CUDA meanwhile
        try:
            result = work()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, result


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def replay_us(graph: torch.cuda.CUDAGraph, burst_ms: float) -> float:
    """The median replay of a burst. The first replay uploads the graph, and the second sizes the burst."""

    def burst(count: int) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        graph.replay()  # keeps the GPU busy while the timed ones are queued
        for event in events[:-1]:
            event.record()
            graph.replay()
        events[-1].record()
        events[-1].synchronize()
        return [start.elapsed_time(stop) for start, stop in itertools.pairwise(events)]

    return 1000 * statistics.median(burst(max(3, min(200, int(burst_ms / burst(1)[0])))))
