"""`qmm.nn.Experts`, against a loop over tokens in float64."""

import copy
import itertools
import math
import pickle
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import qmm
from qmm.backends.base import Target
from qmm.formats import BLOCK
from qmm.nn import Experts
from qmm.ops import layer as ops
from tests.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    HAS_GPU,
    Kind,
    activations,
    assert_same_weight,
    never_waiting,
    plan_for,
)

pytestmark = pytest.mark.usefixtures("reference_without_a_gpu")

E, H, INNER = 5, 64, 48
FORMULAS = {
    "silu": lambda gate, up: gate / (1 + (-gate).exp()) * up,
    "gelu": lambda gate, up: gate * (1 + (gate / math.sqrt(2)).erf()) / 2 * up,
    "gelu_tanh": lambda gate, up: gate * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2 * up,
    "relu": lambda gate, up: (gate + gate.abs()) / 2 * up,
    "gpt_oss": lambda gate, up: gate / (1 + (-1.702 * gate).exp()) * (up + 1),
}
GPT_OSS = {"activation": "gpt_oss", "interleaved": True, "limit": 1.5}
# Five roundings to 16 bits lie between input and output, where a lone product has the contract's one.
TOLERANCES = {FP32: 1e-5, BF16: 2.0**-6, FP16: 2.0**-9}


def stacks(format="int4", device=DEVICE, **rule):
    shapes = ((E, 2 * INNER, H), (E, H, INNER))
    return [qmm.quantize(torch.randn(shape, device=device) / 6, format, method="absmax", **rule) for shape in shapes]


def build(weights=None, **options):
    gate_up, down = weights or stacks()
    gate_up_bias, down_bias = (torch.randn(q.shape[:2], device=q.device) for q in (gate_up, down))
    return Experts(gate_up, down, gate_up_bias=gate_up_bias, down_bias=down_bias, **options)


def routed(tokens, top_k=3, dtype=BF16):
    ids = torch.randint(-1, E + 1, (tokens, top_k), device=DEVICE)
    return activations(tokens, H, dtype=dtype), ids, torch.rand(tokens, top_k, device=DEVICE)


def by_token(layer, x, ids, weights, activation="silu", interleaved=False, limit=math.inf):
    parts = (layer.gate_up, layer.down)
    first, second = (qmm.dequantize(part.to_quantized(), torch.float64) for part in parts)
    first_bias, second_bias = (torch.zeros(E) if part.bias is None else part.bias for part in parts)
    y = torch.zeros_like(x, dtype=torch.float64)
    for token, slot in itertools.product(*map(range, ids.shape)):
        if 0 <= (expert := int(ids[token, slot])) < E:
            both = first[expert] @ x[token].double() + first_bias[expert]
            gate, up = both.view(INNER, 2).T if interleaved else both.view(2, INNER)
            inner = FORMULAS[activation](gate.clamp(max=limit), up.clamp(-limit, limit))
            y[token] += weights[token, slot] * (second[expert] @ inner + second_bias[expert])
    return y


def assert_right(y, layer, x, ids, weights, **options):
    exact = by_token(layer, x, ids, weights, **options)
    assert y.dtype == x.dtype and ((y - exact).norm(dim=1) <= TOLERANCES[x.dtype] * exact.norm(dim=1)).all()


@pytest.mark.parametrize("options", [*({"activation": name} for name in FORMULAS), {"limit": 1}, GPT_OSS], ids=str)
def test_each_gate(options):
    layer, inputs = build(**options), routed(9, dtype=FP32)
    assert_right(layer(*inputs), layer, *inputs, **options)


@pytest.mark.parametrize(
    ("format", "sparse", "dtype"), [("int4", False, BF16), ("mxfp4", False, FP16), ("nvfp4", True, BF16)]
)
def test_16_bit_tokens_give_the_same_bits_each_time(format, sparse, dtype):
    layer, inputs = Experts(*stacks(format, sparse=sparse)), routed(33, dtype=dtype)
    assert_right(layer(*inputs), layer, *inputs)
    assert torch.equal(layer(*inputs), layer(*inputs))


