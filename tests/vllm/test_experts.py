"""Layers of experts through vLLM's own config, model, layer and loader classes."""

import copy
import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from vllm.config import LoRAConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import fused_moe

import qmm
from bench.checkpoints import SCHEMES
from qmm.backends.base import Target
from qmm.checkpoints.bits import pack_bits
from qmm.startup.checkpoints import layer_specs
from qmm.tensors import halves
from qmm.vllm.experts import ExpertsMethod
from qmm.vllm.shapes import Served
from tests.cli.exports import export, quantized, values
from tests.support import BF16, TINY_LLAMA
from tests.transformers.support import tiny
from tests.vllm.support import (
    RELOAD_MODES,
    TINY_MIXTURE,
    addresses,
    as_rank,
    edit_tensors,
    engine_config,
    kernel_kind,
    load,
    reload_from,
)

SERVED = [x for x in SCHEMES if not x.startswith("qmm") and "act-order" not in x and x != "modelopt-mxfp8"]
IDS = torch.tensor([[0, 1], [2, 0], [1, 2], [2, -1]], dtype=torch.int32)  # vLLM gives padding the id -1.
WEIGHTS = torch.tensor([[0.7, 0.3], [0.6, 0.4], [0.5, 0.5], [0.9, 0.1]])


@pytest.fixture
def write_mixture(write):
    return lambda scheme, seed=0, **changes: write(scheme, seed, num_hidden_layers=1, **TINY_MIXTURE | changes)


def experts_of(model):
    (layer,) = (x for x in model.modules() if isinstance(getattr(x, "quant_method", None), ExpertsMethod))
    return layer


def held(layer):
    return [qmm.unpack(*weight.packed(layer)) for weight in layer.quant_method.weights]


def stacks(weights):
    """Gate, up and down, as [E, N, K] floats."""
    roles = ("gate_proj", "up_proj", "down_proj")
    return [torch.stack([qmm.dequantize(weights[f"mlp.experts.{e}.{role}"]) for e in range(3)]) for role in roles]


def assert_holds(layer, gate, up, down):
    wanted = halves.alternate(torch.cat((gate, up), 1), -2), down
    found = tuple(map(qmm.dequantize, held(layer)))
    torch.testing.assert_close(found, wanted, rtol=2**-22, atol=0)  # A stored divisor is rounded.


def assert_sums(layers, expert, tolerance=2**-7):
    """`expert(e, x)` is one expert's result, and the layers are those of all ranks."""
    x = torch.randn(len(IDS), 256, generator=torch.Generator().manual_seed(0)).to(BF16)
    found = sum(layer.forward_modular(x, WEIGHTS, IDS).float() for layer in layers)
    wanted = sum((WEIGHTS * (e == IDS)).sum(1, keepdim=True) * expert(e, x.float()) for e in range(3))
    assert ((found - wanted).norm(dim=1) < tolerance * wanted.norm(dim=1)).all()


def swiglu(gate, up, down):
    return lambda e, x: (F.silu(x @ gate[e].T) * (x @ up[e].T)) @ down[e].T


def ranks_of(config, ranks, expert_parallel=False):
    """Each rank's layer, once `qmm precompile` is seen to foresee it."""
    config.parallel_config.enable_expert_parallel = expert_parallel
    layers = [experts_of(load(copy.deepcopy(config), rank, ranks)) for rank in range(ranks)]
    checkpoint, cpu = qmm.load(config.model_config.model), Target("cpu")
    served = Served(layer_specs(checkpoint), checkpoint.config, False, BF16, cpu, ranks, expert_parallel)
    real = set()
    for layer in layers:
        method = layer.quant_method
        specs = [weight.packed(layer)[0]._spec for weight in method.weights]
        assert specs == [weight.spec(cpu) for weight in method.weights]
        real.add((*map(kernel_kind, specs), method.mixture.epilogue, method.mixture.top_k))
    assert real == {(*map(kernel_kind, specs), x.epilogue, x.top_k) for *specs, x in served.expert_layers()}
    return layers


