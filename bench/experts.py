"""Time the grouped product of a mixture of experts, on rows that are sorted already, beside Humming and bf16."""

import argparse
import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

import qmm
from bench import cases, contenders, jobs, report, timing
from bench.cases import CASES
from bench.contenders import CONTENDERS
from qmm.backends import cute
from qmm.backends.base import Config, Plan, Problem
from qmm.backends.cute.planning import planner
from qmm.cli import options
from qmm.startup import compiling


class Layer(NamedTuple):
    experts: int
    top: int
    n: int
    k: int
    skew: float = 0  # an expert's popularity falls as its rank to this power


LAYERS = {
    "qwen3": Layer(128, 8, 1536, 2048),
    "qwen3-skewed": Layer(128, 8, 1536, 2048, skew=1),
    "gpt-oss": Layer(32, 4, 5760, 2880),
}
_BANDS = {"1 to 256 tokens": (1, 16, 64, 128, 256), "1024 and 4096": (1024, 4096)}
PEERS = ("humming", "humming_pdl")
_CONTENDERS = ("cute", "triton", *PEERS, "grouped_mm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    weight_only = [name for name, case in CASES.items() if case.act is None]
    parser.add_argument("--case", nargs="+", choices=weight_only, default=["int4", "mxfp4"])
    parser.add_argument("--layer", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=options.positive, default=sum(_BANDS.values(), ()))
    parser.add_argument("--only", nargs="+", choices=_CONTENDERS, default=_CONTENDERS, help="contenders")
    parser.add_argument("--top", type=options.positive, default=1, help="also time the planner's next choices")
    jobs.add_arguments(parser, compile_only=True)


def _plans(case: str, layer: Layer, tokens: int, count: int) -> list[tuple[Problem, Plan]]:
    problem = cases.problem_of(CASES[case], layer.n, layer.k, tokens * layer.top, layer.experts)
    return [(problem, Plan("cute", tiling.kernel, tiling.config)) for tiling in planner.rank(problem, Config())[:count]]


def compile_only(arguments: argparse.Namespace) -> int:
    cells = [(case, LAYERS[name], t) for case in arguments.case for name in arguments.layer for t in arguments.tokens]
    work = {cute.kernel_of(*planned): planned for cell in cells for planned in _plans(*cell, arguments.top)}
    compiling.compile_all(list(work.values()), arguments.jobs)
    return 0


def chosen(layer: Layer, tokens: int, seed: int) -> torch.Tensor:
    """Each token takes `top` different experts."""
    generator = torch.Generator().manual_seed(seed)
    popularity = (torch.randperm(layer.experts, generator=generator) + 1.0) ** -layer.skew
    return torch.multinomial(popularity.expand(tokens, -1), layer.top, generator=generator)


def _offsets(layer: Layer, tokens: int, seed: int) -> torch.Tensor:
    """0, then each expert's end."""
    return (chosen(layer, tokens, seed).flatten() + 1).bincount(minlength=layer.experts + 1).cumsum(0).int()


def seeds(tokens: int) -> range:
    """Each call has a routing of its own, so that one token's few experts are cold too."""
    return range(64 if tokens < 8 else 8 if tokens <= 256 else 4)


def routings(layer: Layer, tokens: int) -> list[torch.Tensor]:
    return [_offsets(layer, tokens, seed) for seed in seeds(tokens)]


def repeated(case: str, layer: Layer) -> qmm.Quantized:
    """A stack of one expert many times, which is quick to make."""
    one = cases.weight(case, layer.n, layer.k)
    tensors = {key: x.expand(layer.experts, *(x.shape or (1,))).contiguous() for key, x in one._tensors().items()}
    return one._replace(_shape=(layer.experts, *one.shape), **tensors)


def weight(case: str, layer: Layer) -> qmm.Quantized:
    w = cases.gaussian(layer.experts * layer.n, layer.k, CASES[case].dtype) * 0.02
    return cases.quantized(CASES[case], w.view(layer.experts, layer.n, layer.k))


def _load(name: str, case: str, q: qmm.Quantized) -> Any:
    return CONTENDERS["cublas" if name == "grouped_mm" else name].load(CASES[case], q)


def _bind(name: str, a: torch.Tensor, weight: Any, config: Config | None) -> Callable[[Any, torch.Tensor], Any]:
    if name == "grouped_mm":
        return lambda weight, offsets: torch._grouped_mm(a, weight.mT, offsets[1:])
    if name not in PEERS:
        return lambda weight, offsets: qmm.grouped_matmul(a, *weight, offsets[1:], backend=name, config=config)  # type: ignore[call-arg]
    tuning = contenders.humming_tuning(weight, a.shape[0], name == "humming_pdl", "grouped_contiguous")
    compute = json.dumps({"gemm_type": "grouped_contiguous"})
    return lambda weight, offsets: weight(a, expert_layout=offsets, compute_config=compute, tuning_config=tuning)


def _compile(name: str, case: str, layer: Layer, tokens: list[int]) -> None:
    """Call once, to leave the kernels in their disk cache."""
    weight = _load(name, case, repeated(case, layer))
    for count in tokens:
        a = cases.gaussian(count * layer.top, layer.k, CASES[case].dtype)
        _bind(name, a, weight, None)(weight, _offsets(layer, count, 0).cuda())
    torch.cuda.synchronize()


def expected_output(a: torch.Tensor, dense: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows.float() @ w.T for rows, w in zip(a.split(offsets.diff().tolist()), dense, strict=True)])


