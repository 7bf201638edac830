"""The verbs that reach a backend."""

import torch
from torch import Tensor, is_grad_enabled  # Every call would pay to look these up in `torch`, which has a __getattr__.

from qmm import backends
from qmm.backends import numerics
from qmm.backends.base import Config, GemmArgs, Input, Plan, Problem, Target, config_key
from qmm.epilogue import Epilogue
from qmm.errors import FLOAT_DTYPES, check_tensor, check_type
from qmm.formats import GroupSize, check_act
from qmm.layouts.packing import check_pair
from qmm.ops import checks, dispatch, library, operands
from qmm.quantization.activations import check_arguments
from qmm.tensors.activations import Activations
from qmm.tensors.packed import Packed, Scales, Spec
from qmm.tensors.torch_compat import PLAIN_TYPES, is_observed


def _arguments(
    a: Input,
    b_packed: Packed,
    scales: Scales,
    ends: torch.Tensor | None,
    bias: torch.Tensor | None,
    act: str | None,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    backend: str | None,
    config: Config | None,
    epilogue: Epilogue | None,
    residual: torch.Tensor | None,
    precision: str | None,
    batch_invariant: bool | None,
) -> GemmArgs:
    """A product's arguments, with their types and options checked. Shapes and devices are checked where it runs."""
    if type(b_packed) is not Packed or type(scales) is not Scales:
        check_pair(b_packed, scales)
    if not isinstance(a, Input):
        check_tensor("a", a, FLOAT_DTYPES)
    if bias is not None:
        check_type("bias", bias, torch.Tensor, "a torch.Tensor or None")
    if out is not None:
        check_tensor("out", out, FLOAT_DTYPES)
    if epilogue is not None:
        check_type("epilogue", epilogue, Epilogue, "a qmm.Epilogue or None")
    if residual is not None:
        check_tensor("residual", residual, FLOAT_DTYPES)
    if act is not None:
        check_act(act)
    if backend is not None:
        backends.requested(backend)
    if precision is not None:
        numerics.is_fast(precision)
    if batch_invariant is not None:
        numerics.is_invariant(batch_invariant)
    if config is not None:
        check_type("config", config, Config, "a qmm.Config or None")
    if out_dtype is not None and out_dtype not in FLOAT_DTYPES:
        raise ValueError(f"out_dtype must be torch.bfloat16, torch.float16 or torch.float32, got {out_dtype!r}")
    dtype, key = (out_dtype or a.dtype) if out is None else out.dtype, "" if config is None else config_key(config)
    return GemmArgs(
        a, b_packed, scales, ends, bias, out, dtype, act, backend, key, precision, batch_invariant, epilogue, residual
    )


def matmul(
    a: torch.Tensor | Activations,
    b_packed: Packed,
    scales: Scales,
    *,
    bias: torch.Tensor | None = None,
    act: str | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    config: Config | None = None,
    epilogue: Epilogue | None = None,
    residual: torch.Tensor | None = None,
    precision: str | None = None,
    batch_invariant: bool | None = None,
) -> torch.Tensor:
    """`epilogue(a @ w.T + bias) + residual` for `a` of shape [..., K] and the packed weight `w` of shape [N, K].

    The result has `out`'s dtype, else `out_dtype`, else `a`'s. `act` is the format that `a` is quantized to on the way
    in: "none" keeps it as it is, and None follows the weight. `backend` overrides QMM_BACKEND. A stack of
    [E, N, K] takes `a` of [E, M, K] and `bias` of [E, N], and gives the batched product. `residual` has the result's
    shape, and may be `out`.

    `precision="fast"` lets a product with an `act` round more, and `batch_invariant=True` makes a row's bits
    independent of the other rows. They override QMM_PRECISION and QMM_BATCH_INVARIANT.
    """
    args = _arguments(
        a, b_packed, scales, None, bias, act, out, out_dtype, backend, config, epilogue, residual, precision,
        batch_invariant,
    )  # fmt: skip
    return _product(args)


def grouped_matmul(
    a: torch.Tensor | Activations,
    b_packed: Packed,
    scales: Scales,
    ends: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    act: str | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    config: Config | None = None,
    epilogue: Epilogue | None = None,
    residual: torch.Tensor | None = None,
    precision: str | None = None,
    batch_invariant: bool | None = None,
) -> torch.Tensor:
    """Rows `ends[e - 1]:ends[e]` of `a`, which is [M, K], times expert `e` of a packed stack of [E, N, K].

    `ends` is int32 [E] on the weight's device, and only kernels read it. Rows past `ends[-1]` come back as zeros,
    plus any `residual`. `bias` is [E, N]; the other keywords are as in `matmul`.
    """
    check_type("ends", ends, torch.Tensor, "a torch.Tensor")
    args = _arguments(
        a, b_packed, scales, ends, bias, act, out, out_dtype, backend, config, epilogue, residual, precision,
        batch_invariant,
    )  # fmt: skip
    return _product(args)


