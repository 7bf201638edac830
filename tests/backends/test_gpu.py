"""Streams, graphs, memory and sizes that only a GPU has."""

import gc
import math
import sys
import threading
from pathlib import Path

import pytest
import torch

import qmm
from tests.support import (
    BF16,
    DEVICE,
    KERNEL_BACKENDS,
    Kind,
    activations,
    assert_within_contract,
    constant_weight,
    never_waiting,
    ones,
    run_python,
)
from tests.tilings import MMA, cute, multistage, name, wgmma

SPLIT_AND_NOT = [
    ("triton", qmm.Config(tile_m=16, tile_n=64, split_k=1)),
    ("triton", qmm.Config(tile_m=16, tile_n=64, split_k=4)),
    cute(MMA),
    cute(wgmma(32, 128, 8, 3)),
    cute(wgmma(16, 128, 4, 4, 3)),
    cute(multistage(32, 128, 4, 3)),
    cute(multistage(64, 128, 8, 2, 2)),
]
pytestmark = pytest.mark.gpu
every_kernel = pytest.mark.parametrize(("backend", "config"), SPLIT_AND_NOT, ids=name)


def has_partial_sums(config):
    return config.kernel != "wgmma" and config.split_k not in (None, 1)


@pytest.mark.parametrize(("backend", "config"), [("reference", None), *SPLIT_AND_NOT], ids=name)
def test_a_graph_sees_new_activations_and_a_reloaded_weight(backend, config):
    a, packed = ones(1, 512), qmm.pack(constant_weight("int4", 512))
    qmm.matmul(a, *packed, backend=backend, config=config)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = qmm.matmul(a, *packed, backend=backend, config=config)
    a.fill_(2)
    graph.replay()
    assert (y == 1024).all()
    qmm.pack(constant_weight("int4", 512, scale=2.0**60), out=packed)  # which takes the other decoder
    graph.replay()
    assert (y.double() == 2.0**70).all()


@every_kernel
def test_streams_and_threads_share_no_state(backend, config):
    packed, results = qmm.pack(constant_weight("int4", 4096, n=4096)), {}
    torch.cuda.synchronize()

    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = value * ones(1, 4096)
            results[value] = torch.cat(
                [qmm.matmul(a, *packed, backend=backend, config=config) for _ in range(1000)]
            ).cpu()

    threads = [threading.Thread(target=work, args=(value,)) for value in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (results[1] == 4096).all() and (results[2] == 8192).all()


@every_kernel
def test_nothing_is_read_before_the_previous_kernel_has_written_it(backend, config):
    good, spoiled = (qmm.pack(constant_weight("int4", 4096, n=1024, value=value)) for value in (1, -5))
    packed, a = qmm.pack(constant_weight("int4", 4096, n=1024)), ones(1, 4096)
    # The writer of `a` is itself a product, and so lets its successor start early.
    writer, source = qmm.pack(constant_weight("int4", 4096, n=4096, scale=2.0**-12)), ones(1, 4096)
    options = {"backend": backend, "config": config}

    def one_round():
        a.fill_(math.nan)
        qmm.matmul(source, *writer, out=a, **options)
        yield qmm.matmul(a, *packed, **options)
        for target, wrong, right in (
            (packed[0]._words, spoiled[0]._words, good[0]._words),
            (packed[1]._groups, 0xFF * torch.ones_like(good[1]._groups), good[1]._groups),
        ):
            torch.bitwise_or(wrong, 0, out=target)
            torch.bitwise_or(right, 0, out=target)
            yield qmm.matmul(a, *packed, **options)

    list(one_round())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        right = (torch.cat([y for _ in range(50) for y in one_round()]) == 4096).all()
    for _ in range(20):
        graph.replay()
        assert right


@every_kernel
def test_an_output_past_32_bit_offsets(backend, config):
    k = 512 if config.split_k not in (None, 1) else 16
    m = 16385 if has_partial_sums(config) else 32769  # there it is the partial sums that pass 2^31
    y = qmm.matmul(ones(m, k), *qmm.pack(constant_weight("int4", k, n=65536)), backend=backend, config=config)
    assert y.aminmax() == (k, k)
    del y
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("backend", "config"), [SPLIT_AND_NOT[0], *SPLIT_AND_NOT[2:4], SPLIT_AND_NOT[5]], ids=name)
def test_operands_past_32_bit_offsets(backend, config):
    q = constant_weight("int4", 65536, n=65600)
    q.codes[-1] = 10
    y = qmm.matmul(ones(1, 65536), *qmm.pack(q), backend=backend, config=config)
    assert (y[0, :-1] == 65536).all() and y[0, -1] == 131072
    del q
    a = ones(32800, 65536)
    a[-1] = 2
    y = qmm.matmul(a, *qmm.pack(constant_weight("int4", 65536, n=16)), backend=backend, config=config)
    assert (y[:-1] == 65536).all() and (y[-1] == 131072).all()
    del a
    torch.cuda.empty_cache()


@every_kernel
def test_a_call_allocates_only_its_output_and_partial_sums_and_never_waits(backend, config):
    q, a, bias = Kind("int4").random(256, 1024), activations(8, 1024), activations(256)
    packed, out = qmm.pack(q), torch.empty(8, 256, dtype=BF16, device=DEVICE)
    for given, outputs in ((None, 1), (out, 0)):
        qmm.matmul(a, *packed, bias=bias, out=given, backend=backend, config=config)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        with never_waiting():
            y = qmm.matmul(a, *packed, bias=bias, out=given, backend=backend, config=config)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == outputs + has_partial_sums(config)
        assert_within_contract(y, a, q, bias=bias)


def _memory():
    """Python's blocks, the process's resident pages, and torch's bytes on the GPU."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return torch.tensor([sys.getallocatedblocks(), pages, torch.cuda.memory_allocated()])


@pytest.mark.parametrize(("backend", "config"), SPLIT_AND_NOT[0:3:2], ids=name)
def test_memory_does_not_grow_over_100_000_calls(backend, config):
    """Each round brings more new values of M than are remembered, all in one range, and so ends with full tables."""
    packed, count, after = qmm.pack(constant_weight("int4", 128)), 8192, []
    a = ones(10 * count + 1, 128)
    for first in (8 * count + 1, 9 * count + 1):
        for m in range(first, first + count):
            rows = a[:m]
            for _ in range(math.ceil(50_000 / count)):
                y = qmm.matmul(rows, *packed, backend=backend, config=config)
        assert (y == 128).all()
        del y
        after.append(_memory())
    assert (after[1] - after[0] <= torch.tensor([count, 4096, 0])).all(), after


@pytest.mark.parametrize("backend", KERNEL_BACKENDS)
@pytest.mark.parametrize(
    "environment", [{}, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}], ids=["torch", "cuda"]
)
def test_a_first_call_may_be_inside_a_graph_capture_under_either_allocator(backend, environment):
    process = run_python("-m", "tests.first_capture", backend, **environment)
    assert process.returncode == 0, process.stderr


def test_packing_does_not_depend_on_the_device():
    q = Kind("mxfp4", global_scale="rows").random(100, 300)
    for here, there in zip(qmm.pack(q), qmm.pack(q.to("cpu")), strict=True):
        assert all(map(torch.equal, here.to("cpu")._tensors().values(), there._tensors().values()))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current():
    packed = [half.to("cuda:1") for half in qmm.pack(constant_weight("int4", 128))]
    assert (qmm.matmul(ones(1, 128).to("cuda:1"), *packed) == 128).all()
    with pytest.raises(ValueError, match="a must be on cuda:1"):
        qmm.matmul(ones(1, 128), *packed)
