"""qmm's backends and its peers behind one interface. A peer takes part if it is installed and has the format."""

import copy
import dataclasses
import functools
import importlib.util
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import qmm
from bench import cases, vllm_peers
from bench.cases import Case
from qmm import backends
from qmm.backends import numerics
from qmm.backends.base import Target
from qmm.cli.timing import copies_needed
from qmm.formats import BLOCK, FORMATS

Input = torch.Tensor | qmm.Activations
Call = Callable[..., torch.Tensor]  # (activations, weight=one copy)


@dataclass(frozen=True)
class Contender:
    serves: Callable[[Case], bool]
    load: Callable[[Case, qmm.Quantized], Any]  # one copy of the weight: tensors in a pytree, or a module
    bind: Callable[..., Call]  # the timed call, given the case, M, any one copy and perhaps a schedule
    take: Callable[[Case, qmm.Activations], Any] = lambda case, a: a  # quantized activations, in its own form
    takes_k: Callable[[Case, int], bool] = lambda case, k: True
    needs: str = "torch"
    schedules: Callable[[Case], Sequence[str]] = lambda case: ()  # tried beside its own choice
    is_peer: bool = True
    by_default: bool = True
    applies_scales: bool = True  # if not, it is checked against the product of the bare codes
    is_exact: bool = True  # Otherwise it is held to a peer's bound.
    most_tokens: float = math.inf  # beyond this it is many times slower than the rest

    @property
    def compiles(self) -> bool:
        return self.needs != "torch"

    def call(self, case: Case, a: Input, weight: Any, schedule: str | None = None) -> Callable[[Any], torch.Tensor]:
        call = self.bind(case, a.shape[0], weight, *([schedule] if schedule else []))
        x = a if isinstance(a, torch.Tensor) else self.take(case, a)
        return lambda weight: call(x, weight=weight)

    def available(self, case: Case, k: int) -> bool:
        return importlib.util.find_spec(self.needs) is not None and self.serves(case) and self.takes_k(case, k)


def clone(weight: Any) -> Any:
    if not isinstance(weight, torch.nn.Module):
        return tree_map_only(torch.Tensor, torch.clone, weight)
    module = copy.copy(weight)
    module._parameters = {name: copy.deepcopy(value) for name, value in weight._parameters.items()}
    module._buffers = {name: copy.deepcopy(value) for name, value in weight._buffers.items()}
    return module


def nbytes(weight: Any) -> int:
    tensors = weight.parameters() if isinstance(weight, torch.nn.Module) else tree_leaves(weight)
    return sum(tensor.nbytes for tensor in tensors)


def cold_copies(weight: Any) -> list[Any]:
    """Enough copies that each leaves L2 before its next turn. Unlike `qmm tune`, this copies modules and has no cap."""
    return [clone(weight) for _ in range(copies_needed(nbytes(weight)))]


def _as_torch(case: Case, a: qmm.Activations) -> tuple[torch.Tensor, torch.Tensor]:
    """torch's 8-bit values and [M, groups] scales."""
    (codes, scales), element = a._to_plain(), FORMATS[a.format].element
    values = (codes ^ element.zero_code).contiguous().view(element.dtype)
    return values, a._token_scales[:, None] if scales is None else scales.T.contiguous().T


def _qmm(backend: str, **options: Any) -> Contender:
    def bind(case: Case, m: int, _: Any) -> Call:
        return lambda a, weight: qmm.matmul(a, *weight, backend=backend, **options)

    def serves(case: Case) -> bool:
        target = Target.of(torch.device("cuda", torch.cuda.current_device()))
        problem = dataclasses.replace(cases.problem_of(case, 4096, 4096, 16), target=target)
        problem = numerics.applied(problem, **options)
        try:
            backends.get(backend).supported(problem)
        except qmm.UnsupportedError:
            return False
        return backends.get(backend).unavailable(target) is None

    return Contender(
        serves,
        lambda case, q: qmm.pack(q),
        bind,
        needs="triton",
        is_peer=False,
        by_default=not options,
        is_exact="precision" not in options,
    )


def _bind_weight_only(case: Case, m: int, _: Any) -> Call:
    """Force the kernels that serve cards without `wgmma`."""
    config = qmm.Config(kernel="mma" if m <= 16 else "multistage")
    return lambda a, weight: qmm.matmul(a, *weight, backend="cute", config=config)


def _weight_only() -> Contender:
    cute = _qmm("cute")

    def serves(case: Case) -> bool:
        return case.act is None and _on_hopper() and cute.serves(case)

    return dataclasses.replace(cute, serves=serves, bind=_bind_weight_only, by_default=False)


