"""Compile a sample of Triton kernels for an architecture, and print facts about them as JSON.

A program of its own, because the process that runs the tests has Triton in its interpreter mode.
"""

import dataclasses
import json
import re
import sys

from qmm.backends import triton
from qmm.backends.base import Config, Problem, Target
from qmm.backends.candidates import Tiling
from qmm.backends.triton import weights
from qmm.formats import FORMATS
from qmm.layouts.groups import Encoding
from qmm.layouts.packing import describe
from qmm.ops.checks import resolve_act
from tests.support import BF16, FP16, Kind
from tools import sass
from tools.hazards import clobbered_operands

DECODERS = [(Kind(format), None, 1) for format in FORMATS]
LOOPS = [
    (Kind("int4"), None, 4096),
    (Kind("int4", 32, FP16, zeros=True, offsets=FP16), None, 64),
    (Kind("fp8", (128, 128)), "fp8", 4096),
    (Kind("int4"), "int8", 16),
    (Kind("nvfp4"), "nvfp4", 16),
    (Kind("mxfp4"), "mxfp8", 16),
    (Kind("mxfp8"), "mxfp8", 4096),
]
# With a count of experts. These differ little from one architecture to the next, so fewer of those compile them.
STACKED_AND_SPARSE = [
    (Kind("mxfp4"), "mxfp4", 512, 32),
    (Kind("int4", zeros=True, sparse=True), None, 64, 128),
    (Kind("fp8", sparse=True), "fp8", 512, 8),
    (Kind("mxfp4", sparse=True), "mxfp4", 16, None),
]
# Which decoders and loops each architecture compiles without --every-tile. Like ones share them out.
SHARES = {
    "sm_80": (slice(0, None, 2), slice(0, None, 2)),
    "sm_89": (slice(1, None, 2), slice(1, None, 2)),
    "sm_90": (slice(None), slice(None)),
    "sm_100": (slice(0, None, 3), slice(None)),
    "sm_120": (slice(1, None, 3), slice(None)),
    "gfx942": (slice(2, None, 3), slice(None)),
}


def of(arch, everything):
    decoders, loops = (slice(None), slice(None)) if everything else SHARES[arch]
    return DECODERS[decoders] + LOOPS[loops] + STACKED_AND_SPARSE * (arch in ("sm_90", "sm_120", "gfx942"))


def facts(target, index, kind, act, m, experts=None):
    spec = dataclasses.replace(describe(kind.random(8, 512, device="cpu")), n=4096, k=4096, experts=experts)
    dtype = (BF16, FP16)[index % 2]
    problem = Problem(spec, m, dtype, dtype, target, *resolve_act(spec, act, None))
    plan = triton.plan(problem, Config())
    product, *_ = [
        program.compile() for program in triton.product_programs(problem, Tiling.of(plan.config), dtype, True)
    ]
    narrow = dataclasses.replace(problem, spec=dataclasses.replace(spec, k=1024))
    for given in (False, True):
        for program in triton.activations.programs(dataclasses.replace(narrow, quantized_already=given), plan)[:1]:
            program.compile()
    assembly = product.asm["ptx" if target.capability else "amdgcn"]
    return {
        "format": kind.format,
        "act": act,
        "plan": plan.kernel,
        "emulated": plan.emulated,
        "shared": product.metadata.shared,
        "mma": sorted(set(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma)[\w.:]*", assembly))),
        "clobbered": clobbered_operands(sass.disassemble(product.asm["cubin"])) if target.capability == 90 else [],
    }


def training_facts(target, kind, dtype, experts):
    """Facts about the gradient's largest tile. The kernel that dequantizes must compile too."""
    spec = dataclasses.replace(describe(kind.random(8, 512, device="cpu")), experts=experts)
    weights.packed_program(Encoding.of(spec), dtype, target).compile()
    kernel = weights.gradient_program(spec, dtype, 128, False, target).compile()
    clobbered = clobbered_operands(sass.disassemble(kernel.asm["cubin"])) if target.capability == 90 else []
    return {"shared": kernel.metadata.shared, "clobbered": clobbered}


if __name__ == "__main__" and "--training" in sys.argv:
    cases = [(Kind("nvfp4"), BF16, 8), (Kind("int8", 16, FP16, zeros=True, offsets=FP16), FP16, None)]
    print(json.dumps([training_facts(Target.named(arch), *case) for arch in sys.argv[2:] for case in cases]))
elif __name__ == "__main__":
    sample = of(sys.argv[1], "--every-tile" in sys.argv)
    print(json.dumps([facts(Target.named(sys.argv[1]), index, *case) for index, case in enumerate(sample)]))
