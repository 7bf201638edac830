"""Count instructions and shared-memory bytes per MMA in SM120 mainloops, beside Triton's and b12x's. Needs no GPU."""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from bench.report import markdown
from qmm import backends
from qmm.backends import cute, triton
from qmm.backends.base import Config, Problem, Target
from qmm.backends.candidates import Tiling
from qmm.backends.cute.runtime import cache
from qmm.ops.checks import resolve_act
from qmm.tensors.packed import Spec
from tools import dot_scaled, sass

_TILE, _SIZE = Config(tile_m=128, tile_n=128, split_k=1), 4096
Kernel = tuple[str, bytes]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _problem(format: str) -> Problem:
    spec = Spec.usual(format, _SIZE, _SIZE, None, torch.bfloat16, format)
    return Problem(spec, _SIZE, torch.bfloat16, torch.bfloat16, Target.named("sm_120"), *resolve_act(spec, None, None))


def _cute(format: str, tile_k: int) -> Iterator[Kernel]:
    problem = _problem(format)
    plan = backends.choose(problem, "cute", dataclasses.replace(_TILE, tile_k=tile_k))
    yield "qmm, CuTe", cache.ensure(*cute.kernel_of(problem, plan)).read_bytes()


def _triton(format: str, tile_k: int) -> Iterator[Kernel]:
    for warps in (4, 8):
        yield f"plain Triton `dot_scaled`, {warps} warps", dot_scaled.compile_for_sm120(format, _SIZE, tile_k, warps)
    if tile_k == 128:  # the backend's one depth
        (program,) = triton.product_programs(_problem(format), Tiling("dot", 128, 128, tile_k, 8, 2), None, True)
        yield "qmm, Triton `dot_scaled`, 8 warps", program.compile().asm["cubin"]


def _b12x(format: str, tile_k: int) -> Iterator[Kernel]:
    """Its public functions need a GPU, so this builds its dense kernel as they would."""
    if importlib.util.find_spec("b12x") is None:
        return
    import cutlass
    from b12x._lib import dense_gemm, utils

    e4m3, e8m0, out = cutlass.Float8E4M3FN, cutlass.Float8E8M0FNU, cutlass.BFloat16
    element, scale, group = (cutlass.Float4E2M1FN, e4m3, 16) if format == "nvfp4" else (e4m3, e8m0, 32)
    shape = {"n": _SIZE, "k": _SIZE, "l": 1, "ab_dtype": element, "c_dtype": out, "tile_k": tile_k, "sm_count": 170}
    shape |= {"mma_tiler_mn": (128, 128), "cluster_shape_mn": (1, 1)}
    launch = dense_gemm._DenseGemmLaunch(
        **shape,
        c_l=1,
        a_major="k",
        b_major="k",
        c_major="n",
        alpha_dtype=cutlass.Float32,
        sf_dtype=scale,
        sf_vec_size=group,
        mma_k=1024 // group,
        sm_version="sm_120",
        load_path="tma",
        swap_ab=False,
        sfb_k_reuse=False,
        policy=dense_gemm._dense_gemm_policy_for(m=_SIZE, expected_m=_SIZE, **shape),
    )
    types = (element, element, scale, scale, out, e4m3, e8m0, e8m0, cutlass.Float32)
    pointers = [utils.make_ptr(kind, 16, cutlass.AddressSpace.gmem, assumed_align=16) for kind in types]
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch sm_120a --keep-cubin --dump-dir {folder}"
        cutlass.cute.compile(launch, *pointers, 1, cutlass.cute.runtime.make_fake_stream(), options=options)
        yield f"b12x {importlib.metadata.version('b12x')}", next(Path(folder).glob("*.cubin")).read_bytes()


def _shared_bytes(instruction: sass.Instruction) -> int:
    """The shared bytes that a warp reads or writes. A broadcast counts for each lane, an asynchronous copy for none."""
    if instruction.mnemonic in ("LDSM", "STSM"):
        return 128 * {"2": 2, "4": 4}.get(instruction.name.rsplit(".", 1)[1], 1)
    if instruction.mnemonic not in ("LDS", "STS"):
        return 0
    bits = re.search(r"\.[US]?(\d+)", instruction.name)
    return 32 * (int(bits[1]) if bits else 32) // 8


def per_mma(code: list[sass.Instruction]) -> tuple[float, float]:
    """The mainloop's instructions and shared-memory bytes for each MMA."""
    loop = sass.main_loop(code)
    count = sum(instruction.is_mma for instruction in loop)
    return len(loop) / count, sum(map(_shared_bytes, loop)) / count


def run(arguments: argparse.Namespace) -> int:
    rows = []
    for format, tile_k in (("nvfp4", 128), ("nvfp4", 256), ("mxfp8", 64), ("mxfp8", 128)):
        for source in (_cute, _triton, _b12x):
            for name, binary in source(format, tile_k):
                instructions, nbytes = per_mma(sass.disassemble(binary))
                rows.append([f"`{format}`", f"128x128x{tile_k}", name, f"{instructions:.2f}", f"{nbytes:.0f}"])
    print(markdown(("Pair", "Tile", "Kernel", "Instructions per MMA", "Shared bytes per MMA"), rows))
    return 0