@pytest.mark.parametrize("scheme", SERVED)
def test_each_rank_holds_its_part_of_every_expert(scheme, write_mixture):
    folder, weights = write_mixture(scheme)
    (gate, up, down), first = stacks(weights), weights["mlp.experts.0.gate_proj"]
    layers, act = ranks_of(engine_config(folder), 2), first.act if first.act in ("fp8", "int8") else None
    for layer, *parts in zip(layers, gate.chunk(2, 1), up.chunk(2, 1), down.chunk(2, 2), strict=True):
        assert_holds(layer, *parts)
        assert all(q.act == act and (act is None or q.act_scale == first.act_scale) for q in held(layer))
    if act is None or first.act_scale is None:  # The checkpoint's own scale is too coarse to tell much.
        assert_sums(layers, swiglu(gate, up, down), 2**-7 if act is None else 2**-3)


@pytest.mark.parametrize("scheme", ["ct-int4", "awq", "modelopt-nvfp4"])
def test_an_expert_on_another_rank_adds_nothing(scheme, write_mixture, log):
    folder, weights = write_mixture(scheme)
    layers = ranks_of(engine_config(folder), 2, expert_parallel=True)
    for layer, own in zip(layers, (slice(0, 2), slice(2, 3)), strict=True):
        assert_holds(layer, *(stack[own] for stack in stacks(weights)))
    assert_sums(layers, swiglu(*stacks(weights)))
    assert " activations) and 1 layer of experts (1 " in log()[0]


@pytest.mark.parametrize("scheme", ["ct-int4", "gptq"])
def test_ranks_may_cut_a_group_in_two(scheme, write_mixture):
    folder, weights = write_mixture(scheme, moe_intermediate_size=384)
    layers = ranks_of(engine_config(folder), 2)
    assert [q.group_size for q in held(layers[1])] == [128, 64]
    assert_sums(layers, swiglu(*stacks(weights)))


@pytest.mark.parametrize("implementation", ["vllm", "transformers"])
def test_vllms_router_drives_the_layer(implementation, write_mixture):
    folder, weights = write_mixture("ct-int4")
    config, expert = engine_config(folder, model_impl=implementation), swiglu(*stacks(weights))
    mlp, x = load(config).model.layers[0].mlp, torch.randn(5, 256, dtype=BF16)
    with as_rank(config), set_forward_context(None, config):
        found = mlp(x if implementation == "vllm" else x[None])
    assert experts_of(mlp)
    router = qmm.load(folder)["model.layers.0.mlp.gate.weight"]
    chosen, ids = F.linear(x, router).float().softmax(-1).topk(2)
    shares = torch.zeros(5, 3).scatter(1, ids, chosen / chosen.sum(1, keepdim=True))
    wanted = sum(shares[:, e, None] * expert(e, x.float()) for e in range(3))
    assert (found - wanted).norm() < 2**-7 * wanted.norm()


def write_gpt_oss(folder, seed=0):
    """A layer of three experts, of five groups each, in OpenAI's layout. It returns one expert's function."""
    generator, tensors, floats = torch.Generator().manual_seed(seed), {}, []
    for name, n, k in (("gate_up_proj", 320, 256), ("down_proj", 256, 160)):
        q = qmm.quantize(torch.randn(3, n, k, generator=generator) / 4, "mxfp4", method="absmax")
        bias = torch.randn(3, n, generator=generator).to(BF16)
        parts = {"blocks": pack_bits(q.codes, 4).view(3, n, -1, 16), "scales": q.scales, "bias": bias}
        tensors |= {f"model.layers.0.mlp.experts.{name}_{part}": x for part, x in parts.items()}
        floats.append((qmm.dequantize(q), bias.float()))
    config = TINY_LLAMA | {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "hidden_act": "silu"}
    config |= {"num_hidden_layers": 1, "intermediate_size": 160, "num_local_experts": 3, "num_experts_per_tok": 2}
    config |= {"num_attention_heads": 6, "num_key_value_heads": 6, "vocab_size": 384}  # for two ranks or three
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    save_file(tensors, folder / "model.safetensors")

    def expert(e, x):
        both = F.linear(x, *(part[e] for part in floats[0]))
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        return F.linear(gate * torch.sigmoid(1.702 * gate) * (up + 1), *(part[e] for part in floats[1]))

    return expert


