import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch._dynamo.testing import CompileCounterWithBackend

import qmm
from qmm.nn import Linear
from tests.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    KINDS,
    SPARSE_KINDS,
    Kind,
    activations,
    assert_same_weight,
    assert_within_contract,
)

pytestmark = pytest.mark.usefixtures("reference_without_a_gpu")

EVERYTHING = Kind("int4", 32, FP16, zeros=True, offsets=FP32, global_scale="rows", group_index="uneven")


def weight(seed=0):
    return EVERYTHING.random(72, 100, seed)._replace(act="fp8", act_scale=torch.tensor(0.0123, device=DEVICE))


def layer_of(q):
    return Linear.from_quantized(q, torch.randn(q.shape[0], device=DEVICE))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_from_float_multiplies_by_what_quantize_gives(dtype):
    dense = torch.nn.Linear(200, 96, device=DEVICE, dtype=dtype).eval()
    layer, x = Linear.from_float(dense, "int4", group_size=64, symmetric=False), activations(2, 3, 200, dtype=dtype)
    q = qmm.quantize(dense.weight, "int4", group_size=64, symmetric=False)
    assert_same_weight(q, layer.to_quantized())
    assert_within_contract(layer(x), x, q, bias=dense.bias)
    assert (layer.in_features, layer.out_features, layer.training, layer.weight.dtype) == (200, 96, False, dtype)
    assert layer.bias.data_ptr() != dense.bias.data_ptr() and "format='int4'" in repr(layer)


def test_from_float_prunes():
    dense, x = torch.nn.Linear(200, 96, device=DEVICE, dtype=BF16), activations(3, 200)
    layer, q = Linear.from_float(dense, "nvfp4", sparse=True), qmm.quantize(dense.weight, "nvfp4", sparse=True)
    assert_same_weight(q, layer.to_quantized())
    assert_within_contract(layer(x), x, q, bias=dense.bias)
    assert "sparse=True" in repr(layer)


def test_only_the_packed_form_is_held():
    q = Kind("nvfp4").random(256, 512)
    layer = Linear.from_quantized(q)
    assert sum(buffer.nbytes for buffer in layer.buffers()) == sum(half.nbytes for half in qmm.pack(q))
    assert not any(isinstance(value, torch.Tensor | qmm.Quantized) for value in vars(layer).values())


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.half(),
        lambda layer: layer.to(BF16),
        lambda layer: layer.double().float(),
        lambda layer: layer.type(FP16),
        lambda layer: layer.to(memory_format=torch.channels_last),
        lambda layer: layer.cpu().to(DEVICE, BF16),
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
    ],
)
def test_codes_and_scales_survive(change):
    layer, x = change(layer_of(weight())), activations(3, 100)
    assert_same_weight(weight(), layer.to_quantized())
    assert all(buffer.is_contiguous() for buffer in layer.buffers()) and layer.weight.dtype == layer.bias.dtype
    assert_within_contract(layer(x), x, weight(), bias=layer.bias)


@pytest.mark.parametrize("kind", KINDS + SPARSE_KINDS, ids=str)
def test_a_state_dict_is_what_save_writes_and_load_reads(kind, tmp_path):
    q = kind.random(70, 200)
    model = torch.nn.Sequential(layer_of(q))
    save_file(model.state_dict(), tmp_path / "state.safetensors")
    assert_same_weight(q, qmm.load(tmp_path / "state.safetensors", device=DEVICE)["0.weight"])

    other, bias = kind.random(70, 200, seed=1), torch.randn(70)
    qmm.save(tmp_path / "saved.safetensors", {"0.weight": other, "0.bias": bias})
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    model.load_state_dict(load_file(tmp_path / "saved.safetensors"))
    assert_same_weight(other, model[0].to_quantized())
    assert addresses == [buffer.data_ptr() for buffer in model.buffers()] and torch.equal(model[0].bias.cpu(), bias)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_into_a_model_built_on_the_meta_device(assign):
    def build(device):
        with torch.device(device):
            model = torch.nn.Sequential(torch.nn.Linear(100, 72))
            qmm.nn.quantize_model(model, "nvfp4")
            return model

    source, model, file, x = build(DEVICE), build("meta"), io.BytesIO(), activations(3, 100)
    assert model.state_dict().keys() == source.state_dict().keys() and model(x.to("meta")).shape == (3, 72)
    torch.save(source.state_dict(), file)
    file.seek(0)
    (model if assign else model.to_empty(device=DEVICE)).load_state_dict(torch.load(file), assign=assign)
    assert torch.equal(model(x), source(x))


@pytest.mark.parametrize("made_inside", [False, True])
@pytest.mark.parametrize("loaded_inside", [False, True])
def test_inference_mode(made_inside, loaded_inside):
    with torch.inference_mode(made_inside):
        layer, x = Linear(weight()), activations(3, 100)
    with torch.inference_mode(loaded_inside):
        layer.load_state_dict(Linear(weight(1)).state_dict())
        assert_within_contract(layer(x), x, weight(1))


