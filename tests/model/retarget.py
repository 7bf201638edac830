"""Another architecture's PTX as PTX for Hopper.

An instruction that Hopper lacks and this does not know stays as it is, so that ptxas refuses it.
"""

import functools
import re
from pathlib import Path

_SCALED_MMA = re.compile(
    r"mma(?P<sparse>\.sp::ordered_metadata)?\.sync\.aligned\.m16n8k(?P<k>32|64|128)\.row\.col\.kind::\w+"
    r"\.block_scale\.scale_vec::(?P<SCALES>\d)X\.f32\.(?P<A>\w+)\.(?P<B>\w+)\.f32\.(?P<SCALE>\w+) "
    r"\{(?P<d>[^}]*)\}, \{(?P<a>[^}]*)\}, \{(?P<b>[^}]*)\}, \{(?P<c>[^}]*)\}, (?:(?P<metadata>[%\w]+), 0, )?"
    r"\{(?P<a_scales>[^}]*)\}, \{0, 0\}, \{(?P<b_scales>[^}]*)\}, \{0, 0\};"
)
_HEADER_END = ".address_size 64"


@functools.cache
def _model_ptx(*macros):
    from cuda.bindings import nvrtc

    source = Path(__file__).with_name("mma.cu").read_bytes()
    program = nvrtc.nvrtcCreateProgram(source, b"mma.cu", 0, [], [])[1]
    options = [option.encode() for option in ("-arch=compute_90", "-rdc=true", *(f"-D{macro}" for macro in macros))]
    assert nvrtc.nvrtcCompileProgram(program, len(options), options)[0] == nvrtc.nvrtcResult.NVRTC_SUCCESS
    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.decode().rstrip("\0").split(_HEADER_END)[1].replace(".visible .func", ".func")


def _call(mma):
    b, metadata = (mma["b"], mma["metadata"]) if mma["sparse"] else (mma["b"] + ", 0, 0", "0")
    inputs = ", ".join((mma["a"], b, mma["c"], metadata, mma["a_scales"], mma["b_scales"])).split(", ")
    lines = [f".param .b32 in{i}; st.param.b32 [in{i}], {value};" for i, value in enumerate(inputs)]
    lines += [".param .align 16 .b8 d[16];", f"call (d), model_mma, ({', '.join(f'in{i}' for i in range(15))});"]
    lines += [f"ld.param.b32 {register}, [d+{4 * i}];" for i, register in enumerate(mma["d"].split(", "))]
    return "\n".join(["{", *lines, "}"])


def _form(mma, swapped):
    sparse = bool(mma["sparse"])
    flags = {"SPARSE": sparse, "PACKED": int(mma["k"]) == 64 << sparse}
    flags |= {f"SWAPPED_{name.upper()}": swapped == name for name in ("scales", "metadata")}
    types = (f"{name}={mma[name]}" for name in ("A", "B", "SCALE", "SCALES"))
    return (*types, *(f"{name}={int(value)}" for name, value in flags.items()))


def retarget(ptx, swapped=None):
    """`swapped` names a control that must fail: "scales" or "metadata"."""
    ptx = re.sub(r"\.version \S+\s+\.target \w+", ".version 8.7\n.target sm_90a", ptx.rstrip("\0"))
    ptx = re.sub(r"setmaxnreg[^;]*;", "", ptx)  # which cannot stand beside calls
    # Triton's ptxas can turn `cp.async` with a cache hint into an illegal instruction, as any before 13.4 can.
    ptx = re.sub(r"(cp\.async\.cg\.shared\.global)\.L2::cache_hint ([^;]*), %\w+;", r"\1 \2;", ptx)
    forms = {_form(mma, swapped) for mma in _SCALED_MMA.finditer(ptx)}
    assert len(forms) <= 1
    model = "".join(_model_ptx(*form) for form in forms)
    return _SCALED_MMA.sub(_call, ptx).replace(_HEADER_END, f"{_HEADER_END}\n{model}", 1)
