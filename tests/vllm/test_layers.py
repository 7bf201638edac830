"""Every scheme through vLLM's own config, model, layer and loader classes."""

import copy
import pickle

import pytest
import torch
import vllm
from vllm.config import LoRAConfig
from vllm.utils.torch_utils import set_default_torch_dtype

import qmm
from bench.checkpoints import SCHEMES
from qmm.backends import numerics
from qmm.backends.base import Target
from qmm.cli import main
from qmm.startup.checkpoints import layer_specs
from qmm.tensors import halves
from qmm.vllm.linear import LinearMethod
from qmm.vllm.shapes import Served
from tests.support import BF16, TINY_LLAMA
from tests.vllm.support import (
    IS_OLD,
    LAYERS,
    RELOAD_MODES,
    addresses,
    as_rank,
    edit_config,
    edit_tensors,
    engine_config,
    kernel_kind,
    load,
    reload_from,
)

SWIGLU = qmm.Epilogue("silu", gated=True)
# The newest vLLM refuses other tools' activation order itself.
SERVED = [name for name in SCHEMES if IS_OLD or name not in ("gptq-act-order", "ct-int4-act-order")]


def held(layer):
    return qmm.unpack(*layer.quant_method.weights[0].packed(layer))


def assert_holds(model, weights, rank=0, ranks=1):
    for name, parts in LAYERS.items():
        layer, dim = model.model.layers[0].get_submodule(name), int(len(parts) == 1)
        wanted = torch.cat([qmm.dequantize(weights[part]).chunk(ranks, dim)[rank] for part in parts])
        q, first = held(layer), weights[parts[0]]
        epilogue = SWIGLU if name == "mlp.gate_up_proj" and first.group_size != (128, 128) else None
        wanted = halves.alternate(wanted, -2) if epilogue else wanted
        torch.testing.assert_close(qmm.dequantize(q), wanted, rtol=2**-22, atol=0)  # a stored divisor is rounded
        assert (q.act, q.sparse) == (first.act if first.act in ("fp8", "int8") else None, first.sparse)
        assert q.act is None or q.act_scale == first.act_scale
        x, bias = torch.randn(3, q.shape[1], dtype=BF16), layer.bias
        assert torch.equal(
            layer.quant_method.apply(layer, x, bias), qmm.reference.matmul(x, q, bias=bias, epilogue=epilogue)
        )


@pytest.mark.parametrize("scheme", SERVED)
def test_each_rank_holds_its_part_of_every_weight(scheme, write):
    folder, weights = write(scheme, num_hidden_layers=1)
    config = engine_config(folder)
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))  # as it reaches a worker
    for rank, ranks in ((0, 1), (0, 2), (1, 2)):
        assert_holds(load(copy.deepcopy(config), rank, ranks), weights, rank, ranks)


@pytest.mark.parametrize("scheme", SERVED)
@pytest.mark.parametrize("ranks", [1, 2])
def test_precompile_foresees_the_layers(scheme, ranks, write):
    folder, _ = write(scheme, num_hidden_layers=1, num_key_value_heads=1 if scheme == "gptq" else 4)
    methods = [(x, x.quant_method) for x in load(engine_config(folder), ranks - 1, ranks).modules() if is_taken(x)]
    checkpoint, cpu = qmm.load(folder), Target("cpu")
    served = Served(layer_specs(checkpoint), checkpoint.config, scheme.startswith("qmm"), BF16, cpu, ranks)
    real = [(method.weights[0].packed(layer)[0]._spec, method.epilogue) for layer, method in methods]
    with_adapters = [(spec, qmm.Epilogue()) for spec, _ in real]
    foreseen = {(kernel_kind(spec), epilogue) for spec, epilogue in served.linear_layers()}
    assert len(real) == 4 and foreseen == {(kernel_kind(spec), epilogue) for spec, epilogue in real + with_adapters}
    assert [method.weights[0].spec(cpu) for _, method in methods] == [spec for spec, _ in real]


def is_taken(layer):
    return isinstance(getattr(layer, "quant_method", None), LinearMethod)


@pytest.mark.parametrize("mode", RELOAD_MODES)
@pytest.mark.parametrize("scheme", ["gptq", "awq", "ct-int4", "ct-nvfp4", "modelopt-fp8", "fp8-blocks", "qmm-nvfp4"])
def test_reloading_keeps_every_address(scheme, mode, write, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    config = engine_config(write(scheme)[0])
    model = load(config)
    before = addresses(model)
    for seed in (1, 2):
        folder, weights = write(scheme, seed)
        reload_from(folder, config, model, mode)
        assert_holds(model, weights)
        assert before and before == addresses(model)


def test_a_layer_keeps_one_copy_of_its_weight(write):
    layer = load(engine_config(write("ct-nvfp4")[0])).model.layers[0].mlp.gate_up_proj
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in layer.parameters()}
    assert sum(storages.values()) < 1.2 * 1024 * 256 * (1 / 2 + 1 / 16)
    assert layer.weight_packed.numel() == layer.weight_scale.numel() == 0