@pytest.mark.parametrize(
    ("ranks", "expert_parallel", "widths"), [(1, False, [160]), (2, False, [96, 64]), (3, True, [160] * 3)]
)
def test_gpt_oss_keeps_its_gate_and_adds_each_bias_once(ranks, expert_parallel, widths, tmp_path):
    expert = write_gpt_oss(tmp_path / "model")
    layers = ranks_of(engine_config(tmp_path / "model"), ranks, expert_parallel)
    assert [held(layer)[1].shape[2] for layer in layers] == widths
    assert_sums(layers, expert)


@pytest.mark.parametrize("mode", RELOAD_MODES)
@pytest.mark.parametrize("scheme", ["gptq", "ct-nvfp4", "fp8-blocks", "gpt-oss"])
def test_reloading_keeps_every_address(scheme, mode, write_mixture, tmp_path, monkeypatch):
    def checkpoint(seed):
        if scheme == "gpt-oss":
            return tmp_path / str(seed), write_gpt_oss(tmp_path / str(seed), seed)
        folder, weights = write_mixture(scheme, seed)
        return folder, swiglu(*stacks(weights))

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    configs = [config := engine_config(checkpoint(0)[0]), copy.deepcopy(config)]
    folder, expert = checkpoint(1)
    models = [load(config, rank, 2) for rank, config in enumerate(configs)]
    before = list(map(addresses, models))
    for rank, (config, model) in enumerate(zip(configs, models, strict=True)):
        reload_from(folder, config, model, mode, rank, 2)
    assert_sums(list(map(experts_of, models)), expert, 2**-3 if "fp8" in scheme else 2**-7)
    assert all(before) and before == list(map(addresses, models))


def test_a_layer_keeps_one_copy_of_its_weights(write_mixture):
    layer = experts_of(load(engine_config(write_mixture("ct-nvfp4")[0])))
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in layer.parameters()}
    assert sum(storages.values()) < 1.2 * 3 * 3 * 256 * 256 * (1 / 2 + 1 / 16)


def test_dummy_weights_load(write_mixture):
    layer = experts_of(load(engine_config(write_mixture("fp8-static")[0], load_format="dummy")))
    assert layer.forward_modular(torch.ones(len(IDS), 256, dtype=BF16), WEIGHTS, IDS).isfinite().all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, name: x.pop(name), "mlp.experts: scales must be finite"),
        (lambda x, name: x.update({name: x[name].T.contiguous()}), r"must have shape \[256, 2\], got \[2, 256\]"),
    ],
    ids=["missing", "transposed"],
)
def test_an_expert_is_refused_and_not_misread(spoil, message, write_mixture):
    folder, _ = write_mixture("ct-int4")
    edit_tensors(folder, lambda tensors: spoil(tensors, "mlp.experts.2.up_proj.weight_scale"))
    with pytest.raises(ValueError, match=message):
        load(engine_config(folder))


def test_the_largest_activation_scale_serves_experts_that_calibration_missed(write_mixture):
    def change(tensors):
        del tensors["mlp.experts.0.down_proj.input_scale"]
        tensors["mlp.experts.1.down_proj.input_scale"].fill_(torch.inf)
        tensors["mlp.experts.2.down_proj.input_scale"].fill_(0.5)
        tensors["mlp.experts.1.up_proj.input_scale"].fill_(0.25)

    folder, _ = write_mixture("fp8-static")
    edit_tensors(folder, change)
    assert [q.act_scale for q in held(experts_of(load(engine_config(folder))))] == [0.25, 0.5]