def test_through_tritons_kernels(monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "triton")
    layer, inputs = build(**GPT_OSS), routed(4, dtype=FP16)
    assert_right(layer(*inputs), layer, *inputs, **GPT_OSS)


@pytest.mark.parametrize("ids", [[[2, 2]] * 4, [[0, 4], [4, 0]], [[-1, E], [-2, E + 1], [1, -1], [2**31 - 1, 3]], []])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_lopsided_routing_and_ids_of_no_expert(ids, dtype):
    ids = torch.tensor(ids, dtype=dtype, device=DEVICE).view(len(ids), 2)
    layer, (x, _, weights) = build(), routed(len(ids), 2)
    weights[(ids < 0) | (ids >= E)] = torch.nan
    assert_right(layer(x, ids, weights), layer, x, ids, weights)


def test_leading_dimensions_and_autocast():
    layer, (x, ids, weights) = build(), routed(6, dtype=FP32)
    with torch.autocast(DEVICE.type, BF16):
        y = layer(x.view(2, 3, H), ids.view(2, 3, 3), weights.view(2, 3, 3))
    assert y.dtype == BF16 and torch.equal(y, layer(x.to(BF16), ids, weights).view(2, 3, H))


def test_act_reaches_both_projections():
    weights, inputs = stacks("fp8", act="fp8"), routed(6)
    quantizing, plain = Experts(*weights), Experts(*weights, act="none")
    for layer, act in ((quantizing, "fp8"), (plain, "none")):
        assert [part.to_quantized().act for part in layer.children()] == [act] * 2
    assert_right(plain(*inputs), plain, *inputs)
    assert 2.0**-6 < (quantizing(*inputs) - plain(*inputs)).norm() / plain(*inputs).norm() < 0.1


@pytest.mark.parametrize("way", ["eager", "hooked", "compiled"])
def test_gradients_reach_the_tokens_the_router_and_the_biases(way):
    options = GPT_OSS if way == "eager" else {}
    layer, (x, ids, weights) = build(**options), routed(7, dtype=FP32)
    weights[ids == E] = math.nan
    if way == "hooked":
        layer.down.register_forward_hook(lambda *_: None)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if way == "compiled" else layer
    leaves, direction = (x.requires_grad_(), weights.requires_grad_(), *layer.parameters()), torch.randn_like(x)
    y, exact = call(x, ids, weights), by_token(layer, x, ids, weights, **options)
    got, wanted = ((each, *torch.autograd.grad((each * direction).sum(), leaves)) for each in (y, exact))
    assert len(got) == 5 and all((a - b).norm() < 1e-5 * b.norm() for a, b in zip(got, wanted, strict=True))


@pytest.mark.parametrize("tokens", [1, 7])
def test_fp32_on_a_gpu_takes_the_dequantize_backend(tokens, monkeypatch):
    plan_for(monkeypatch, Target.named("sm_90"))
    monkeypatch.setenv("QMM_BACKEND", "auto")
    monkeypatch.setattr("qmm.backends.reference.launcher", None)
    layer, (x, ids, weights) = build(), routed(tokens, dtype=FP32)
    ids[0] = torch.tensor([4, -1, 1])
    with torch.no_grad():
        assert_right(layer(x, ids, weights), layer, x, ids, weights)


def test_a_tangent_passes_through_the_layer():
    layer, (x, ids, weights) = build().requires_grad_(False), routed(3, dtype=FP32)
    calls, v = (layer, lambda *inputs: by_token(layer, *inputs).float()), torch.randn_like(x)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, v)
        got, wanted = (torch.autograd.forward_ad.unpack_dual(call(dual, ids, weights)).tangent for call in calls)
    assert (got - wanted).norm() < 1e-5 * wanted.norm()


