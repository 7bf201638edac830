"""One vLLM engine, in a process of its own, for `bench serve`: python -m bench.engine FOLDER OPTIONS_JSON RESULT_FILE.

It writes its figures once it has started, waits for a line on its input, and writes them again once it has been timed.
"""

import functools
import json
import random
import resource
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench import soak

BATCHES = (1, 16, 64)
_PROMPT, _STEPS, _PREFILL = 128, 128, 2048
_STEADY, _REPLAYS = (12,), 50
_AROUND_PROMPT = (116, 124, 132, 140)  # Steps from one token. Several even out the luck of the routing.


class WorkerProbe:
    """vLLM mixes this into its worker, the process that has the GPU."""

    def watch_graph(self, steps: Sequence[int]) -> None:
        """Time a graph once it has run for each of `steps` on end. That computes a step again, which is harmless."""
        replay, streak = torch.cuda.CUDAGraph.replay, list[torch.cuda.CUDAGraph]()
        self.graph_times: list[float] = []

        def watched(graph: torch.cuda.CUDAGraph) -> None:
            replay(graph)
            streak[:] = [*streak, graph] if graph in streak else [graph]
            if len(streak) in steps:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                for _ in range(_REPLAYS):
                    replay(graph)
                end.record()
                end.synchronize()
                self.graph_times.append(start.elapsed_time(end) / _REPLAYS)

        self.graph_patch = mock.patch.object(torch.cuda.CUDAGraph, "replay", watched)
        self.graph_patch.start()

    def graph_time(self) -> float | None:
        self.graph_patch.stop()
        return statistics.mean(self.graph_times) if self.graph_times else None

    def megabytes(self) -> dict[str, float]:
        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        used = {"tensors": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved(), "host": on_host}
        return {name: size / 1e6 for name, size in used.items()}

    def qmm_preparations(self) -> int:
        """The plans that qmm has made and the kernels that it has loaded. No request should add to them."""
        from qmm.backends.cute.runtime import cache
        from qmm.backends.triton import programs
        from qmm.ops import dispatch

        return sum(map(len, dispatch._routes.values())) + cache.load.cache_info().misses + len(programs._compiled)


def _generate(llm: Any, batch: int, length: int, tokens: int, seed: int = 0, **options: Any) -> tuple[float, Any]:
    from vllm import SamplingParams

    chooser = random.Random(seed)
    prompts = [{"prompt_token_ids": chooser.choices(range(3, 1000), k=length)} for _ in range(batch)]
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)
    start = time.perf_counter()
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - start, outputs


def _answers(llm: Any, requests: list[soak.Request]) -> list[soak.Answer]:
    from vllm import SamplingParams

    sampling = functools.partial(SamplingParams, temperature=0, ignore_eos=True, detokenize=False, logprobs=0)
    prompts = [{"prompt_token_ids": x.prompt} for x in requests]
    results = llm.generate(prompts, [sampling(max_tokens=x.tokens) for x in requests], use_tqdm=False)
    return [soak.Answer(len(x.outputs[0].token_ids), x.outputs[0].cumulative_logprob) for x in results]


def _log_probabilities(llm: Any) -> dict[int, list[float]]:
    """Log-probabilities, by the number of tokens in a step. A step of one gives that of the likeliest next token."""
    found = {1: [_generate(llm, 1, 1, 1, seed, logprobs=0)[1][0].outputs[0].cumulative_logprob for seed in range(16)]}
    for length in BATCHES[1:]:
        (output,) = _generate(llm, 1, length, 1, prompt_logprobs=0)[1]
        pairs = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
        found[length] = [x[token].logprob for x, token in pairs]
    return found


def _graph_ms(llm: Any, batch: int, length: int, steps: Sequence[int]) -> Any:
    llm.collective_rpc("watch_graph", args=(steps,))
    _generate(llm, batch, length, max(steps) + 60)  # The first requests start some steps ahead of the last.
    return llm.collective_rpc("graph_time")[0]


def _timings(llm: Any) -> dict[str, float]:
    figures = {}
    for batch in BATCHES:  # the difference between a long run and a short one is decode steps alone
        runs = [[_generate(llm, batch, _PROMPT, 8 + steps)[0] for steps in (0, _STEPS)] for _ in range(5)]
        short, long = map(statistics.median, zip(*runs, strict=True))
        figures[f"tokens_per_s_{batch}"] = batch * _STEPS / (long - short)
        figures[f"graph_ms_{batch}"] = _graph_ms(llm, batch, _PROMPT, _STEADY)
    figures["prefill_ms"] = 1e3 * statistics.median(_generate(llm, 1, _PREFILL, 1)[0] for _ in range(9))
    return figures


def main(folder: str, options: str, result: Path) -> None:
    from vllm import LLM

    def report() -> None:
        result.with_suffix(".part").write_text(json.dumps(figures))
        result.with_suffix(".part").replace(result)

    defaults: dict[str, Any] = {"skip_tokenizer_init": True, "max_model_len": 4096, "enable_prefix_caching": False}
    memory = {"kv_cache_memory_bytes": 3 * 2**30, "gpu_memory_utilization": 0.05}  # so that engines share the GPU
    start, chosen = time.perf_counter(), json.loads(options)
    if graphs_only := chosen.pop("graphs_only", False):  # Every step is then padded to one of the batches.
        defaults |= {"max_num_batched_tokens": BATCHES[-1], "max_num_seqs": BATCHES[-1]}
        defaults["compilation_config"] = {"cudagraph_capture_sizes": list(BATCHES)}
    if requests := chosen.pop("soak", None):
        defaults["max_num_seqs"] = soak.AT_ONCE
    llm = LLM(folder, worker_extension_cls="bench.engine.WorkerProbe", **defaults | memory | chosen)
    figures: dict[str, Any] = {"start_s": time.perf_counter() - start}
    prepared = llm.collective_rpc("qmm_preparations")[0]
    figures["log_probabilities"] = _log_probabilities(llm)
    for batch, length in () if graphs_only else ((1, _PREFILL), *((batch, _PROMPT) for batch in BATCHES)):
        _generate(llm, batch, length, 8)
    figures["late_preparations"] = llm.collective_rpc("qmm_preparations")[0] - prepared
    report()
    if sys.stdin.readline():
        if requests:
            figures |= soak.run(functools.partial(_answers, llm), lambda: llm.collective_rpc("megabytes")[0], requests)
        elif graphs_only:
            figures |= {f"graph_ms_{batch}": _graph_ms(llm, batch, 1, _AROUND_PROMPT) for batch in BATCHES}
        else:
            figures |= _timings(llm)
        figures["late_preparations"] = llm.collective_rpc("qmm_preparations")[0] - prepared
        report()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