def bare_layer(config, ranks=1, **options):
    """vLLM's own kernels need a GPU, so a layer that is left to them gets a method that does nothing."""
    build = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
    stock = mock.MagicMock(fused_moe.FusedMoEMethodBase, maybe_roundup_sizes=lambda *sizes: sizes[:2])
    sizes = {"num_experts": 3, "top_k": 2, "hidden_size": 256, "intermediate_size": 256, "params_dtype": BF16}
    with (
        as_rank(config, 0, ranks),
        mock.patch.object(type(config.quant_config), "get_quant_method", lambda *_: stock),
        mock.patch.object(fused_moe.config, "current_platform"),  # On a CPU, vLLM 0.26 wants a gate.
    ):
        return build(quant_config=config.quant_config, prefix="model.layers.0.mlp.experts", **sizes | options)


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({"activation": "gelu_tanh"}, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
        ({"swiglu_limit": 0.5}, lambda gate, up: F.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)),
        ({"activation": "relu2_no_mul", "ckpt_names": ("gate_proj", "down_proj", None)}, lambda x, _: x.relu() ** 2),
    ],
    ids=["gelu", "limit", "no-gate"],
)
def test_other_activations(options, function, write_mixture):
    folder, weights = write_mixture("ct-int4")
    layer, (gate, up, down) = bare_layer(engine_config(folder), **options).routed_experts, stacks(weights)
    roles = {"gate_proj": "w1", "down_proj": "w2"} | ({} if "ckpt_names" in options else {"up_proj": "w3"})
    for e, (role, shard) in ((e, pair) for e in range(3) for pair in roles.items()):
        for name, tensor in SCHEMES["ct-int4"].store(weights[f"mlp.experts.{e}.{role}"]).items():
            parameter = getattr(layer, f"{'w2' if shard == 'w2' else 'w13'}_{name}")
            parameter.weight_loader(parameter, tensor, name, shard, e)
    layer.quant_method.process_weights_after_loading(layer)
    assert_sums([layer], lambda e, x: function(x @ gate[e].T, x @ up[e].T) @ down[e].T)


@pytest.mark.parametrize(
    ("scheme", "change", "options", "reason"),
    [
        ("ct-int4", lambda x: setattr(x, "lora_config", LoRAConfig()), {}, "LoRA adapters"),
        ("ct-int4", lambda x: setattr(x.kernel_config, "moe_backend", "marlin"), {}, "--moe-backend asks for marlin"),
        ("ct-int4", lambda x: setattr(x.parallel_config, "enable_eplb", True), {}, "its load balancer"),
        ("ct-int4", lambda x: setattr(x.offload_config.uva, "cpu_offload_gb", 1), {}, "offloaded"),
        ("ct-int4", id, {"apply_router_weight_on_input": True}, "apply to the experts' inputs"),
        ("ct-int4", id, {"has_bias": True}, "biases only from gpt-oss's MXFP4"),
        ("ct-int4", id, {"activation": "swiglustep"}, "their activation, swiglustep"),
        ("ct-int4", id, {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}, "variant of silu"),
        ("ct-fp8-blocks", id, {"ranks": 4}, "needs outputs in multiples of 128, got [64]"),
        (
            "ct-int4",
            lambda x: vars(x.parallel_config).update(
                enable_expert_parallel=True, expert_placement_strategy="round_robin"
            ),
            {"ranks": 2, "use_grouped_topk": True, "num_expert_group": 3, "topk_group": 1},
            "not consecutive",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_it_cannot_serve_is_left_with_the_reason(scheme, change, options, reason, write_mixture, log):
    config = engine_config(write_mixture(scheme)[0])
    change(config)
    assert not isinstance(bare_layer(config, **options).routed_experts.quant_method, ExpertsMethod)
    assert len(log()) == 1 and log()[0].startswith("qmm leaves RoutedExperts layers to vLLM") and reason in log()[0]


def test_experts_in_qmms_own_format_are_served_through_an_export(tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    model = quantized("int4", tiny("mixtral", num_local_experts=3, num_experts_per_tok=2, **sizes), group_size=32)
    assert export(model, tmp_path) == 0
    with pytest.raises(ValueError, match="serve what `qmm export` makes of it"):
        engine_config(tmp_path / "qmm")
    gate_up, down = (values(model)[f"model.layers.0.mlp.experts.{name}.weight"] for name in ("gate_up", "down"))
    assert_holds(experts_of(load(engine_config(tmp_path / "out"))), *gate_up.chunk(2, 1), down)