def test_it_says_what_it_took(write, log):
    load(engine_config(write("ct-nvfp4")[0]))
    assert log()[0] == "qmm applies LlamaMLP's SwiGLU in its product."
    assert log()[1].startswith("qmm multiplies 8 linear layers (8 nvfp4 with 16-bit activations)")
    assert log()[2].startswith("qmm passes over its cute backend: it needs a GPU")


@pytest.mark.parametrize(
    ("scheme", "model_type", "obstacle", "said"),
    [
        ("ct-int4", "Llama", None, "applies LlamaMLP's SwiGLU"),
        ("awq", "Qwen2", None, "applies Qwen2MLP's SwiGLU"),
        ("ct-nvfp4", "Qwen3", None, "MLP's SwiGLU in its product"),
        ("ct-int4", "Llama", "adapters", "SwiGLU to vLLM: an adapter's update"),
        ("ct-int4", "Llama", "bias", "SwiGLU to vLLM: the product has a bias"),
        ("modelopt-fp8-blocks", "Llama", None, "SwiGLU to vLLM: interleaving gate and up"),
    ],
)
def test_an_mlp_gives_the_same_whoever_applies_its_swiglu(scheme, model_type, obstacle, said, write, log):
    family = {"architectures": [f"{model_type}ForCausalLM"], "model_type": model_type.lower(), "attention_bias": False}
    folder, weights = write(scheme, num_hidden_layers=1, mlp_bias=obstacle == "bias", **family)
    config = engine_config(folder)
    config.lora_config = LoRAConfig() if obstacle == "adapters" else None
    mlp, x = load(config).model.layers[0].mlp, torch.randn(3, 256, dtype=BF16)
    if obstacle == "bias":
        mlp.gate_up_proj.bias.data.zero_(), mlp.down_proj.bias.data.zero_()
    gate, up, down = (qmm.dequantize(weights[f"mlp.{name}_proj"]) for name in ("gate", "up", "down"))
    wanted = (torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T
    assert (mlp(x) - wanted).norm() < 2**-7 * wanted.norm()
    assert said in log()[0] and ("SiluAndMul" in repr(mlp)) == ("to vLLM" in said)


def test_an_mlp_of_unknown_class_keeps_its_activation(write):
    from vllm.model_executor.models.llama import LlamaMLP

    class Scaled(LlamaMLP):
        """A subclass may do anything between the product and the activation."""

    config = engine_config(write("ct-int4", num_hidden_layers=1)[0])
    with as_rank(config), set_default_torch_dtype(BF16):
        known, unknown = (x(256, 512, "silu", config.quant_config, prefix="mlp") for x in (LlamaMLP, Scaled))
    assert known.gate_up_proj.quant_method.epilogue == SWIGLU != unknown.gate_up_proj.quant_method.epilogue
    assert type(unknown.act_fn).__name__ == "SiluAndMul"


def first_method(config):
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    with as_rank(config), pytest.MonkeyPatch.context() as patch:  # vLLM's own kernels need a GPU
        patch.setattr("vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors"
                      ".CompressedTensorsLinearMethod.create_weights", lambda *_, **__: None)  # fmt: skip
        options = {"params_dtype": config.model_config.dtype, "quant_config": config.quant_config}
        return ColumnParallelLinear(256, 256, prefix="model.layers.0.mlp.up_proj", **options).quant_method


@pytest.mark.parametrize(
    ("scheme", "part", "change", "reason"),
    [
        ("ct-int4", "weights", {"num_bits": 3}, "num_bits must be 4 or 8 for qmm to read it, got 3"),
        ("ct-int8-int8", "input_activations", {"symmetric": False}, "input_activations are asymmetric"),
        ("ct-fp8-blocks", "weights", {"block_structure": [64, 128]}, "block_structure must be [128, 128]"),
    ],
)
def test_a_scheme_that_it_cannot_serve_is_left_with_the_reason(scheme, part, change, reason, write, log):
    folder, _ = write(scheme, num_hidden_layers=1)
    edit_config(folder, lambda config: config["config_groups"]["group_0"][part].update(change))
    assert type(first_method(engine_config(folder))).__name__ == "CompressedTensorsLinearMethod"
    (line,) = log()
    assert line.startswith("qmm leaves ColumnParallelLinear layers to vLLM") and reason in line


def test_an_engine_that_it_cannot_serve_is_left_with_the_reason(write, log):
    folder, _ = write("ct-int4", num_hidden_layers=1)
    assert isinstance(first_method(engine_config(folder)), LinearMethod)
    assert not isinstance(first_method(engine_config(folder, dtype="float32")), LinearMethod)
    config = engine_config(folder)
    config.offload_config.uva.cpu_offload_gb = 1
    assert not isinstance(first_method(config), LinearMethod)
    assert [word in line for word, line in zip(("float32", "offloaded"), log(), strict=True)] == [True] * 2


@pytest.mark.parametrize("switch", ["0", "1"])
def test_batch_invariance_follows_vllms_switch(switch, write, monkeypatch):
    config = engine_config(write("ct-int4", num_hidden_layers=1)[0])
    monkeypatch.setenv("QMM_BATCH_INVARIANT", "0")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", switch)
    assert isinstance(first_method(config), LinearMethod) and numerics.is_invariant(None) == (switch == "1")


def test_another_method_is_left_whole(write, log):
    folder, _ = write("ct-int4", num_hidden_layers=1)
    edit_config(folder, lambda config: config.update(quant_method="mxfp4"))
    assert engine_config(folder).model_config.quantization == "mxfp4"
    assert log() == ["qmm leaves every layer to vLLM: qmm does not read the quantization method 'mxfp4'."]


def test_it_acts_only_when_asked_and_never_shares_a_compiled_graph(write, log):
    def key(config):
        return config.compute_hash() if IS_OLD else config.compile_factors()

    folder, _ = write("ct-int4", num_hidden_layers=1)
    before, ours, after = (engine_config(folder, quantization=name) for name in (None, "qmm", None))
    assert not isinstance(first_method(after), LinearMethod) and not log()
    assert key(before) == key(after) != key(ours)


def test_an_unsupported_release_gets_a_sentence_only_when_asked(write, monkeypatch):
    folder, _ = write("ct-int4", num_hidden_layers=1)
    monkeypatch.setattr(vllm, "__version__", "0.31.0")
    assert engine_config(folder, quantization=None).model_config.quantization == "compressed-tensors"
    with pytest.raises(ValueError, match=r"needs vLLM 0\.26 or 0\.36, got 0\.31\.0"):
        engine_config(folder)


@pytest.mark.parametrize(
    ("scheme", "spoil", "message"),
    [
        ("ct-int4", lambda x: x.pop("self_attn.k_proj.weight_scale"), "qkv_proj: scales must be finite"),
        ("modelopt-nvfp4", lambda x: x.pop("mlp.up_proj.weight_scale_2"), "gate_up_proj: global_scale must be finite"),
        ("gptq", lambda x: x["mlp.down_proj.qzeros"][0, :1].add_(1), "sym is true, but the zero points differ"),
        ("qmm-int4-act-order", lambda x: x["mlp.up_proj.weight_qmm_group_index"].fill_(0), "one activation order"),
    ],
)
def test_a_weight_is_refused_and_not_misread(scheme, spoil, message, write):
    folder, _ = write(scheme, num_hidden_layers=1)
    edit_tensors(folder, spoil)
    with pytest.raises(ValueError, match=message):
        load(engine_config(folder))


@pytest.mark.parametrize("scheme", ["ct-nvfp4", "fp8-static", "gptq", "qmm-int4"])
def test_dummy_weights_load(scheme, write):
    layer = load(engine_config(write(scheme)[0], load_format="dummy")).model.layers[0].mlp.down_proj
    assert layer(torch.ones(1, 512, dtype=BF16))[0].isfinite().all()


@pytest.fixture
def floats(tmp_path):
    import transformers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY_LLAMA))
    model.bfloat16().save_pretrained(tmp_path / "floats")
    return tmp_path / "floats"