def _load_tinygemm(case: Case, q: qmm.Quantized) -> Any:
    assert q.scales is not None
    packed = torch._convert_weight_to_int4pack(q.codes[:, ::2] << 4 | q.codes[:, 1::2], 8)
    return packed, torch.stack((q.scales.T, torch.zeros_like(q.scales.T)), dim=-1).contiguous()


def _load_scaled_mm(case: Case, q: qmm.Quantized) -> Any:
    assert q.scales is not None
    return q.codes.view(torch.float8_e4m3fn).T, q.scales.T


def _bind_scaled_mm(case: Case, m: int, _: Any, fast: bool = False) -> Call:
    return lambda a, weight: torch._scaled_mm(
        a[0], weight[0], a[1], weight[1], out_dtype=case.dtype, use_fast_accum=fast
    )


_HUMMING_WEIGHTS: dict[str, dict[str, Any]] = {
    "int4": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "int8": {"dtype": "int8"},
    "fp8": {"dtype": "float8e4m3"},
}


def _is_plain(case: Case) -> bool:
    return case.symmetric and case.dtype == torch.bfloat16 and not case.sparse


def _humming_serves(case: Case) -> bool:
    takes_act = (case.format, case.act) in (("int4", "fp8"), ("mxfp4", "fp8")) or case.group_size == BLOCK
    return (case.act is None or takes_act) and case.format in _HUMMING_WEIGHTS and _is_plain(case)


def _humming_weights(case: Case) -> dict[str, Any]:
    if isinstance(case.group_size, tuple):
        return _HUMMING_WEIGHTS[case.format] | {"group_size_n": case.group_size[0], "group_size": case.group_size[1]}
    return _HUMMING_WEIGHTS[case.format] | ({"group_size": case.group_size} if case.group_size else {})


def _humming_takes(case: Case, k: int) -> bool:
    """Humming cannot have a short last group."""
    return not k % _humming_weights(case).get("group_size", 1)


def _load_humming(case: Case, q: qmm.Quantized) -> Any:
    from humming.layer import HummingLayer

    assert q.scales is not None
    kind, (*experts, n, k) = FORMATS[q.format], q.shape
    in_blocks = case.group_size == BLOCK
    layer = HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config=_humming_weights(case),
        input_config={"dtype": "float8e4m3", "group_size": BLOCK[1] * in_blocks} if case.act else None,
        torch_dtype=case.dtype,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=experts[0] if experts else None,
    ).cuda()
    codes = q.codes[..., ::2] | q.codes[..., 1::2] << 4 if kind.element.bits == 4 else q.codes
    byte_types = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}
    floats = torch.float32 if in_blocks else case.dtype
    scales = q.scales.to(floats) if kind.scale == "float" else q.scales.view(byte_types[kind.scale])
    tensors = {"weight": codes.view(torch.int32), "weight_scale": scales}
    if q.global_scale is not None:
        tensors["weight_scale_2"] = q.global_scale.flatten()
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def humming_tuning(
    layer: Any, m: int, dependent_launch: bool, gemm_type: str = "dense", invariant: bool = False
) -> str:
    """Humming's own config for this M alone. Its whole table takes up to a minute, and compiles every kernel."""
    from humming.tune import get_heuristics_config

    chosen = get_heuristics_config(layer.humming_config, m, gemm_type=gemm_type, use_batch_invariant=invariant)
    return json.dumps(chosen | {"use_pdl": dependent_launch})


def _bind_humming(case: Case, m: int, layer: Any, dependent_launch: bool, invariant: bool) -> Call:
    options = {"tuning_config": humming_tuning(layer, m, dependent_launch, invariant=invariant)}
    options |= {"compute_config": json.dumps({"use_batch_invariant": True})} if invariant else {}
    if case.act is None:
        return lambda a, weight: weight(a, **options)
    return lambda a, weight: weight(a[0], input_scale=a[1], **options)


def _take_humming(case: Case, a: qmm.Activations) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = _as_torch(case, a)
    return values, scales.contiguous()


def _humming(dependent_launch: bool, invariant: bool = False) -> Contender:
    bind = functools.partial(_bind_humming, dependent_launch=dependent_launch, invariant=invariant)
    return Contender(
        _humming_serves, _load_humming, bind, _take_humming, _humming_takes, needs="humming", by_default=not invariant
    )


def _load_gemlite(case: Case, q: qmm.Quantized) -> Any:
    from gemlite import helper

    assert q.scales is not None
    zeros = torch.full_like(q.scales, 8)
    layer = helper.A16W4_HQQ_INT(dtype=case.dtype).from_weights(q.codes, q.scales.reshape(-1, 1), zeros.reshape(-1, 1))
    return layer.get_tensor_args(), torch.tensor(layer.get_meta_args())


