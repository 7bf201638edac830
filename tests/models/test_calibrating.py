import copy
import warnings

import pytest
import torch

import qmm
from qmm.models import statistics
from qmm.nn import Linear, quantize_model
from qmm.nn.recipe import Recipes
from tests.support import assert_same_weight
from tests.transformers.support import tiny

pytestmark = pytest.mark.usefixtures("on_the_reference")


@pytest.fixture
def hessians(monkeypatch):
    """The Hessian that each weight is quantized with, by its key."""
    seen, quantize = {}, Recipes.quantize

    def watched(self, key, w, hessian=None):
        seen[key] = hessian
        return quantize(self, key, w, hessian)

    monkeypatch.setattr(Recipes, "quantize", watched)
    return seen


def inputs_of(model, names, samples):
    found = {name: [] for name in names}
    layers = {model.get_submodule(name): name for name in names}
    with torch.no_grad(), statistics.watching(layers, lambda layer, inputs: found[layers[layer]].append(inputs[0])):
        for sample in samples:
            model(sample)
    return {name: torch.cat([x.flatten(0, -2) for x in each]) for name, each in found.items()}


GEMMA = {"head_dim": 32, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHARED_KEYS = {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8}


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {}),
        ("gemma4_text", GEMMA | SHARED_KEYS | {"num_hidden_layers": 4, "global_head_dim": 32}),
        ("bloom", {}),
        ("gpt2", {}),
    ],
)
def test_each_layer_is_calibrated_on_what_it_gets_in_the_quantized_model(model_type, fields, hessians):
    model, samples = tiny(model_type, tie_word_embeddings=False, **fields).float(), torch.randint(1, 96, (3, 1, 12))
    skip = ["per_layer_model_projection"] * (model_type == "gemma4_text")  # It runs before the blocks, but goes last.
    names = quantize_model(model, "int4", calibration=iter(samples), quantize_head=True, skip=skip).quantized
    assert "lm_head" in names and len(names) > 4
    for name, x in inputs_of(model, names, samples).items():
        assert (hessians[f"{name}.weight"] - x.T @ x).norm() < 1e-4 * (x.T @ x).norm(), name


@torch.no_grad()
def test_calibration_brings_the_outputs_closer_and_layers_share_statistics(hessians):
    dense, samples = tiny().float().train(), torch.randint(1, 12, (8, 32))
    plain, calibrated = copy.deepcopy(dense), copy.deepcopy(dense)
    assert quantize_model(plain, "int4") == quantize_model(calibrated, "int4", calibration=samples)
    assert all(module.training and not module._forward_pre_hooks for module in calibrated.modules())
    q, k, v = (hessians[f"model.layers.1.self_attn.{name}_proj.weight"] for name in "qkv")
    assert q is k is v
    unseen = torch.randint(1, 12, (4, 32))
    errors = [(model(unseen).logits - dense(unseen).logits).norm() for model in (plain, calibrated)]
    assert errors[1] < 0.7 * errors[0]


