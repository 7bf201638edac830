"""Time the int8 kernels of SM120 and sm_80 on Hopper, which has their instructions, beside a bare `mma.sync` loop."""

import argparse
import dataclasses
import functools
from unittest import mock

import torch
import triton
import triton.language as tl

import qmm
from bench import cases, timing
from bench.report import markdown
from qmm import backends
from qmm.backends import cute
from qmm.backends.base import Config, Problem, Target
from qmm.cli import options
from qmm.cli.timing import capture, cold_copies, replay_us
from qmm.ops import checks, dispatch
from qmm.tensors.packed import Spec

_DTYPE = torch.bfloat16
# The tiles for many tokens are those that are fastest on Hopper. A planner's are meant for its own card.
_KERNELS = {
    "sm_120": Config(kernel="blockscaled", tile_m=256, tile_n=128, tile_k=64),
    "sm_80": Config(kernel="multistage", tile_m=128, tile_n=256, tile_k=64),
}
_SHAPES = ((1, 4096, 4096), (16, 4096, 14336), (1, 28672, 4096), *((4096, *shape) for shape in cases.SHAPES))
_WARPS, _ROUNDS, _MMAS = 8, 4096, 16
_MMA = "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {0}, {{$1, $2, $3, $4}}, {{$5, $6}}, {0};"
_QUADS = [f"{{{', '.join(f'sum{4 * i + j}' for j in range(4))}}}" for i in range(_MMAS)]
_LOOP = (
    f"{{ .reg .b32 sum<{4 * _MMAS}>, left; .reg .pred more; mov.b32 left, {_ROUNDS};"
    + "".join(f" add.s32 sum{i}, $1, {i};" for i in range(4 * _MMAS))
    + f" again: {' '.join(map(_MMA.format, _QUADS))} sub.s32 left, left, 1; setp.ne.s32 more, left, 0; @more bra again;"
    + "".join(f" xor.b32 left, left, sum{i};" for i in range(4 * _MMAS))
    + " mov.b32 $0, left; }"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache, which needs no GPU")


@triton.jit  # type: ignore[untyped-decorator]
def _bare(words, out, loop: tl.constexpr, threads: tl.constexpr):  # type: ignore[no-untyped-def]
    thread = tl.arange(0, threads)
    at = words + 6 * thread
    operands = [tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)]
    sums = tl.inline_asm_elementwise(loop, "=r,r,r,r,r,r,r", operands, tl.int32, False, 1)
    tl.store(out + tl.program_id(0) * threads + thread, sums)


def _bare_rate(processors: int) -> float:
    """The bare loop's operations per microsecond. The operands are Gaussian, since zeros draw less power."""
    threads = 32 * _WARPS
    words = (32 * torch.randn(24 * threads, device="cuda")).clamp(-127, 127).to(torch.int8).view(torch.int32)
    call = functools.partial(_bare[processors,], words, words.new_empty(processors * threads), _LOOP, threads)
    call = functools.partial(call, num_warps=_WARPS)
    return processors * _WARPS * _ROUNDS * _MMAS * (2 * 16 * 8 * 32) / replay_us(capture(call, call)[0], 10)


def _time(target: Target, config: Config, m: int, n: int, k: int) -> list[float]:
    """Microseconds of the product alone, and of the whole call."""
    a, w = (torch.randn(rows, k, dtype=_DTYPE, device="cuda") for rows in (m, n))
    q, quantized = qmm.quantize(w, "int8", method="absmax", act="int8"), qmm.quantize_activations(a, "int8")
    expected = qmm.dequantize(quantized, torch.float32) @ qmm.dequantize(q, torch.float32).T
    weights, least_us, describe = cold_copies(qmm.pack(q)), timing.floor_us(n * k, 2 * m * n * k, True), checks.describe
    with (
        mock.patch.object(checks, "describe", lambda args, _: describe(args, target)),
        mock.patch.multiple(dispatch, _checked={}, _routes={}),
    ):
        calls = [lambda packed, x=x: qmm.matmul(x, *packed, backend="cute", config=config) for x in (quantized, a)]
        trials = [timing.measure(call, weights, expected, least_us) for call in calls]
    if not all(trial.error <= timing.CONTRACT_ERROR for trial in trials):
        raise SystemExit(f"the product for {target.arch} is wrong at M={m}, N={n} and K={k}")
    return [trial.us for trial in trials]


def run(arguments: argparse.Namespace) -> int:
    hopper = Target.named("sm_90") if arguments.compile_only else Target.of(options.current_gpu())
    rows, rate = [], 0.0 if arguments.compile_only else _bare_rate(hopper.processors)
    for arch in _KERNELS:
        target = dataclasses.replace(Target.named(arch), processors=hopper.processors)
        with mock.patch.dict(cute.ARCHES, {arch: cute.ARCHES[hopper.arch]}):
            for m, n, k in _SHAPES:
                problem = Problem(Spec.usual("int8", n, k, None, _DTYPE, "int8"), m, _DTYPE, _DTYPE, target, "int8")
                config = _KERNELS[arch] if m > 16 else Config(kernel=_KERNELS[arch].kernel)
                cute.precompile(problem, plan := backends.choose(problem, "cute", config))
                if not arguments.compile_only:
                    (alone, whole), floor = _time(target, config, m, n, k), timing.floor_us(n * k, 0, True)
                    achieved = 2 * m * n * k / alone
                    share = f"{achieved / rate:.0%} of the loop" if m > 16 else f"{whole / floor:.2f}x floor"
                    rows.append([arch, plan.kernel, f"{m}x{n}x{k}", f"{alone:.1f}", f"{whole:.1f}", share])
    if rows:
        print(f"The bare loop runs at {rate / 1e6:,.0f} TOP/s.\n")
        print(markdown(("Planned for", "Kernel", "M x N x K", "Product, µs", "Whole call, µs", "Share"), rows))
    return 0