def test_only_the_gates_input_is_kept_for_backward():
    layer, (x, ids, weights), kept = Experts(*stacks()), routed(64), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = layer(x.requires_grad_(), ids, weights.requires_grad_())
    held = {buffer.data_ptr() for buffer in layer.buffers()}
    extra = sum(size for pointer, size in kept.items() if pointer not in held)
    assert 0 < extra <= ids.numel() * (2 * INNER * x.itemsize + 32)  # with a few indices a row
    assert_right(y, layer, x, ids, weights)
    assert all(each.any() for each in torch.autograd.grad(y.sum(), (x, weights)))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.half(),
        lambda layer: layer.type(FP16),
        lambda layer: layer.to(memory_format=torch.channels_last),
        lambda layer: layer.cpu().to(DEVICE, BF16),
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
    ],
)
def test_codes_scales_and_the_gate_survive(change):
    weights, inputs = stacks("nvfp4"), routed(3)
    layer = change(build(weights, **GPT_OSS))
    for q, part in zip(weights, layer.children(), strict=True):
        assert_same_weight(q, part.to_quantized())
        assert (part.weight.shape, part.weight.dtype) == (q.shape, part.bias.dtype)
    assert_right(layer(*inputs), layer, *inputs, **GPT_OSS)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_state_dict_is_portable_and_loads_in_place(sparse, tmp_path):
    weights, inputs, file = stacks(sparse=sparse, symmetric=False), routed(3), tmp_path / "state.safetensors"
    source, layer = build(weights), build(stacks(sparse=sparse, symmetric=False))
    save_file(source.state_dict(), file)
    assert list(qmm.load(file)) == ["down.bias", "down.weight", "gate_up.bias", "gate_up.weight"]
    assert_same_weight(weights[1], qmm.load(file, device=DEVICE)["down.weight"])
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    layer.load_state_dict(load_file(file))
    assert addresses == [buffer.data_ptr() for buffer in layer.buffers()]
    assert torch.equal(layer(*inputs), source(*inputs))
    with pytest.raises(RuntimeError, match=f"of one kind, got sparse {not sparse} and {sparse}"):
        layer.load_state_dict(build(stacks(sparse=not sparse, symmetric=False)).state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_on_the_meta_device_where_no_value_can_reach_the_host(assign):
    source, layer, inputs = build(), build(stacks(device="meta")), routed(3)
    assert layer(*(tensor.to("meta") for tensor in inputs)).shape == (3, H)
    assert layer.state_dict().keys() == source.state_dict().keys()
    (layer if assign else layer.to_empty(device=DEVICE)).load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(layer(*inputs), source(*inputs))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_one_compiled_graph_serves_every_batch(compiler, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(torch._dynamo.config, "error_on_recompile", True)
    layer = build(**GPT_OSS)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (E, 2, 17):
        inputs = routed(tokens)
        assert_right(compiled(*inputs), layer, *inputs, **GPT_OSS)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 1500])  # torch sorts long lists by another route
@torch.no_grad()
def test_a_cuda_graph_follows_the_routing_and_a_reload(tokens, monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "triton")
    layer, inputs, graph = build(**GPT_OSS), routed(tokens), torch.cuda.CUDAGraph()
    layer(*inputs)
    with torch.cuda.graph(graph):
        y = layer(*inputs)
    for only in (None, 3, -1, None):
        for held, new in zip(inputs, routed(tokens), strict=True):
            held.copy_(new)
        if only is not None:
            inputs[1].fill_(only)
        layer.load_state_dict(build().state_dict())
        graph.replay()
        assert torch.equal(y, layer(*inputs))
        assert_right(y[-8:], layer, *(tensor[-8:] for tensor in inputs), **GPT_OSS)


@pytest.mark.gpu
def test_the_host_never_waits(monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "triton")
    layer, inputs = build(), routed(40)
    expected = layer(*inputs)
    with never_waiting():
        y = layer(*inputs)
    assert torch.equal(y, expected)