def test_a_float_checkpoint_is_told_to_quantize(floats):
    with pytest.raises(ValueError, match=r"needs a checkpoint with a quantization_config .* `qmm quantize` makes one"):
        engine_config(floats)


def test_what_qmm_quantize_writes_loads_with_its_head_and_its_skipped_layers(floats, tmp_path):
    options = ["--format", "nvfp4", "--quantize-head", "--skip", "down_proj"]
    assert main(["quantize", str(floats), *options, "-o", str(tmp_path / "out")]) == 0
    head = qmm.dequantize(qmm.load(tmp_path / "out")["lm_head.weight"])
    for rank in range(2):
        model = load(engine_config(tmp_path / "out"), rank, 2)
        assert is_taken(model.model.layers[1].mlp.gate_up_proj) and not is_taken(model.model.layers[1].mlp.down_proj)
        wanted = torch.nn.functional.pad(head, (0, 0, 0, 12)).chunk(2)[rank]  # vLLM pads the vocabulary
        assert torch.equal(qmm.dequantize(held(model.lm_head)), wanted)


def test_parts_that_vllm_fuses_must_be_quantized_alike(floats, tmp_path):
    assert main(["quantize", str(floats), "--format", "int4", "--skip", "k_proj", "-o", str(tmp_path / "out")]) == 0
    with pytest.raises(qmm.UnsupportedError, match="must be quantized alike, since vLLM fuses them into qkv_proj"):
        load(engine_config(tmp_path / "out"))