def test_padding_is_left_out(hessians):
    model, ids = tiny(num_hidden_layers=1).float(), torch.randint(1, 96, (1, 10))
    mask = (torch.arange(10) < 6).long()[None]
    quantize_model(copy.deepcopy(model), "int4", calibration=[ids[:, :6]])
    unpadded = dict(hessians)
    quantize_model(model, "int4", calibration=[{"input_ids": ids, "attention_mask": mask}])
    torch.testing.assert_close(hessians, unpadded, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_each_expert_is_calibrated_on_its_own_tokens(model_type, hessians):
    fields = {"num_local_experts": 12, "num_experts_per_tok": 2, "intermediate_size": 64, "head_dim": 32}
    model = tiny(model_type, num_hidden_layers=1, **fields).float()
    name, seen, ids = "model.layers.0.mlp.experts", [], torch.randint(1, 96, (1, 5))
    experts = copy.deepcopy(model.get_submodule(name))
    quantize_model(model, "int4", calibration=[ids])
    with torch.no_grad(), statistics.watching([model.get_submodule(name)], lambda _, inputs: seen.extend(inputs)):
        model(ids)
    x, chosen, weights = seen
    down = statistics.as_weight(experts, experts.down_proj).detach()
    experts.config._experts_implementation = "eager"
    if experts.has_bias:
        experts.down_proj_bias.data.zero_()
    for expert in range(12):  # Ten slots leave some idle.
        share = weights * (chosen == expert)
        taken, y = x * share.sum(1, keepdim=True), experts(x, chosen, share).detach()
        torch.testing.assert_close(hessians[f"{name}.gate_up_proj"][expert], taken.T @ taken, rtol=1e-3, atol=1e-4)
        moments = down[expert] @ hessians[f"{name}.down_proj"][expert] @ down[expert].T
        torch.testing.assert_close(moments, y.T @ y, rtol=1e-3, atol=1e-4)


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.later, self.twice, self.idle = (torch.nn.Linear(32, 32) for _ in range(5))
        self.alias, self.dropout = self.twice, torch.nn.Dropout()

    def forward(self, x):
        x = self.dropout(x).clone()
        y = self.left(x) + self.right(x)
        return self.twice(self.alias(y + self.later(x.mul_(2))))


def test_any_module_can_be_calibrated(hessians):
    model, samples = Branches(), [torch.randn(2, 9, 32), torch.randn(5, 32)]
    x = inputs_of(copy.deepcopy(model).eval(), ["twice"], samples)["twice"]
    with pytest.warns(UserWarning, match="never ran idle"):
        report = quantize_model(model, "int4", calibration=[samples[0], {"x": samples[1]}])
    assert len(report.quantized) == 6 and isinstance(model.idle, Linear) and model.alias is model.twice
    assert hessians["left.weight"] is hessians["right.weight"] and hessians["idle.weight"] is None
    torch.testing.assert_close(hessians["later.weight"], 4 * hessians["left.weight"])
    torch.testing.assert_close(hessians["twice.weight"], x.T @ x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "got an empty one"),
        ({"calibration": "some text"}, "got str"),
        ({"calibration": {"x": torch.ones(1, 32)}}, "got dict"),
        ({"calibration": [torch.ones(1, 32), (1, 2)]}, r"got tuple as calibration\[1\]"),
        ({"calibration": [torch.ones(1, 32), torch.full((1, 32), torch.nan)]}, r"left on calibration\[1\] must be fin"),
        ({"overrides": ["left"]}, "overrides must be a mapping"),
        ({"overrides": {"lfet": "int8"}}, "'lfet', which fits none"),
        ({"overrides": {"left": "int8"}, "skip": ["left"]}, "'left', which fits none"),
        ({"overrides": {"right": "int3"}}, r"overrides\['right'\]: format must be"),
        ({"overrides": {"right": {"groupsize": 32}}}, "each option must be"),
    ],
)
def test_bad_input_changes_nothing(options, message):
    model = Branches()
    with pytest.raises((ValueError, TypeError), match=message), warnings.catch_warnings(action="error"):
        quantize_model(model, "int4", **options)
    assert not any(isinstance(module, Linear) or module._forward_pre_hooks for module in model.modules())
    assert model.training


def test_the_first_override_that_fits_counts():
    model = Branches()
    overrides = {"left": "nvfp4", "l*": {"group_size": 16}, "right": {"format": "int8", "act": "int8"}}
    wanted = {
        "left": ("nvfp4", {}),
        "later": ("int4", {"group_size": 16, "symmetric": False}),
        "right": ("int8", {"symmetric": False, "act": "int8"}),
        "idle": ("int4", {"group_size": 32, "symmetric": False}),
    }
    expected = {name: qmm.quantize(getattr(model, name).weight, x[0], **x[1]) for name, x in wanted.items()}
    quantize_model(model, "int4", group_size=32, symmetric=False, overrides=overrides)
    for name, q in expected.items():
        assert_same_weight(q, getattr(model, name).to_quantized())


def test_presorted_experts_are_calibrated_on_their_own_rows(hessians):
    model = tiny("llama4_text", num_hidden_layers=1, num_local_experts=3, intermediate_size_mlp=64, head_dim=32).float()
    name, ids = "model.layers.0.feed_forward.experts", torch.randint(1, 96, (1, 9))
    quantize_model(model, "int4", calibration=[ids])
    x = inputs_of(model, [name], [ids])[name].view(3, 9, -1)
    torch.testing.assert_close(hessians[f"{name}.gate_up_proj"], x.mT @ x, rtol=1e-3, atol=1e-4)
