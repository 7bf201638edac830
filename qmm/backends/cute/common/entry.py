"""Compiling a variant into an object file, whose one function takes `KernelArgs` as plain integers and a stream."""

import importlib
import inspect
from pathlib import Path

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from qmm.backends.cute.activations import rows
from qmm.backends.cute.activations.variant import RowArgs, RowVariant
from qmm.backends.cute.common import combine, epilogue, sort, tma, workspace
from qmm.backends.cute.common.args import KernelArgs, Wide, passed
from qmm.backends.cute.common.variant import Variant
from qmm.instructions import ptx


def _tensor_maps(p: KernelArgs, v: Variant):
    """Those of `v.tma_boxes`. If outputs leave by TMA, any residual's and then their own follow."""
    maps, out = [tma.tensor_map(p, v, box) for box in v.tma_boxes], epilogue.output_of(p, v)
    if v.output_stages and v.residual_dtype:
        maps.append(tma.output_map(epilogue.as_residual(out), v, epilogue.can_stage(out, v), loads=True))
    if v.output_stages:
        maps.append(tma.output_map(out, v, epilogue.can_stage(out, v), loads=False))
    return maps


@cute.jit
def launch(p: KernelArgs, v: Constexpr[Variant], stream: CUstream):
    if const_expr(v.gathers and not v.by_slot):
        sort.launch(p, stream)
    own = combine.as_output(p, v) if const_expr(v.combines_apart) else p
    importlib.import_module(v.module).kernel(own, v, _tensor_maps(own, v)).launch(
        grid=(p.grid, 1, 1),
        block=(v.threads, 1, 1),
        cluster=(p.split_k, 1, 1) if const_expr(v.cluster_split) else None,
        smem=p.shared_bytes,
        stream=stream,
        use_pdl=ptx.has_pdl(),
        min_blocks_per_mp=v.ctas_per_sm,
        preferred_smem_carveout=100,
    )
    if const_expr(v.workspace_split):
        workspace.launch_reduction(p, v, stream)
    if const_expr(v.combines_apart):
        combine.launch(p, v, stream)


def argument_types(variant: Variant | RowVariant) -> dict[str, type]:
    table, names = (
        (KernelArgs, passed(variant.routed)) if isinstance(variant, Variant) else (RowArgs, variant.arguments)
    )
    return {name: Int64 if table.__annotations__[name] == Wide else Int32 for name in names}


def call(variant: Variant | RowVariant, *values: object) -> None:
    """`values` are the arguments, and then the stream."""
    if isinstance(variant, Variant):
        launch(KernelArgs(*values[:-1]), variant, values[-1])
    else:
        rows.launch(importlib.import_module(variant.module).kernel, RowArgs(*values[:-1]), variant, values[-1])


def compile_object(variant: Variant | RowVariant, arch: str, target: Path, more_options: str = "") -> None:
    def qmm(*values: object) -> None:
        call(variant, *values)

    # The DSL exports a function by its signature.
    integers = argument_types(variant)
    types, kind = integers | {"stream": CUstream}, inspect.Parameter.POSITIONAL_OR_KEYWORD
    qmm.__signature__ = inspect.Signature([inspect.Parameter(name, kind, annotation=x) for name, x in types.items()])
    arguments = [*(kind(0) for kind in integers.values()), cute.runtime.make_fake_stream()]
    # No operand is negative. Releases before 4.9 divide in that way, and have no such option.
    division = "--divmod-semantics=legacy" if cutlass.__version__.startswith("4.9.") else ""
    options = f"--enable-tvm-ffi --gpu-arch {arch} {division} {more_options}"
    compiled = cute.compile(cute.jit(preprocess=False)(qmm), *arguments, options=options)
    compiled.export_to_c(str(target), function_name="qmm")
