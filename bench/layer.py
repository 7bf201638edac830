"""Time a whole layer of experts, from the router's choices to their sum, beside Humming's."""

import argparse
import functools
import itertools
import json
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import qmm
from bench import cases, contenders, experts, jobs, report, timing
from bench.cases import CASES
from bench.contenders import CONTENDERS
from bench.experts import PEERS
from qmm import epilogue
from qmm.backends.base import Routing, Slots, Target
from qmm.backends.triton import slots
from qmm.cli import options
from qmm.cli.timing import copies_needed
from qmm.ops import layer as ops
from qmm.startup import compiling, kernels
from qmm.tensors import halves
from qmm.tensors.routing import sort_by_expert

Call = Callable[[], torch.Tensor]
_SWIGLU = qmm.Epilogue("silu", gated=True)


class Layer(NamedTuple):
    first: experts.Layer  # The gate and `up` together.
    epilogue: qmm.Epilogue = _SWIGLU
    for_humming: str = "(__fdividef(a, 1.f + __expf(-a))) * b"

    @property
    def both(self) -> tuple[experts.Layer, experts.Layer]:
        return self.first, self.first._replace(n=self.first.k, k=self.first.n // 2)


LAYERS = {
    "qwen3": Layer(experts.LAYERS["qwen3"]),
    "qwen3-skewed": Layer(experts.LAYERS["qwen3-skewed"]),
    "gpt-oss": Layer(
        experts.LAYERS["gpt-oss"],
        qmm.Epilogue("gpt_oss", gated=True, limit=7.0),
        "__fdividef(fminf(a, 7.f), 1.f + __expf(-1.702f * fminf(a, 7.f))) * (fmaxf(fminf(b, 7.f), -7.f) + 1.f)",
    ),
    "one-rank": Layer(experts.Layer(256, 8, 512, 7168)),
}
_CELLS = ("qwen3:int4", "qwen3:mxfp4", "qwen3-skewed:int4", "qwen3-skewed:mxfp4", "gpt-oss:mxfp4", "one-rank:int4")
_CONTENDERS = ("cute", *PEERS, "triton", "triton_products")
_ALLOWED_ERROR = 2 * timing.CONTRACT_ERROR  # There are two products, and the expected result is itself in bf16.
_QUANTIZED_ERROR = 2.0**-3  # The expected result quantizes no activations, and 8-bit ones cost about half of this.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cell", nargs="+", default=_CELLS, metavar="LAYER:CASE", help=f"of {', '.join(LAYERS)}")
    parser.add_argument("--tokens", nargs="+", type=options.positive, default=(1, 16, 64, 256, 1024, 4096))
    parser.add_argument("--only", nargs="+", choices=_CONTENDERS, default=_CONTENDERS, help="contenders")
    jobs.add_arguments(parser, compile_only=True)


def _cells(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    return [(name, case) for name, _, case in (cell.partition(":") for cell in arguments.cell)]


def compile_only(arguments: argparse.Namespace) -> int:
    problems, hopper = [], Target.named("sm_90")
    for (name, case), tokens in itertools.product(_cells(arguments), arguments.tokens):
        layer, top = LAYERS[name], LAYERS[name].first.top
        first, second = (cases.problem_of(CASES[case], x.n, x.k, 1, x.experts).spec for x in layer.both)
        every = kernels.layer_problems(first, second, layer.epilogue, top, CASES[case].dtype, hopper, tokens)
        routings = ops.routings(ops.is_worth_sorting(first, tokens, top), top)
        problems += [next(x for x in every if x.routing == own).with_m(tokens * top) for own in routings]
    compiling.compile_all(kernels.distinct(problems), arguments.jobs)
    return 0


def choices(layer: Layer, tokens: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Ids and weights. Each call has its own, so that one token's few experts are cold too."""
    chosen = [experts.chosen(layer.first, tokens, seed).cuda() for seed in experts.seeds(tokens)]
    return [(ids.int(), torch.rand(ids.shape, device="cuda").softmax(1)) for ids in chosen]


def expected_output(
    layer: Layer, dense: list[torch.Tensor], x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    order, ends, _ = sort_by_expert(ids, layer.first.experts)
    both = torch._grouped_mm(x[order // ids.shape[1]], dense[0].mT, ends).float()
    rows = torch._grouped_mm(epilogue.gate(layer.epilogue, *both.chunk(2, 1)).to(x.dtype), dense[1].mT, ends)
    return (rows[order.argsort()].view(*ids.shape, -1) * weights[..., None]).sum(1)


def load(name: str, case: str, stacks: list[qmm.Quantized]) -> list[Any]:
    if name in PEERS:
        return [CONTENDERS[name].load(CASES[case], q) for q in stacks]
    return [qmm.pack(halves.interleaved(stacks[0])), qmm.pack(stacks[1])]


def _humming(
    name: str, layer: Layer, held: list[Any], x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> Call:
    """Humming's layer, whose routing tables are not timed. It has no weighted sum, and is lent qmm's Triton kernel."""
    from humming.forward import may_process_input
    from humming.testing.data import generate_moe_tensors

    has_pdl, shared = name == "humming_pdl", []
    for own in held:
        tuning = contenders.humming_tuning(own, ids.numel(), has_pdl, "indexed")
        tables = generate_moe_tensors(ids, layer.first.experts, "indexed", json.loads(tuning)["block_shape"][0])[2:]
        keywords = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))
        keywords |= {"tuning_config": tuning, "compute_config": json.dumps({"gemm_type": "indexed"})}
        shared.append(keywords | {"valid_shape_m": ids.numel()})
    gate = {"activation_type": "binary_split", "activation_impl": layer.for_humming, "use_pdl": has_pdl}

    def call() -> torch.Tensor:
        both = held[0](x, top_k=ids.shape[1], **shared[0])
        between, group_scales, token_scales = may_process_input(held[1].humming_config, both, **gate)
        scales = token_scales if group_scales is None else group_scales
        rows, out = held[1](between, input_scale=scales, top_k=1, **shared[1]), torch.empty_like(x)
        slots.combine(Slots(Routing(False, True), ids, weights, None), layer.first.experts, rows, out)
        return out

    return call


def _products(layer: Layer, held: list[Any], x: torch.Tensor, ids: torch.Tensor) -> Call:
    """Only the two products, on sorted rows and with no gate."""
    order, ends, _ = sort_by_expert(ids, layer.first.experts)
    rows = x[order // ids.shape[1]]
    pairs = list(zip((rows, rows[:, : layer.both[1].k].contiguous()), held, strict=True))
    return lambda: [qmm.grouped_matmul(a, w[0], w[1], ends, backend="triton") for a, w in pairs][1]


def bind(name: str, layer: Layer, held: list[Any], x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Call:
    if name in PEERS:
        return _humming(name, layer, held, x, ids, weights)
    if name == "triton_products":
        return _products(layer, held, x, ids)
    (first, second), own = (ops.Projection(b_packed, scales, None) for b_packed, scales in held), {"backend": name}
    return functools.partial(ops.run, x, ids, weights, first, second, layer.epilogue, (own, own))


def _compile(name: str, layer: Layer, case: str, tokens: int) -> None:
    """Call once, to leave the kernels in their disk cache."""
    held = load(name, case, [experts.repeated(case, own) for own in layer.both])
    bind(name, layer, held, cases.gaussian(tokens, layer.first.k, CASES[case].dtype), *choices(layer, tokens)[0])()
    torch.cuda.synchronize()


def _time(names: list[str], layer: Layer, case: str, counts: list[int]) -> Iterator[dict[str, Any]]:
    stacks, dtype = [experts.weight(case, own) for own in layer.both], CASES[case].dtype
    dense, copies = [qmm.dequantize(q, dtype) for q in stacks], {}
    for name in names:
        held = load(name, case, stacks)
        count = copies_needed(sum(map(contenders.nbytes, held)))
        copies[name] = [[contenders.clone(own) for own in held] for _ in range(count)]
    for tokens in counts:
        x, routed = cases.gaussian(tokens, layer.first.k, dtype), choices(layer, tokens)
        whole = [expected_output(layer, dense, x, *each) for each in routed]
        for name in names:
            calls = [bind(name, layer, held, x, *each) for held, each in zip(itertools.cycle(copies[name]), routed)]
            expected = [call().float() for call in calls] if name == "triton_products" else whole
            us, error = timing.measure_each(calls, expected)
            row = {"contender": name, "tokens": tokens, "us": round(us, 2), "error": error}
            allowed = _ALLOWED_ERROR if CASES[case].act is None else _QUANTIZED_ERROR
            yield timing.checked(row, error <= allowed)


def summary(rows: list[dict[str, Any]]) -> str:
    cells, names = [], [name for name in _CONTENDERS if any(row["contender"] == name for row in rows)]
    for labels, lines, ratios in experts.beside_humming(rows, names):
        mean = statistics.geometric_mean(ratios.values()) if ratios else None
        cells += [*lines, [*labels, "mean", *[""] * len(names), report.ratio_text(mean)]]
    return report.markdown(("Layer", "Case", "Tokens", *names, "Humming / cute"), cells)


def _served(names: list[str], layer: Layer, case: str) -> list[str]:
    return [x for x in names if x not in PEERS or all(CONTENDERS[x].available(CASES[case], y.k) for y in layer.both)]


def run(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    cells = [(name, LAYERS[name], case) for name, case in _cells(arguments)]
    work = {
        (name, layer._replace(first=layer.first._replace(skew=0)), case, tokens): None
        for (_, layer, case), tokens in itertools.product(cells, arguments.tokens)
        for name in _served(arguments.only, layer, case)
        if name != "cute"
    }
    jobs.compile_ahead(_compile, work, arguments.jobs)
    for name, layer, case in cells:
        for row in _time(_served(arguments.only, layer, case), layer, case, arguments.tokens):
            yield {"layer": name, "case": case} | row
