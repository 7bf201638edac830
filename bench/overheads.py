"""Time what surrounds the kernels: the host's share of a call, start-up, and the quantizers."""

import argparse
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import qmm
from bench import cases
from qmm.cli.timing import capture, copies_needed, replay_us
from qmm.formats import FORMATS
from qmm.tensors.activations import Activations

_START_UP = """
import time, torch
start = time.perf_counter()
import qmm
imported = time.perf_counter() - start
packed = qmm.pack(qmm.quantize(torch.randn(4096, 4096, device="cuda").bfloat16(), "int4"))
a = torch.randn(1, 4096, device="cuda").bfloat16()
torch.cuda.synchronize()
start = time.perf_counter()
qmm.matmul(a, *packed)
torch.cuda.synchronize()
print(imported, time.perf_counter() - start)
"""
_ACTIVATIONS = (
    ("fp8", None),
    ("fp8", 128),
    ("int8", None),
    ("nvfp4", None),
    ("mxfp4", None),
    ("mxfp6_e2m3", None),
    ("mxfp8", None),
)
Figure = tuple[str, float, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _seconds(work: Callable[[], object], calls: int, repeats: int, wait: bool) -> float:
    samples = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if wait:
            torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples[1:])


def _new_m_seconds() -> float:
    """The mean over token counts that the layer has not met."""
    layer = qmm.nn.Linear(cases.weight("int4", 4096, 4096)).bfloat16()
    qmm.nn.warm_up(layer)
    a, samples = cases.gaussian(4096, 4096, torch.bfloat16), []
    torch.empty_like(a)  # so that torch's allocator has room for any result
    with torch.inference_mode():
        for rows in (a[:m] for m in (*range(2, 64), *range(64, 4096, 13))):
            torch.cuda.synchronize()
            start = time.perf_counter()
            layer(rows)
            samples.append(time.perf_counter() - start)
    return statistics.mean(samples)


def _host() -> Iterator[Figure]:
    packed, a = qmm.pack(cases.weight("int4", 4096, 4096)), cases.gaussian(1, 4096, torch.bfloat16)
    w = cases.gaussian(4096, 4096, torch.bfloat16)
    calls = {
        "qmm.matmul": lambda: qmm.matmul(a, *packed),
        "qmm.matmul on triton": lambda: qmm.matmul(a, *packed, backend="triton"),
        "torch's linear": lambda: torch.nn.functional.linear(a, w),
    }
    for name, call in calls.items():
        yield f"host time of {name}, M=1", 1e6 * _seconds(call, calls=200, repeats=15, wait=False), "us"
    yield "host time of a layer at a new M, after warm_up", 1e6 * _new_m_seconds(), "us"
    output = subprocess.run([sys.executable, "-c", _START_UP], capture_output=True, text=True, check=True).stdout
    imported, first_call = map(float, output.split())
    yield "import qmm, after torch", imported, "s"
    yield "first call of a new process, with a warm cache", first_call, "s"


def _terabytes_per_second(work: Callable[[torch.Tensor], Any], inputs: list[torch.Tensor]) -> tuple[float, Any]:
    graph, outputs = capture(lambda: [work(x) for x in inputs * 4], lambda: work(inputs[0]))
    return (inputs[0].nbytes + outputs[0].nbytes) * len(outputs) / replay_us(graph, burst_ms=20) / 1e6, outputs


def _same_bits(one: Activations, other: Activations) -> bool:
    return all(map(torch.equal, one._tensors().values(), other._tensors().values()))


def _quantizers() -> Iterator[Figure]:
    a = cases.gaussian(4096, 8192, torch.bfloat16)
    inputs = [a.clone() for _ in range(copies_needed(a.nbytes))]
    copy, _ = _terabytes_per_second(torch.clone, inputs)
    yield "copy of 4096x8192", copy, "TB/s"
    for format, group in _ACTIVATIONS:
        quantize = functools.partial(qmm.quantize_activations, format=format, group_size=group)
        rate, outputs = _terabytes_per_second(quantize, inputs)
        expected = qmm.reference.quantize_activations(a, format, group_size=group)
        if not all(_same_bits(output, expected) for output in outputs):
            raise AssertionError(f"the {format} quantizer differs from the reference")
        groups = f" in groups of {group}" if group else ""
        yield f"quantize_activations to {format}{groups}", 100 * rate / copy, "% of copy"
    w = cases.gaussian(8192, 28672, torch.bfloat16)
    for format in FORMATS:
        work = functools.partial(lambda format: qmm.pack(qmm.quantize(w, format)), format)
        yield f"quantize and pack 8192x28672 to {format}", _seconds(work, calls=1, repeats=1, wait=True), "s"


def run(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for source in (_host, _quantizers):
        for name, value, unit in source():
            print(f"{name}: {value:.3g} {unit}")
            yield {"figure": name, "value": value, "unit": unit}