def _bind_gemlite(case: Case, m: int, weight: Any) -> Call:
    from gemlite.core import forward_functional

    description = weight[1].tolist()
    return lambda a, weight: forward_functional(a, None, weight[0], description)


def _is_dense_fp8(case: Case) -> bool:
    return case.format == case.act == "fp8" and not case.sparse


def _load_cusparselt(case: Case, q: qmm.Quantized) -> Any:
    return torch._cslt_compress(q.codes.view(torch.float8_e4m3fn))


def _take_cusparselt(case: Case, a: qmm.Activations) -> tuple[torch.Tensor, int]:
    """Pad the tokens to a multiple of 16, as cuSPARSELt requires."""
    values, m = _as_torch(case, a)[0], a.shape[0]
    return F.pad(values.view(torch.uint8), (0, 0, 0, -m % 16)).view(values.dtype).T, m


def _bind_cusparselt(case: Case, m: int, weight: Any) -> Call:
    search = functools.cache(lambda a: torch._C._cusparselt.mm_search(weight, a, None, None, case.dtype, False)[:3])  # type: ignore[attr-defined]
    return lambda a, weight: torch._cslt_sparse_mm(weight, a[0], None, None, case.dtype, False, *search(a[0])).T[: a[1]]


def _is_w4a16(case: Case) -> bool:
    return _is_weight_only(case, ("int4",)) and case.group_size is None


def _is_weight_only(case: Case, formats: Sequence[str]) -> bool:
    return case.format in formats and case.act is None and _is_plain(case)


def _on_hopper() -> bool:
    return torch.cuda.get_device_capability() == (9, 0)


def _vllm(serves: Callable[[Case], bool], load: Any, bind: Any, **fields: Any) -> Contender:
    return Contender(serves, load, bind, _as_torch, lambda case, k: not k % 128, needs="vllm", **fields)


CONTENDERS = {
    "cute": _qmm("cute"),
    "triton": _qmm("triton"),
    "cute_fast": _qmm("cute", precision="fast"),
    "cute_invariant": _qmm("cute", batch_invariant=True),
    "cute_no_wgmma": _weight_only(),
    "cublas": Contender(
        lambda case: True,
        lambda case, q: qmm.dequantize(q, case.dtype),
        lambda case, m, _: F.linear,
        lambda case, a: qmm.dequantize(a, case.dtype),
        is_peer=False,
    ),
    "tinygemm": Contender(
        _is_w4a16,
        _load_tinygemm,
        lambda case, m, _: lambda a, weight: torch._weight_int4pack_mm(a, weight[0], 128, weight[1]),
        most_tokens=64,
    ),
    "scaled_mm": Contender(_is_dense_fp8, _load_scaled_mm, _bind_scaled_mm, _as_torch),
    "scaled_mm_fastacc": Contender(
        lambda case: _is_dense_fp8(case) and case.group_size is None,
        _load_scaled_mm,
        functools.partial(_bind_scaled_mm, fast=True),
        _as_torch,
    ),
    "cusparselt": Contender(
        lambda case: case.format == case.act == "fp8" and case.sparse,
        _load_cusparselt,
        _bind_cusparselt,
        _take_cusparselt,
        applies_scales=False,
    ),
    "humming": _humming(dependent_launch=False),
    "humming_pdl": _humming(dependent_launch=True),
    "humming_invariant": _humming(dependent_launch=True, invariant=True),
    "gemlite": Contender(_is_w4a16, _load_gemlite, _bind_gemlite, needs="gemlite"),
    "marlin": _vllm(
        lambda case: _is_weight_only(case, vllm_peers.MARLIN_FORMATS),
        vllm_peers.load_marlin,
        vllm_peers.bind_marlin,
        schedules=lambda case: vllm_peers.MARLIN_SCHEDULES,
    ),
    "machete": _vllm(
        lambda case: _is_weight_only(case, ("int4", "int8")) and _on_hopper(),
        vllm_peers.load_machete,
        vllm_peers.bind_machete,
        schedules=vllm_peers.machete_schedules,
    ),
    "vllm_cutlass": _vllm(
        lambda case: (case.format, case.act) in vllm_peers.CUTLASS_PAIRS and _is_plain(case) and _on_hopper(),
        vllm_peers.load_cutlass,
        vllm_peers.bind_cutlass,
        schedules=vllm_peers.cutlass_schedules,
    ),
}