def _product(args: GemmArgs) -> torch.Tensor:
    a, bias, out, residual = args.a, args.bias, args.out, args.residual
    x = a if isinstance(a, Tensor) else a._token_scales
    wants_gradient = (
        x.requires_grad
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    ) and is_grad_enabled()
    if out is not None and (wants_gradient or (out.requires_grad and is_grad_enabled())):
        raise ValueError("out must be None when a gradient is wanted, got a tensor; drop it or use torch.no_grad()")
    is_plain = type(args.b_packed._words) in PLAIN_TYPES and (residual is None or type(residual) in PLAIN_TYPES)
    if not is_plain or is_observed(x):
        return library.call(args, wants_gradient)
    if not wants_gradient:
        return dispatch.run(args)
    if x is a and args.epilogue is None and residual is None:
        return library.EagerMatmul.apply(a, bias, args)  # type: ignore[no-any-return, no-untyped-call]
    return library.call(args, wants_gradient)


def explain(
    a: torch.Tensor | Activations,
    b_packed: Packed,
    scales: Scales,
    *,
    arch: str | None = None,
    ends: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    act: str | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    config: Config | None = None,
    epilogue: Epilogue | None = None,
    residual: torch.Tensor | None = None,
    precision: str | None = None,
    batch_invariant: bool | None = None,
) -> Plan:
    """What `matmul` would run, here or on `arch` (such as "sm_90"), and why faster backends were passed over.

    With `ends`, the same for `grouped_matmul`. A plan does not depend on their values.
    """
    args = _arguments(
        a, b_packed, scales, ends, bias, act, out, out_dtype, backend, config, epilogue, residual, precision,
        batch_invariant,
    )  # fmt: skip
    check_pair(b_packed, scales)
    checks.check_operands(a, b_packed._spec, b_packed.device, bias, ends)
    width = checks.check_fusion(args, b_packed.shape[-2])
    if out is not None:
        checks.check_out(out, a, width)
    problem = checks.describe(args, Target.of(b_packed.device) if arch is None else Target.named(arch))
    return backends.choose(problem, backends.requested(backend), config or Config())


def supported_configs(
    format: str,
    *,
    act: str | None = None,
    arch: str | None = None,
    group_size: GroupSize | None = None,
    sparse: bool = False,
    experts: int | None = None,
    backend: str | None = None,
) -> list[Config]:
    """The tiles that `config=` can force for such a weight, on the backend that would serve it here or on `arch`."""
    check_act(act)
    spec, dtype = Spec.usual(format, 4096, 4096, group_size, torch.bfloat16, act, sparse, experts), torch.bfloat16
    here = torch.device("cuda", torch.cuda.current_device()) if arch is None and torch.cuda.is_available() else None
    target = Target.of(here) if here else Target.named("cpu" if arch is None else arch)
    problem = numerics.applied(Problem(spec, 4096, dtype, dtype, target, *checks.resolve_act(spec, act, None)))
    plan = backends.choose(problem, backends.requested(backend), Config())
    return backends.get(plan.backend).supported(numerics.as_planned(problem, plan))


def quantize_activations(
    a: torch.Tensor,
    format: str,
    *,
    group_size: int | str | None = None,
    global_scale: torch.Tensor | float | None = None,
    sparse: bool = False,
) -> Activations:
    """Quantize `a` of shape [..., K] row by row, once for several products. No gradient flows through the result.

    `group_size=128` gives fp8 or int8 a scale for every 128 columns. A calibrated `global_scale`, a scalar or one value
    a token, replaces each token's own scale. `sparse=True` lays the result out for a sparse weight, and doubles the
    default group of NVFP4 and MX formats.
    """
    group, natural, scale = check_arguments(a, format, group_size, global_scale, sparse)
    if not is_observed(a):
        return operands.quantize_activations(a.detach(), format, group, natural, scale, backends.requested(None))
    tensors = torch.ops.qmm.quantize_activations(a.detach(), format, group or 0, natural, scale)
    fields = dict(zip(Activations._tensor_fields, tensors, strict=False))
    static = {"format": format, "group_size": group, "dtype": a.dtype, "_k": a.shape[-1], "_natural": natural}
    return Activations._build(**fields, **static)