def test_a_state_dict_that_does_not_fit_changes_nothing():
    layer = Linear(weight())
    good, other_kind = Linear(weight(1)).state_dict(), Linear(Kind("nvfp4").random(72, 100)).state_dict()
    for state, message in [
        (other_kind, "of one kind, got format 'nvfp4' and 'int4'.*assign=True"),
        (Linear(EVERYTHING.random(8, 100)).state_dict(), r"must have shape \[72, 100\], got \[8, 100\]"),
        ({"weight": torch.ones(72, 100)}, "weight must be quantized, got a plain tensor"),
        ({name: part for name, part in good.items() if "zeros" not in name}, "weight: zeros is missing"),
        ({}, "Missing key.*weight_qmm_codes"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
        assert_same_weight(weight(), layer.to_quantized())
    assert layer.load_state_dict(good | {"extra": torch.ones(1)}, strict=False) == ([], ["extra"])
    layer.load_state_dict(dict(other_kind), assign=True)
    assert layer.to_quantized().format == "nvfp4"
    with pytest.raises(RuntimeError, match="meta device; pass assign=True"):
        layer.to("meta").load_state_dict(other_kind)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_autocast(dtype):
    q, x = Kind("int4").random(72, 256), activations(3, 256, dtype=FP32).requires_grad_()
    layer = layer_of(q)
    with torch.autocast(DEVICE.type, dtype):
        y = layer(x)
    assert y.dtype == dtype and torch.equal(y, layer(x.to(dtype)))
    y.sum().backward()
    expected = qmm.dequantize(q).sum(0)
    assert x.grad.dtype == FP32 and (x.grad[0] - expected).norm() < 2**-7 * expected.norm()
    assert layer.bias.grad.tolist() == [3] * 72


def test_one_compiled_graph_serves_every_batch_and_sees_a_reload():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = layer_of(weight())

        def forward(self, x):
            return self.proj(x.to(self.proj.weight.dtype)).relu()

    torch._dynamo.reset()
    block, counter = Block().to(BF16), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
    for m in (2, 4, 17):
        x = activations(m, 100, dtype=FP32)
        block.proj.load_state_dict(layer_of(weight(m)).state_dict())
        with torch.autocast(DEVICE.type, FP16):
            assert torch.equal(compiled(x), block(x))
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_a_cuda_graph_sees_new_inputs_and_a_reload():
    weights, x = [Kind("int4").random(128, 256, seed) for seed in (0, 1)], activations(1, 256)
    layer, graph = Linear(weights[0]), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    layer.load_state_dict(Linear(weights[1]).state_dict())
    graph.replay()
    assert_within_contract(y, x, weights[1])


def test_a_low_rank_adapter_trains_through_frozen_layers():
    first, second = (Linear(qmm.quantize(activations(64, 64) / 8, "int4")) for _ in range(2))
    before, x = first.to_quantized(), activations(32, 64, dtype=FP32)
    down, up = (torch.randn(4, 64, device=DEVICE) / 8).requires_grad_(), x.new_zeros(64, 4, requires_grad=True)
    target = second(first(x) + x[:, :1])
    optimizer, losses = torch.optim.Adam([down, up], lr=0.05), []
    for _ in range(40):
        optimizer.zero_grad()
        loss = F.mse_loss(second(first(x) + x @ down.T @ up.T), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.1 * losses[0]
    assert_same_weight(before, first.to_quantized())


def test_the_weight_cannot_be_misread_or_written_in_vain():
    layer = Linear(weight())
    assert (layer.weight.shape, layer.weight.device.type) == ((72, 100), DEVICE.type)
    with pytest.raises(TypeError, match=r"packed .* linear\(\)"):
        F.linear(activations(1, 100), layer.weight)
    with pytest.raises(AttributeError, match=r"packed .* \.data"):
        layer.weight.data += 1


def test_bad_arguments_are_named():
    stack = qmm.quantize(torch.ones(2, 8, 32), "int4")
    for call, error, message in [
        (lambda: Linear.from_quantized(torch.ones(2, 2)), TypeError, "q must be a qmm.Quantized"),
        (lambda: Linear.from_quantized(stack), ValueError, "a stack of experts"),
        (lambda: Linear.from_quantized(weight(), activations(3)), ValueError, r"bias must have shape \[72\]"),
        (lambda: Linear.from_quantized(weight(), act="int4"), ValueError, "act must be"),
        (lambda: Linear.from_float(torch.nn.ReLU(), "int4"), TypeError, "linear must be a torch.nn.Linear"),
        (lambda: Linear.from_float(Linear(weight()), "int4"), TypeError, "float weight"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("kind", [KINDS[0], KINDS[12], SPARSE_KINDS[0]], ids=str)
def test_a_pickle_holds_the_portable_form(kind, zipped):
    q, file = kind.random(70, 200), io.BytesIO()
    layer = layer_of(q)
    layer.register_buffer("extra", torch.ones(1))
    torch.save(layer, file, _use_new_zipfile_serialization=zipped)
    assert b"_words" not in file.getvalue() and b"codes" in file.getvalue()
    for use in (repr, copy.deepcopy, torch.nn.Module.half, torch.nn.Module.state_dict, lambda x: x.weight):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
        use(loaded)
        assert_same_weight(loaded.to_quantized(), q.to("cpu"))
        assert loaded.extra == 1 and dict(loaded.named_buffers()).keys() == dict(layer.named_buffers()).keys()


def test_a_layer_on_the_meta_device_pickles_and_a_shallow_copy_shares_its_weight():
    layer = layer_of(weight())
    assert copy.copy(layer)._words is layer._words is not copy.deepcopy(layer)._words
    assert pickle.loads(pickle.dumps(layer.to("meta"))).weight.device.type == "meta"
