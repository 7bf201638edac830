"""One vLLM engine, in a process of its own, for `bench serve`: python -m bench.engine FOLDER OPTIONS_JSON RESULT_FILE.

It writes its figures once it has started, waits for a line on its input, and writes them again once it has been timed.
"""

import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

BATCHES = (1, 16, 64)
_PROMPT, _STEPS, _PREFILL = 128, 128, 2048
_STEADY, _REPLAYS = 12, 50


class WorkerProbe:
    """vLLM mixes this into its worker, the process that has the GPU."""

    def watch_graph(self) -> None:
        """Time the graph of a steady decode step. Replaying it computes the same step again, which is harmless."""
        replay, recent = torch.cuda.CUDAGraph.replay, []
        self.graph_ms: float | None = None

        def watched(graph: torch.cuda.CUDAGraph) -> None:
            replay(graph)
            recent.append(graph)
            if recent[-_STEADY:] == [graph] * _STEADY:
                patch.stop()
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                for _ in range(_REPLAYS):
                    replay(graph)
                end.record()
                end.synchronize()
                self.graph_ms = start.elapsed_time(end) / _REPLAYS

        patch = mock.patch.object(torch.cuda.CUDAGraph, "replay", watched)
        patch.start()

    def graph_time(self) -> float | None:
        return self.graph_ms

    def qmm_preparations(self) -> int:
        """The plans that qmm has made and the kernels that it has loaded. No request should add to them."""
        from qmm.backends.cute.runtime import cache
        from qmm.backends.triton import programs
        from qmm.ops import dispatch

        return sum(map(len, dispatch._routes.values())) + cache.load.cache_info().misses + len(programs._compiled)


def _generate(llm: Any, batch: int, length: int, tokens: int, **options: Any) -> tuple[float, Any]:
    from vllm import SamplingParams

    chooser = random.Random(0)
    prompts = [{"prompt_token_ids": chooser.choices(range(3, 1000), k=length)} for _ in range(batch)]
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)
    start = time.perf_counter()
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - start, outputs


def _log_probabilities(llm: Any) -> list[float]:
    (output,) = _generate(llm, 1, 64, 1, prompt_logprobs=0)[1]
    return [x[token].logprob for x, token in zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)]


def _timings(llm: Any) -> dict[str, float]:
    figures = {}
    for batch in BATCHES:  # the difference between a long run and a short one is decode steps alone
        runs = [[_generate(llm, batch, _PROMPT, 8 + steps)[0] for steps in (0, _STEPS)] for _ in range(5)]
        short, long = map(statistics.median, zip(*runs, strict=True))
        figures[f"tokens_per_s_{batch}"] = batch * _STEPS / (long - short)
        llm.collective_rpc("watch_graph")
        _generate(llm, batch, _PROMPT, 40)
        figures[f"graph_ms_{batch}"] = llm.collective_rpc("graph_time")[0]
    figures["prefill_ms"] = 1e3 * statistics.median(_generate(llm, 1, _PREFILL, 1)[0] for _ in range(9))
    return figures


def main(folder: str, options: str, result: Path) -> None:
    from vllm import LLM

    def report() -> None:
        result.with_suffix(".part").write_text(json.dumps(figures))
        result.with_suffix(".part").replace(result)

    defaults = {"skip_tokenizer_init": True, "max_model_len": 4096, "enable_prefix_caching": False}
    memory = {"kv_cache_memory_bytes": 3 * 2**30, "gpu_memory_utilization": 0.05}  # so that engines share the GPU
    start = time.perf_counter()
    llm = LLM(folder, worker_extension_cls="bench.engine.WorkerProbe", **defaults | memory | json.loads(options))
    figures: dict[str, Any] = {"start_s": time.perf_counter() - start}
    prepared = llm.collective_rpc("qmm_preparations")[0]
    figures["log_probabilities"] = _log_probabilities(llm)
    for batch, length in ((1, _PREFILL), *((batch, _PROMPT) for batch in BATCHES)):
        _generate(llm, batch, length, 8)
    figures["late_preparations"] = llm.collective_rpc("qmm_preparations")[0] - prepared
    report()
    if sys.stdin.readline():
        figures |= _timings(llm)
        figures["late_preparations"] = llm.collective_rpc("qmm_preparations")[0] - prepared
        report()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
