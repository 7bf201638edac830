"""Fill the kernel cache for a model or for some shapes; no GPU is needed."""

import argparse
import dataclasses
from typing import Any

import torch

import qmm
from qmm.backends.base import Problem, Target
from qmm.cli import options
from qmm.epilogue import PLAIN, Epilogue
from qmm.errors import HALF_DTYPES
from qmm.formats import BLOCK, FORMATS
from qmm.startup import checkpoints, compiling, kernels
from qmm.tensors.packed import Spec, dtype_name
from qmm.vllm.shapes import Served

_Layer = tuple[Spec, Spec, Epilogue, int | None]  # Its stacks, their epilogue and `top_k`.
_FOR_SHAPES = ("format", "shape", "group_size", "zeros", "sparse", "experts", "scale_dtype")


def add_arguments(parser: argparse.ArgumentParser, for_this_gpu: bool = False) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a quantized checkpoint, or give --format and --shape"
    )
    parser.add_argument("--arch", required=not for_this_gpu, help="such as sm_90a, sm_80 or gfx942")
    parser.add_argument(
        "--tp",
        type=options.positive,
        metavar="RANKS",
        help="only for vLLM, over this many ranks (default: for vLLM on one rank, and for load_model)",
    )
    parser.add_argument("--expert-parallel", action="store_true", help="with --tp: vLLM's --enable-expert-parallel")
    options.add_weight_arguments(parser, None)
    options.add_dtype_argument(parser, default=None, meaning="MODEL's, else bf16")
    options.add_kernel_arguments(parser)
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument("--shape", type=options.shape, metavar="NxK", help="of each weight", **many)
    parser.add_argument("--m", type=options.positive, help="token counts (default: all)", **many)
    parser.add_argument("--scale-dtype", choices=options.DTYPES, help="of float scales (default: as quantize chooses)")
    parser.add_argument("--out-dtype", choices=options.DTYPES, help="of the result (default: --dtype)")
    parser.add_argument(
        "--sms", type=options.positive, help="the card's SM count (default: this machine's or the usual card's)"
    )


def _target(arguments: argparse.Namespace) -> Target:
    target = Target.named(arguments.arch)
    if not target.is_gpu:
        raise ValueError(f"--arch must be a GPU's, got {arguments.arch!r}")
    if torch.cuda.is_available() and (here := Target.of(torch.device("cuda", 0))).arch == target.arch:
        target = here
    return dataclasses.replace(target, processors=arguments.sms or target.processors)


def _weights_of_shapes(arguments: argparse.Namespace) -> tuple[list[Spec], torch.dtype]:
    if arguments.format is None or arguments.shape is None:
        raise ValueError("it needs MODEL, or both --format and --shape")
    if arguments.tp is not None:
        raise ValueError("--tp is for MODEL; give --shape the sizes on one rank")
    kind, dtype = FORMATS[arguments.format], options.DTYPES[arguments.dtype or "bf16"]
    if arguments.zeros and not kind.has_zeros:
        raise ValueError(f"--zeros is for int4 and int8 only, got it with {kind.name}")
    if arguments.scale_dtype and kind.scale != "float":
        raise ValueError(f"--scale-dtype is for formats with float scales only, got it with {kind.name}")
    changes = {"zeros": arguments.zeros}
    if arguments.scale_dtype:
        changes["scale_dtype"] = dtype_name(options.DTYPES[arguments.scale_dtype])
    rule = (arguments.group_size, dtype, arguments.act, arguments.sparse, arguments.experts)
    return [dataclasses.replace(Spec.usual(kind.name, n, k, *rule), **changes) for n, k in arguments.shape], dtype


def _layers_of_model(
    arguments: argparse.Namespace, target: Target
) -> tuple[list[tuple[Spec, Epilogue]], list[_Layer], torch.dtype]:
    """The products and the expert layers that `load_model` builds, and those that vLLM serves."""
    if given := [name for name in _FOR_SHAPES if getattr(arguments, name)]:
        raise ValueError(
            f"--{given[0].replace('_', '-')} must not be given with MODEL, which describes its own weights"
        )
    if arguments.tp is not None and arguments.act is not None:
        raise ValueError("--act must not be given with --tp, since vLLM follows the checkpoint")
    checkpoint = qmm.load(arguments.model)
    if not checkpoint.quantized:
        raise ValueError(f"MODEL must be quantized, got float weights in {checkpoint.path}; see qmm quantize")
    config, layers = checkpoint.config, checkpoints.layer_specs(checkpoint)
    dtype = options.DTYPES.get(arguments.dtype or str(config.get("dtype") or config.get("torch_dtype")))
    dtype = dtype if dtype in HALF_DTYPES else torch.bfloat16
    served = Served(
        layers, config, checkpoint.method == "qmm", dtype, target, arguments.tp or 1, arguments.expert_parallel
    )
    products = list(served.linear_layers())
    experts: list[_Layer] = [(first, second, x.epilogue, x.top_k) for first, second, x in served.expert_layers()]
    for own in () if arguments.tp else dict.fromkeys(checkpoints.loaded_specs(layers)):
        specs = [dataclasses.replace(spec, act=arguments.act or spec.act) for spec in own]
        if len(specs) == 2 and (gating := served.gating(specs[0].n > specs[1].k)):
            by_row = gating[0].gated and specs[0].group_size == BLOCK  # See `halves.interleaved`.
            first = dataclasses.replace(specs[0], group_size=BLOCK[1]) if by_row else specs[0]
            experts.append((first, specs[1], gating[0], None))  # `warm_up` does not know `top_k`.
        else:
            products += [(spec, PLAIN) for spec in specs]
    return products, experts, dtype


def problems(
    arguments: argparse.Namespace, target: Target, tokens: list[int] | None, fused: bool = False
) -> list[Problem]:
    """Plain products, or if `fused`, with their epilogues and routing."""
    if arguments.expert_parallel and arguments.tp is None:
        raise ValueError("--expert-parallel needs --tp")
    if arguments.model is None:
        specs, dtype = _weights_of_shapes(arguments)
        products, layers = [(spec, PLAIN) for spec in specs], list[_Layer]()
    else:
        products, layers, dtype = _layers_of_model(arguments, target)
    products = [(spec, epilogue if fused else PLAIN) for spec, epilogue in products]
    found, most = list[Problem](), max(tokens or [kernels.MOST_TOKENS])
    for first, second, epilogue, top_k in dict.fromkeys(layers):
        if fused:
            found += kernels.layer_problems(first, second, epilogue, top_k, dtype, target, most)
        else:
            products += [(first, PLAIN), (second, PLAIN)]
    for spec, epilogue in dict.fromkeys(products):
        found += kernels.problems(spec, tokens, dtype, options.DTYPES.get(arguments.out_dtype, dtype), target, epilogue)
    if not found:
        raise ValueError(f"MODEL must have layers that qmm takes in vLLM, got none in {arguments.model}")
    return found


def run(arguments: argparse.Namespace) -> int:
    work = kernels.distinct(problems(arguments, _target(arguments), arguments.m, fused=True))
    kernels.require_kernels(work)
    for backend, reason in {name: why for _, plan in work for name, why in plan.passed_over.items()}.items():
        print(f"Not {backend}: {reason}.")
    compiling.compile_all(work, arguments.jobs)
    used = " and ".join(sorted({plan.backend for _, plan in work}))
    print(f"{len(work)} {used} kernel{'s' * (len(work) > 1)} ready for {arguments.arch}.")
    return 0
