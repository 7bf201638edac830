"""What is timed: formats, shapes and Gaussian operands."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch

import qmm
from qmm.backends.base import Problem, Target
from qmm.formats import FORMATS, GroupSize, activation_group, scale_shape
from qmm.ops.checks import resolve_act
from qmm.tensors.packed import Spec

SHAPES = ((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 28672))
BANDS = {"decode": (1, 16), "mid": (64, 128, 256), "prefill": (1024, 4096)}
TOKENS = tuple(m for band in BANDS.values() for m in band)
OFF_GRID_SHAPES = ((3584, 18944), (5120, 13824), (2880, 2880), (1024, 8192), (576, 1536))
OFF_GRID_TOKENS = (2, 7, 24, 48, 100, 500)


@dataclass(frozen=True)
class Case:
    format: str
    act: str | None = None
    group_size: GroupSize | None = None
    symmetric: bool = True
    dtype: torch.dtype = torch.bfloat16
    recorded_as: str | None = None  # its name in a CSV of recorded peers
    sparse: bool = False
    beside: str | None = None  # the case of qmm's own that it is compared with


CASES = {
    "int4": Case("int4", recorded_as="int4g128_a16"),
    "int4-64": Case("int4", group_size=64),
    "int4-zeros": Case("int4", symmetric=False, beside="int4"),
    "int4-fp16": Case("int4", dtype=torch.float16, beside="int4"),
    "nvfp4": Case("nvfp4", recorded_as="nvfp4_a16"),
    "mxfp4": Case("mxfp4", recorded_as="mxfp4_a16"),
    "int8": Case("int8", recorded_as="int8ch_a16"),
    "fp8": Case("fp8", recorded_as="fp8ch_a16"),
    **{format: Case(format) for format in ("fp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "int4_fp8")},
    "int4_fp8*fp8": Case("int4_fp8", "fp8", recorded_as="int4g128_afp8"),
    "int4*fp8": Case("int4", "fp8", recorded_as="int4g128_afp8"),
    "mxfp4*fp8": Case("mxfp4", "fp8", recorded_as="mxfp4_afp8"),
    "nvfp4*fp8": Case("nvfp4", "fp8"),
    "fp8*fp8": Case("fp8", "fp8", recorded_as="fp8_row"),
    "fp8-blocks*fp8": Case("fp8", "fp8", (128, 128), recorded_as="fp8_block"),
    "int8*int8": Case("int8", "int8", recorded_as="int8_w8a8"),
    "int4*int8": Case("int4", "int8"),
    "nvfp4*nvfp4": Case("nvfp4", "nvfp4"),
    "mxfp4*mxfp4": Case("mxfp4", "mxfp4"),
    "mxfp4*mxfp8": Case("mxfp4", "mxfp8", recorded_as="mxfp4_afp8"),
    "mxfp6*mxfp6": Case("mxfp6_e2m3", "mxfp6_e2m3"),
    "mxfp6*mxfp8": Case("mxfp6_e2m3", "mxfp8"),
    "mxfp8*mxfp8": Case("mxfp8", "mxfp8"),
    "int4-sparse": Case("int4", sparse=True, beside="int4"),
    "fp8-sparse*fp8": Case("fp8", "fp8", sparse=True, beside="fp8*fp8"),
    "nvfp4-sparse*nvfp4": Case("nvfp4", "nvfp4", 32, sparse=True),
}


@dataclass(frozen=True)
class Cell:
    case: str
    n: int
    k: int
    m: int


def ideal_bytes(cell: Cell) -> int:
    """The bytes of the weight's codes and scales, with no padding."""
    case = CASES[cell.case]
    kind = FORMATS[case.format]
    group = case.group_size or kind.group_size
    rows, columns = scale_shape(group, cell.n, cell.k)
    scale_bits = 8 if kind.scale != "float" else 16 if isinstance(group, int) else 32
    bits = kind.element.bits / 2 + 1 / kind.sparse_unit if case.sparse else kind.element.bits
    return int(cell.n * cell.k * bits + rows * columns * (scale_bits + (not case.symmetric) * kind.element.bits)) // 8


def flops(cell: Cell) -> int:
    """The product's floating-point operations, not counting those on pruned weights."""
    return (1 if CASES[cell.case].sparse else 2) * cell.m * cell.n * cell.k


@functools.cache
def problem_of(case: Case, n: int, k: int, m: int, experts: int | None = None) -> Problem:
    """The product as a planner sees it on an H100."""
    spec = Spec.usual(case.format, n, k, case.group_size, case.dtype, case.act, sparse=case.sparse)
    spec = dataclasses.replace(spec, zeros=not case.symmetric, experts=experts)
    return Problem(spec, m, case.dtype, case.dtype, Target.named("sm_90"), *resolve_act(spec, None, None))


def problem(cell: Cell) -> Problem:
    return problem_of(CASES[cell.case], cell.n, cell.k, cell.m)


def gaussian(rows: int, columns: int, dtype: torch.dtype, device: str = "cuda", seed: int = 0) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(rows + columns + (seed << 32))
    return torch.randn(rows, columns, dtype=dtype, device=device, generator=generator)


def quantized(case: Case, w: torch.Tensor) -> qmm.Quantized:
    options: dict[str, Any] = {"group_size": case.group_size, "symmetric": case.symmetric, "sparse": case.sparse}
    return qmm.quantize(w, case.format, method="absmax", act=case.act, **options)


@functools.lru_cache(maxsize=1)
def weight(name: str, n: int, k: int) -> qmm.Quantized:
    return quantized(CASES[name], gaussian(n, k, CASES[name].dtype) * 0.02)


@functools.lru_cache(maxsize=1)
def dense_weight(name: str, n: int, k: int) -> torch.Tensor:
    return qmm.dequantize(weight(name, n, k))


def activations(cell: Cell) -> torch.Tensor | qmm.Activations:
    """Quantized beforehand where the case has `act`: that time is left out, for the peers too."""
    case = CASES[cell.case]
    a = gaussian(cell.m, cell.k, case.dtype, seed=1)  # or, where M is N, it would be the weight
    if case.act is None:
        return a
    group = case.group_size if case.sparse else activation_group(case.act, case.group_size or 0)
    return qmm.quantize_activations(a, case.act, group_size=group, sparse=case.sparse)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=len(TOKENS))
def expected(cell: Cell) -> torch.Tensor:
    a = activations(cell)
    x = qmm.dequantize(a) if isinstance(a, qmm.Activations) else a.float()
    return x @ dense_weight(cell.case, cell.n, cell.k).T
