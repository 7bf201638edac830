"""Capture a graph of products that nothing has warmed up. A program of its own, so that no kernel is loaded yet."""

import sys

import torch

import qmm
from tests.support import DEVICE, FP32, Kind, activations, assert_within_contract
from tests.tilings import MMA, multistage, wgmma

CALLS = [
    (Kind("int4"), MMA, None),
    (Kind("int4"), multistage(64, 128, 8, 2, 2), None),
    (Kind("fp8", scales=FP32, act="fp8"), wgmma(16, 64, 4, 4, 3), None),
    (Kind("int4"), wgmma(32, 128, 8, 3), 2),
]


def main(backend):
    a, ends = activations(5, 512), torch.tensor([0, 5], dtype=torch.int32, device=DEVICE)
    weights = [kind.stack(experts, 64, 512) if experts else kind.random(64, 512) for kind, _, experts in CALLS]
    packed, graph, results = [qmm.pack(q) for q in weights], torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for pair, (_, config, experts) in zip(packed, CALLS, strict=True):
            options = {"backend": backend, "config": config if backend == "cute" else None}
            y = qmm.grouped_matmul(a, *pair, ends, **options) if experts else qmm.matmul(a, *pair, **options)
            results.append(y)
    a.copy_(activations(5, 512))
    graph.replay()
    for y, q in zip(results, weights, strict=True):
        assert_within_contract(y, a, q[1] if len(q.shape) == 3 else q)


if __name__ == "__main__":
    main(sys.argv[1])