def _time_layer(arguments: argparse.Namespace, names: list[str], case: str, layer: Layer) -> Iterator[dict[str, Any]]:
    q = weight(case, layer)
    dense, loaded = qmm.dequantize(q), {name: _load(name, case, q) for name in names}
    copies = {name: contenders.cold_copies(own) for name, own in loaded.items()}
    for tokens in arguments.tokens:
        a = cases.gaussian(tokens * layer.top, layer.k, CASES[case].dtype)
        expected = [expected_output(a, dense, offsets) for offsets in routings(layer, tokens)]
        on_device = [offsets.cuda() for offsets in routings(layer, tokens)]
        for name in names:
            others = [plan.config for _, plan in _plans(case, layer, tokens, arguments.top)[1:] if name == "cute"]
            calls = [(copies[name][i % len(copies[name])], offsets) for i, offsets in enumerate(on_device)]
            for config in (None, *others):
                call = _bind(name, a, loaded[name], config)
                us, error = timing.measure_each([functools.partial(call, *pair) for pair in calls], expected)
                row = {"contender": name, "tokens": tokens, "us": round(us, 2), "error": error}
                if name in report.OURS:
                    plan = qmm.explain(a, *loaded[name], ends=on_device[0][1:], backend=name, config=config)
                    row |= {"plan": str(plan), "forced": config is not None}
                yield timing.checked(row, error <= timing.CONTRACT_ERROR)


def beside_humming(
    rows: list[dict[str, Any]], names: Sequence[str]
) -> Iterator[tuple[list[str], list[list[str]], dict[int, float]]]:
    """For each layer and case: its labels, its lines of a table, and Humming's best time over CuTe's by tokens."""
    times: dict[tuple[str, str], dict[int, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for row in (row for row in rows if "failed" not in row and not row.get("forced")):
        times[row["layer"], row["case"]][row["tokens"]][row["contender"]] = row["us"]
    for (layer, case), by_tokens in times.items():
        labels, lines, ratios = [layer, f"`{case}`"], [], {}
        for tokens, us in by_tokens.items():
            if "cute" in us and (peers := [us[name] for name in PEERS if name in us]):
                ratios[tokens] = min(peers) / us["cute"]
            shown = [f"{us[name]:.1f}" if name in us else "" for name in names]
            lines.append([*labels, str(tokens), *shown, report.ratio_text(ratios.get(tokens))])
        yield labels, lines, ratios


def summary(rows: list[dict[str, Any]]) -> str:
    cells, means = [], []
    for labels, lines, ratios in beside_humming(rows, _CONTENDERS):
        cells += lines
        bands = [[ratios[tokens] for tokens in band if tokens in ratios] for band in _BANDS.values()]
        means.append([*labels, *map(report.mean_text, bands)])
    header = ("Layer", "Case", "Tokens", *_CONTENDERS, "Humming / cute")
    return f"{report.markdown(('Layer', 'Case', *_BANDS), means)}\n\n{report.markdown(header, cells)}"


def _served(names: list[str], case: str, layer: Layer) -> list[str]:
    return [name for name in names if name == "grouped_mm" or CONTENDERS[name].available(CASES[case], layer.k)]


def run(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    shapes = {LAYERS[name]._replace(skew=0) for name in arguments.layer}
    work = [
        (name, case, layer, list(arguments.tokens[start::2]))
        for case, layer, start in itertools.product(arguments.case, shapes, range(2))
        for name in _served(arguments.only, case, layer)
        if name in ("triton", *PEERS)
    ]
    jobs.compile_ahead(_compile, work, arguments.jobs)
    for name in arguments.layer:
        for case in arguments.case:
            for row in _time_layer(arguments, _served(arguments.only, case, LAYERS[name]), case, LAYERS[name]):
                yield {"layer": name, "case": case} | row