def test_a_long_batch_goes_in_passes_with_the_same_bits(monkeypatch):
    monkeypatch.setenv("QMM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("QMM_BACKEND", "triton" if HAS_GPU else "reference")
    monkeypatch.setattr(ops, "_run_pass", mock.Mock(wraps=ops._run_pass))
    layer, inputs = build().requires_grad_(False), routed(23)
    whole = layer(*inputs)
    monkeypatch.setattr(ops, "_MOST_TEMPORARY_BYTES", 20 * (H + INNER) * BF16.itemsize)
    assert torch.equal(layer(*inputs), whole) and ops._run_pass.call_count == 1 + 4


@pytest.mark.gpu
@torch.no_grad()
def test_temporaries_are_bounded_at_32768_tokens(monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "triton")
    layer = Experts(Kind("int4").stack(E, 1536, 2048), Kind("int4").stack(E, 2048, 768))
    inputs = activations(32768, 2048), *routed(32768, 8)[1:]
    torch.cuda.reset_peak_memory_stats()
    y = layer(*inputs)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 520 << 20 and y.isfinite().all()


@pytest.mark.cute
@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (40, 4)])
@torch.no_grad()
def test_the_launches_of_a_layer(tokens, launches, monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "cute")
    layer, inputs = Experts(*stacks()), routed(tokens)
    layer(*inputs)
    if not HAS_GPU:  # `--fill-cache` has its kernels now.
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        layer(*inputs)
        torch.cuda.synchronize()
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()) == launches


def test_fp8_blocks_come_back_as_they_were_given():
    gate_up, down = Kind("fp8", BLOCK, FP32).stack(2, 512, 136), Kind("fp8", BLOCK, FP32).stack(2, 136, 256)
    layer = pickle.loads(pickle.dumps(Experts(gate_up, down)))
    layer.load_state_dict(layer.state_dict())
    assert_same_weight(gate_up, layer.gate_up.to_quantized())


def test_experts_with_no_gate():
    up, down = (qmm.quantize(torch.randn(E, *shape, device=DEVICE) / 6, "int8") for shape in ((INNER, H), (H, INNER)))
    x, ids, weights = routed(4, dtype=FP32)
    ids = ids.clamp(0, E - 1)
    inner = torch.einsum("tkih,th->tki", qmm.dequantize(up)[ids], x).relu().square()
    expected = torch.einsum("tkhi,tki,tk->th", qmm.dequantize(down)[ids], inner, weights)
    assert (Experts(up, down, activation="relu2")(x, ids, weights) - expected).norm() < 1e-5 * expected.norm()
    with pytest.raises(ValueError, match="need a gate"):
        Experts(up, down, interleaved=True)


def test_bad_arguments_are_named():
    (gate_up, down), layer, (x, ids, weights) = stacks(), build(), routed(4)
    for call, error, message in [
        (lambda: Experts(x, down), TypeError, "gate_up must be a qmm.Quantized"),
        (lambda: Experts(gate_up, down[0]), ValueError, "down must be a stack of experts"),
        (lambda: Experts(down, gate_up), ValueError, r"must have shapes \[E, 2I, H\] and \[E, H, I\]"),
        (lambda: Experts(gate_up, down.to("meta")), ValueError, "on one device"),
        (lambda: Experts(gate_up, down, down_bias=x), ValueError, r"down_bias must have shape \[5, 64\]"),
        (lambda: Experts(gate_up, down, activation="tanh"), ValueError, "activation must be 'silu'"),
        (lambda: Experts(gate_up, down, interleaved="yes"), ValueError, "interleaved must be"),
        (lambda: Experts(gate_up, down, limit=math.nan), ValueError, "limit must be a positive number"),
        (lambda: layer(x[:, :32], ids, weights), ValueError, r"x must have shape \[..., 64\]"),
        (lambda: layer(x, weights, ids), TypeError, "expert_ids must have dtype"),
        (lambda: layer(x, ids[:3], weights[:3]), ValueError, "ids for each token"),
        (lambda: layer(x, ids[:, :0], weights[:, :0]), ValueError, "one or more ids"),
        (lambda: layer(x, ids, weights[:, :1]), ValueError, r"weights must have shape \[4, 3\]"),
    ]:
        with pytest.raises(error, match=message):
            call()
