"""Random weights, the contract's tolerances, and the lists that enrol formats and backends in tests."""

import contextlib
import itertools
import os
import re
import resource
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

import qmm
from qmm import backends
from qmm.backends.cute.runtime import toolchain
from qmm.formats import BLOCK, FORMATS, SPARSE_FORMATS, scale_shape
from qmm.ops import checks, dispatch, operands
from qmm.tensors.activations import Widened
from qmm.tensors.packed import Spec
from qmm.tensors.sparsity import zero_points

HAS_GPU = torch.cuda.is_available()
HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0) and not torch.version.hip
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
ROOT = Path(__file__).parents[1]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
needs_compiler = pytest.mark.skipif(toolchain.missing() is not None, reason="compiling needs the CuTe DSL")

KERNEL_BACKENDS = ["triton", pytest.param("cute", marks=pytest.mark.cute)]
BACKENDS = ["reference", *KERNEL_BACKENDS]
PAIRS = [
    ("int4", "fp8"),
    ("int4", "int8"),
    ("int4_fp8", "fp8"),
    ("int8", "int8"),
    ("fp8", "fp8"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4"),
    ("mxfp4", "mxfp8"),
    ("mxfp6_e2m3", "mxfp6_e2m3"),
    ("mxfp6_e3m2", "mxfp6_e3m2"),
    ("mxfp6_e2m3", "mxfp8"),
    ("mxfp8", "mxfp8"),
]


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the conformance data is not beside the checkout, at {path}")
    return path


def run_python(*arguments, **environment):
    """A fresh process, with real Triton compilation."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | environment
    return subprocess.run([sys.executable, *map(str, arguments)], env=env, cwd=ROOT, capture_output=True, text=True)


def run_examples(page):
    """Run the Python blocks of a page of the manual as one program, and return its names."""
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names)
    return names


@contextlib.contextmanager
def limited(kind, most):
    """Lower one of this process's `resource` limits."""
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def never_waiting():
    """Make it an error for the host to wait for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@dataclass(frozen=True)
class Kind:
    """A weight's description, less its shape."""

    format: str
    group_size: object = None
    scales: object = BF16  # the dtype of float scales, or None for no scales at all
    zeros: bool = False
    offsets: object = None
    global_scale: object = None  # "scalar" or "rows"
    group_index: object = None  # "even" or "uneven"
    act: object = None
    sparse: bool = False

    def __str__(self):
        parts = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Kind, name, value)]
        return "-".join([self.format, *parts]).replace("torch.", "").replace(" ", "")

    def random(self, n, k, seed=0, device=DEVICE):
        """A weight drawn from every finite code, under scales that keep the weights near 1."""
        torch.manual_seed(seed)
        kind = FORMATS[self.format]
        element, group = kind.element, kind.resolve_group_size(self.group_size, self.sparse)
        shape, extras = scale_shape(group, n, k), {}
        if element.is_integer:
            codes = torch.randint(2 * element.high_bit, (n, k))
        else:
            codes = torch.randint(element.top_code + 1, (n, k)) + element.high_bit * torch.randint(2, (n, k))
        if self.scales is None:
            scales = None
        elif kind.scale == "float":
            scales = ((torch.rand(shape) + 0.5) * (2 * torch.randint(2, shape) - 1) / element.largest).to(self.scales)
        elif kind.scale == "e4m3":
            scales = torch.randint(0x20, 0x48, shape, dtype=torch.uint8)
        else:
            scales = torch.randint(125, 129, shape, dtype=torch.uint8) - int(element.largest).bit_length()
        if self.zeros:
            extras["zeros"] = torch.randint(2 * element.high_bit, shape)
        if self.offsets is not None:
            # One large offset for all would make weights that are far from Gaussian, which the contract's bound needs.
            extras["offsets"] = (torch.randn(shape) * (0.25 if shape == (1, 1) else 1)).to(self.offsets)
        if self.global_scale is not None:
            extras["global_scale"] = torch.rand((n,) if self.global_scale == "rows" else ()) + 0.5
        if self.group_index is not None:
            even = (torch.arange(k) // group)[torch.randperm(k)]
            extras["group_index"] = even if self.group_index == "even" else torch.randint(shape[1], (k,))
        if self.sparse:  # any two units of each four, and sometimes fewer
            ranks = torch.rand(n, k // 4 + 1, 4).argsort(-1)
            kept = ((ranks < 2) & (torch.rand(ranks.shape) < 0.9)).flatten(1).repeat_interleave(kind.sparse_unit, 1)
            zero = zero_points(extras["zeros"], group, n, k, slice(0, n)) if self.zeros else element.zero_code
            codes = torch.where(kept[:, :k], codes, zero)
        options = {"group_size": group, "sparse": self.sparse, "act": self.act}
        return qmm.Quantized(self.format, codes.to(torch.uint8), scales, **options, **extras).to(device)

    def stack(self, experts, n, k, seed=0, device=DEVICE):
        """Experts that share nothing: a "scalar" global scale is one for each."""
        return stacked([self.random(n, k, seed + expert, "cpu") for expert in range(experts)]).to(device)


def make_unfoldable(q):
    """One tiny scale sends a weight with bf16, fp32 or E8M0 group scales through the slower decoder."""
    q.scales[..., 0, 0] = 2.0**-100 if q.scales.is_floating_point() else 27


def stacked(experts):
    first = experts[0]
    fields = {name: torch.stack([getattr(q, name) for q in experts]) for name in first._tensors()}
    if "global_scale" in fields:
        fields["global_scale"] = fields["global_scale"].reshape(len(experts), -1)
    options = {"group_size": first.group_size, "sparse": first.sparse, "act": first.act}
    return qmm.Quantized(first.format, **{"scales": None} | options | fields)


@st.composite
def kinds(draw, format):
    kind, floats = FORMATS[format], st.sampled_from([BF16, FP16, FP32])
    global_scale = draw(st.sampled_from([None, "scalar", "rows"]))
    if kind.scale != "float":
        return Kind(format, scales=draw(st.sampled_from([BF16, BF16, BF16, None])), global_scale=global_scale)
    integer = kind.element.is_integer
    group = draw(st.sampled_from([128, 16, 32, 48, 64, 192, 256, "channel", "tensor", *([] if integer else [BLOCK])]))
    return Kind(
        format,
        group,
        scales=draw(floats | floats | st.none()),
        zeros=integer and draw(st.booleans()),
        offsets=draw(st.none() | floats) if integer else None,
        global_scale=global_scale,
        group_index=draw(st.sampled_from([None, None, "even", "uneven"])) if isinstance(group, int) else None,
    )


def sparse_kinds(format):
    return kinds(format).map(lambda kind: replace(kind, offsets=None, group_index=None, sparse=True))


# Between them, these take every path through each backend's decoders. Every format is here by construction.
KINDS = [
    *(Kind(format, global_scale="scalar") for format in FORMATS),
    Kind("int4", 16, FP16, zeros=True, global_scale="rows"),
    Kind("int4", 64, BF16, zeros=True, group_index="even"),
    Kind("int4", 96, FP32, group_index="uneven"),
    Kind("int4", 64, BF16, offsets=BF16),
    Kind("int4", 256, FP16, zeros=True, offsets=FP16),
    Kind("int4", "channel", FP32, zeros=True),
    Kind("int4", "tensor", FP32, offsets=FP32),
    Kind("int4", scales=None),
    Kind("int8", 128),
    Kind("int8", 32, FP16, zeros=True),
    Kind("int8", "channel", FP32, zeros=True, offsets=BF16),
    Kind("fp8", BLOCK, FP32),
    Kind("fp8_e5m2", 64, FP16),
    Kind("nvfp4", scales=None),
]
# Packed for a block-scaled MMA, which 16-bit activations must be able to use too.
BLOCK_SCALED_KINDS = [
    Kind("nvfp4", global_scale="rows", act="nvfp4"),
    Kind("mxfp4", act="mxfp8"),
    Kind("mxfp6_e3m2", act="mxfp8"),
    Kind("mxfp8", act="mxfp8"),
]
SPARSE_KINDS = [
    *(Kind(format, global_scale="scalar", sparse=True) for format in SPARSE_FORMATS),
    Kind("int4", 16, FP16, zeros=True, global_scale="rows", sparse=True),
    Kind("int4", "channel", FP32, zeros=True, sparse=True),
    Kind("int8", 32, FP16, zeros=True, sparse=True),
    Kind("fp8", BLOCK, FP32, sparse=True),
    Kind("fp8_e5m2", 64, FP16, sparse=True),
    Kind("nvfp4", scales=None, sparse=True),
]
seeds = st.integers(0, 2**31)


def activations(*shape, dtype=BF16):
    return torch.randn(shape).to(DEVICE, dtype)


def awkward_rows(m, k, dtype, exponent=0):
    """Heavy tails, then a row of signed zeros, one that is half tiny, and two that are spoiled."""
    a = (torch.randn(m, k) * torch.randn(m, k).exp() * 2.0**exponent).to(dtype)
    a[1:2] *= 0
    a[2:3, : k // 2] *= 2.0**-12
    a[3:4, -1], a[4:5, k // 2] = torch.nan, -torch.inf
    return a


def assert_same_activations(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    for ours, theirs in zip(*((x._token_scales, *x._to_plain()) for x in (got, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got._codes, expected._codes)  # padding too, since an MMA reads it
    assert FORMATS[got.format].scale == "float" or torch.equal(got._group_scales, expected._group_scales)


def assert_widened(got, expected):
    """Each sound row has its values to the bit, and each spoiled row is marked with NaN."""
    wide, sound = Widened._of(expected), ~expected._token_scales.isnan()
    assert torch.equal(got._codes[sound], wide._codes[sound])
    assert torch.equal(got._token_scales[sound], wide._token_scales[sound])
    marked = got._token_scales.isnan() | got._codes.isnan().view(len(sound), -1, 8).all(-1).any(-1)
    assert torch.equal(marked, ~sound)


def forget_routes(patch):
    patch.setattr(dispatch, "_checked", {})
    patch.setattr(dispatch, "_routes", {})


_describe = checks.describe


def plan_for(patch, target):
    """Make products plan for another card, wherever their tensors are."""
    patch.setattr(checks, "describe", lambda *arguments: _describe(*arguments[:-1], target))
    forget_routes(patch)


def force_tail(patch, start):
    """Make CuTe's products take the features from `start` in a second launch of the same kernel."""
    cute = backends.get("cute")
    plan = cute.plan
    patch.setattr(cute, "plan", lambda *call: replace(whole := plan(*call), _tail=(start, whole.config)))
    forget_routes(patch)


def reference_launcher(problem, plan):
    """The reference in the place of a plan's kernel, which may have quantized its own input."""
    launch = backends.get("reference").launcher(problem, plan)

    def quantize_first(args):
        args.a = operands.kernel_input(args, problem, replace(plan, quantizes=False))[0]
        launch(args)

    return quantize_first if plan.quantizes else launch


def quantize_on_the_reference(patch):
    """With no GPU, quantize activations on the reference, which gives the bits of Triton's interpreter far sooner."""
    if not HAS_GPU:
        patch.setattr(operands, "_converter", lambda *kernel: None)


def error_bound(a, q, y, act=None):
    quantized = isinstance(a, qmm.Activations) or (act or q.act or "none") != "none"
    return 2.0**-7 if quantized or BF16 in (a.dtype, y.dtype) else 2.0**-10


def assert_fused_within_contract(y, sums, epilogue, residual, bound):
    """Bound each row's error, allowing for what the activation makes of the error allowed in the float64 `sums`."""
    step = bound * sums.square().mean(1, keepdim=True).sqrt()
    exact, above, below = (qmm.epilogue.apply(epilogue, sums + sign * step, residual) for sign in (0, 1, -1))
    errors, allowed = (y - exact).norm(dim=1), bound * exact.norm(dim=1) + (above - below).norm(dim=1) / 2
    assert (errors <= allowed).all(), f"the worst row has {(errors / allowed).max():.3g} times the error allowed"


def assert_within_contract(y, a, q, *, bias=None, act=None):
    """Bound the error of each row and of each element, since one wrong feature of thousands barely moves a norm.

    Rounding errors add up as the products do, so an element is measured against the root of their squares, as are
    rows under 64 long.
    """
    exact = qmm.reference.matmul(a, q, bias=bias, act=act, out_dtype=torch.float64)
    assert y.shape == exact.shape
    bound = error_bound(a, q, y, act)
    x = qmm.dequantize(a, torch.float64) if isinstance(a, qmm.Activations) else a.double()
    spread = (x.square() @ qmm.dequantize(q, torch.float64).square().mT).sqrt()
    size, errors = exact.norm(dim=-1), (y - exact).norm(dim=-1)
    if q.shape[-2] < 64:
        size = torch.maximum(size, 2 * spread.norm(dim=-1))
    assert (errors <= bound * size).all(), f"worst relative error {(errors / size).max():.3g}, allowed {bound:.3g}"
    excess = (y - exact).abs() - 2 * bound * (spread + exact.abs()).clamp_min(torch.finfo(y.dtype).smallest_normal)
    assert (excess <= 0).all(), f"the elements at {(excess > 0).nonzero()[:5].tolist()} are off"


def assert_is_the_weight(y, q):
    """The product `y` with an identity matrix is the weight, within two units in the last place."""
    w, info = qmm.dequantize(q, torch.float64).T, torch.finfo(y.dtype)
    flushed = 2.0**-24 * w.abs().amax(0) * (y.dtype == FP16)
    last_place = info.eps * w.abs().clamp_min(info.smallest_normal).log2().floor().exp2()
    assert (((y - w).abs() <= 2 * last_place) | ((w.abs() < flushed) & (y.abs() <= flushed))).all()


def guarded_matmul(a, packed, dtype, **options):
    """Multiply into the middle of a poisoned buffer, whose rim must come back untouched."""
    buffer = torch.full((a.shape[0] + 2, packed[0].shape[0] + 16), torch.nan, dtype=dtype, device=DEVICE)
    y = qmm.matmul(a, *packed, out=buffer[1:-1, 8:-8], **options).clone()
    buffer[1:-1, 8:-8] = torch.nan
    assert buffer.isnan().all()
    return y


@dataclass(frozen=True)
class Routing:
    counts: tuple  # of each expert's rows
    tail: int = 0  # rows of no expert

    @property
    def m(self):
        return sum(self.counts) + self.tail

    @property
    def ends(self):
        return torch.tensor(self.counts).cumsum(0).to(DEVICE, torch.int32)

    @property
    def ranges(self):
        return [slice(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(self.counts)])]


@st.composite
def routings(draw, tile_m=16, experts=None):
    """Empty experts, sizes one off a tile, all rows with one expert, no rows at all, and rows past the last end."""
    experts = experts or draw(st.integers(1, 5))
    sizes = st.sampled_from([tile_m + 1, 0, 1, tile_m - 1, tile_m, 0, 2 * tile_m + 1]) | st.integers(0, tile_m)
    counts = draw(st.lists(sizes, min_size=experts, max_size=experts))
    if draw(st.integers(0, 4)) == 4:
        only = draw(st.integers(0, experts))
        counts = [sum(counts) * (expert == only) for expert in range(experts)]
    return Routing(tuple(counts), draw(st.sampled_from([1, 0, 0, tile_m + 1])))


def guarded_grouped_matmul(a, packed, ends, dtype, **options):
    """Multiply into the middle of a poisoned buffer, whose rim is taller than any tile and must come back untouched."""
    buffer = torch.full((a.shape[0] + 600, packed[0].shape[1] + 16), torch.nan, dtype=dtype, device=DEVICE)
    y = qmm.grouped_matmul(a, *packed, ends, out=buffer[300:-300, 8:-8], **options).clone()
    buffer[300:-300, 8:-8] = torch.nan
    assert buffer.isnan().all()
    return y


def assert_grouped_within_contract(y, a, q, routing, *, bias=None, act=None):
    """Each expert's rows are its own product with the tensor `a`, and the rows of no expert are zero."""
    assert y.shape == (routing.m, q.shape[1])
    for expert, rows in enumerate(routing.ranges):
        assert_within_contract(y[rows], a[rows], q[expert], bias=None if bias is None else bias[expert], act=act)
    assert (y[routing.m - routing.tail :] == 0).all()


def check_grouped(kind, routing, n, k, seed=0, *, dtype=BF16, act=None, **options):
    """A guarded product with a bias against the contract, with NaN in all that no routed row should touch."""
    q = kind.stack(len(routing.counts), n, k, seed)
    a, bias = activations(routing.m, k, dtype=dtype), activations(*q.shape[:2], dtype=dtype)
    b_packed, scales = qmm.pack(q, act=act)
    idle = torch.tensor(routing.counts, device=DEVICE) == 0
    a[routing.m - routing.tail :] = bias[idle] = scales._rows[idle] = torch.nan
    b_packed._words[idle], scales._groups[idle] = -1, 0xFF
    y = guarded_grouped_matmul(a, (b_packed, scales), routing.ends, dtype, bias=bias, **options)
    assert_grouped_within_contract(y, a, q, routing, bias=bias, act=act)


def meta_call(format, m, n, k, group_size=None, act=None, sparse=False, experts=None):
    """Arguments for `explain`, which looks at no tensor's values. A stack also needs `ends=meta_ends(experts)`."""
    key, nothing = Spec.usual(format, n, k, group_size, BF16, act, sparse, experts).key, torch.empty(0, device="meta")
    a = torch.empty(m, k, dtype=BF16, device="meta")
    return a, qmm.Packed._build(_key=key, _words=nothing), qmm.Scales._build(_key=key, _groups=nothing)


def meta_ends(experts):
    return torch.empty(experts, dtype=torch.int32, device="meta")


def assert_same_weight(one, other):
    assert one.sparse == other.sparse
    assert (one.format, one.shape, one.group_size, one.act) == (other.format, other.shape, other.group_size, other.act)
    assert one._tensors().keys() == other._tensors().keys()
    for name, tensor in one._tensors().items():
        torch.testing.assert_close(getattr(other, name), tensor, rtol=0, atol=0, msg=name)


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def constant_weight(format, k, *, n=128, value=1, scale=None, group_size=None, global_scale=None):
    """Every element is `value`. `scale` is a number or a tensor to broadcast, in bytes where the format has those."""
    kind = FORMATS[format]
    code = kind.element.encode(torch.tensor([float(value)])).item()
    dtype, one = {"float": (BF16, 1), "e4m3": (torch.uint8, 0x38), "e8m0": (torch.uint8, 127)}[kind.scale]
    scales = torch.empty(scale_shape(group_size or kind.group_size, n, k), dtype=dtype, device=DEVICE)
    scales[:] = one if scale is None else scale
    codes = torch.full((n, k), code, dtype=torch.uint8, device=DEVICE)
    return qmm.Quantized(format, codes, scales, group_size=group_size, global_scale=global_scale)


TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "attention_bias": True,
    "vocab_size": 500,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
