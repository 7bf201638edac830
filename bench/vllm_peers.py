"""Marlin, Machete and the CUTLASS kernels that vLLM 0.26 ships. Only its kernel library is loaded, not its Python."""

import functools
import importlib.metadata
import importlib.util
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import qmm
from bench.cases import Case
from qmm.formats import FORMATS

_VERSION = "0.26.0"  # its operators are private, and change between releases
_TYPE_NAMES = {
    "int4": "uint4b8",
    "int8": "uint8b128",
    "fp8": "float8_e4m3fn",
    "nvfp4": "float4_e2m1f",
    "mxfp4": "float4_e2m1f",
}
MARLIN_FORMATS = tuple(_TYPE_NAMES)
MARLIN_SCHEDULES = ("atomic_add", "narrow_reduce")  # looser ways to add partial sums than its default, in fp32
CUTLASS_PAIRS = (("fp8", "fp8"), ("int8", "int8"), ("int4_fp8", "fp8"))
# The library has no call that lists these.
_W4A8_SCHEDULES = (
    *(f"{rows}x{tokens}_1x1x1" for rows in (128, 256) for tokens in (16, 32, 64, 128)),
    "128x256_1x1x1",
    "128x256_2x1x1",
)


def _folder() -> Path:
    if (found := importlib.metadata.version("vllm")).partition("+")[0] != _VERSION:
        raise RuntimeError(f"this peer needs vLLM {_VERSION}, not {found}: pip install --no-deps vllm=={_VERSION}")
    spec = importlib.util.find_spec("vllm")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


@functools.cache
def _operators() -> Any:
    torch.ops.load_library(str(_folder() / "_C_stable_libtorch.abi3.so"))
    return torch.ops._C


@functools.cache
def _type_id(format: str) -> int:
    types = runpy.run_path(str(_folder() / "scalar_type.py"))["scalar_types"]
    return int(getattr(types, _TYPE_NAMES[format]).id)


def _words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Column-major [K * bits / 32, N], with the first code in the lowest bits."""
    return (codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes).view(torch.int32).T


def _swapped(scales: torch.Tensor, outer: int, inner: int, together: int = 1) -> torch.Tensor:
    """Every `outer` by `inner` block of neighbours, transposed."""
    return scales.reshape(-1, outer, inner, together).transpose(1, 2).reshape(scales.shape)


def _marlin_scales(case: Case, q: qmm.Quantized) -> tuple[torch.Tensor, ...]:
    """Its float decoders only move bits, so the scales make up the difference of the exponents' biases."""
    assert q.scales is not None
    if q.scales.shape[1] == 1:
        return (_swapped((q.scales.T * 2.0 ** (120 * (q.format == "fp8"))).to(case.dtype), 4, 4, together=2),)
    scales = _swapped(q.scales.T, 8, 8)
    if q.format == "int4":
        return (scales,)
    scales = _swapped(scales, 2, 2)
    if q.global_scale is None:
        return (scales.view(torch.float8_e8m0fnu),)
    unsigned_e5m3 = scales + (15 << 3)
    return unsigned_e5m3.view(torch.float8_e4m3fn), q.global_scale.flatten() * 2.0**119


def load_marlin(case: Case, q: qmm.Quantized) -> Any:
    (n, k), bits = q.shape, FORMATS[q.format].element.bits
    in_order = q.codes.new_empty(0, dtype=torch.int32)
    words = _operators().gptq_marlin_repack(_words(q.codes, bits).contiguous(), in_order, k, n, bits, False)
    return words, *_marlin_scales(case, q)


def bind_marlin(case: Case, m: int, weight: Any, schedule: str | None = None) -> Callable[..., torch.Tensor]:
    locks = weight[0].new_zeros(torch.cuda.get_device_properties().multi_processor_count)
    gemm, type_id, n = _operators().marlin_gemm, _type_id(case.format), weight[1].shape[1]
    flags = {"use_atomic_add": schedule == "atomic_add", "use_fp32_reduce": schedule is None}

    def call(a: torch.Tensor, weight: Any) -> Any:
        words, scales, global_scale = (*weight, None)[:3]
        tensors = (a, None, words, None, scales, None, global_scale, None, None, None, locks)
        return gemm(*tensors, type_id, m, n, a.shape[1], is_k_full=True, is_zp_float=False, **flags)

    return call


def load_machete(case: Case, q: qmm.Quantized) -> Any:
    assert q.scales is not None
    words = _words(q.codes, FORMATS[q.format].element.bits)
    packed = _operators().machete_prepack_B(words, case.dtype, _type_id(q.format), case.dtype)
    return packed, q.scales.T.to(case.dtype).contiguous()


def machete_schedules(case: Case) -> list[str]:
    listed = _operators().machete_supported_schedules
    return list(listed(case.dtype, _type_id(case.format), case.dtype, None, None, None, None))


def bind_machete(case: Case, m: int, _: Any, schedule: str | None = None) -> Callable[..., torch.Tensor]:
    gemm, type_id = _operators().machete_mm, _type_id(case.format)

    def call(a: torch.Tensor, weight: Any) -> Any:
        words, scales = weight
        return gemm(a, words, type_id, None, scales, None, a.shape[1] // len(scales), None, None, schedule)

    return call


def _load_w8a8(case: Case, q: qmm.Quantized) -> Any:
    assert q.scales is not None
    element = FORMATS[q.format].element
    return (q.codes ^ element.zero_code).view(element.dtype).T, q.scales.T


def _bind_w8a8(case: Case, m: int, weight: Any) -> Callable[..., torch.Tensor]:
    gemm, n = _operators().cutlass_scaled_mm, weight[0].shape[1]

    def call(a: tuple[torch.Tensor, torch.Tensor], weight: Any) -> torch.Tensor:
        out = a[0].new_empty((m, n), dtype=case.dtype)
        gemm(out, a[0], weight[0], a[1], weight[1], None)
        return out

    return call


def _load_w4a8(case: Case, q: qmm.Quantized) -> Any:
    assert q.scales is not None and q.global_scale is not None
    signed, scales = _words(q.codes ^ 8, 4), q.scales.T.contiguous().view(torch.float8_e4m3fn)
    torch.cuda.synchronize()  # its repack ignores the current stream
    packed = _operators().cutlass_encode_and_reorder_int4b(signed), _operators().cutlass_pack_scale_fp8(scales)
    torch.cuda.synchronize()
    return *packed, q.global_scale.reshape(-1, 1)


def _bind_w4a8(case: Case, schedule: str | None) -> Callable[..., torch.Tensor]:
    gemm, group_size = _operators().cutlass_w4a8_mm, FORMATS[case.format].group_size
    return lambda a, weight: gemm(a[0], weight[0], weight[1], group_size, weight[2], a[1], None, schedule)


def load_cutlass(case: Case, q: qmm.Quantized) -> Any:
    return _load_w4a8(case, q) if case.format == "int4_fp8" else _load_w8a8(case, q)


def cutlass_schedules(case: Case) -> tuple[str, ...]:
    return _W4A8_SCHEDULES if case.format == "int4_fp8" else ()


def bind_cutlass(case: Case, m: int, weight: Any, schedule: str | None = None) -> Callable[..., torch.Tensor]:
    return _bind_w4a8(case, schedule) if case.format == "int4_fp8" else _bind_w8a8(case, m, weight)
