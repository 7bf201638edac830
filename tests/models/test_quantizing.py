import weakref

import pytest
import torch
import torch.nn.functional as F

import qmm
from qmm.nn import Linear, quantize_model
from tests.support import DEVICE, assert_same_weight, run_examples


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Awkward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(32, 32)
        self.plain, self.shared, self.peeked, self.hooked, self.broken, self.head = (
            torch.nn.Linear(32, 32) for _ in range(6)
        )
        self.again, self.doubled = torch.nn.Sequential(self.shared), Doubled(32, 32)
        self.inner = torch.nn.ModuleDict({"read": torch.nn.Linear(32, 32)})
        self.attention = torch.nn.MultiheadAttention(32, 2)
        self.experts = torch.nn.ParameterDict({"up": torch.randn(2, 32, 32)})
        self.head.weight = self.embed.weight
        self.hooked.register_forward_hook(lambda module, inputs, y: -y)
        self.broken.weight.data[0, 0] = torch.inf
        torch.nn.init.normal_(self.plain.weight, std=0.2)

    def forward(self, tokens):
        x = self.again(self.shared(self.plain(self.embed(tokens))))
        x = self.doubled(self.hooked(self.peeked(x.to(self.peeked.weight.dtype))))
        return self.head(self._helper(self.attention(x, x, x)[0] + x))

    def _helper(self, x):
        return F.linear(x, self.inner.read.weight)


def test_what_cannot_be_replaced_is_reported_and_the_model_still_runs():
    model, tokens = Awkward().to(DEVICE), torch.arange(8, device=DEVICE)
    expected, bias = model(tokens), model.plain.bias
    report = quantize_model(model, "int8")
    assert report.quantized == ["plain", "shared", "again.0", "peeked"]
    reasons = {
        "embed": "Embedding",
        "hooked": "hooks",
        "broken": "must be finite",
        "head": "tied to embed",
        "doubled": "Doubled",
        "inner.read": "Awkward reads its weight",
        "attention.in_proj_weight": "MultiheadAttention",
        "attention.out_proj": "MultiheadAttention reads its weight",
        "experts.up": "stack of experts",
    }
    assert report.skipped.keys() == reasons.keys()
    assert all(reasons[name] in reason and name in str(report) for name, reason in report.skipped.items())
    assert isinstance(model.shared, Linear) and model.again[0] is model.shared and model.plain.bias is bias
    assert 0 < (model(tokens) - expected).norm() < 0.02 * expected.norm()
    assert quantize_model(model, "int4").skipped["plain"] == "it is quantized already"


@torch.no_grad()
def test_torchs_own_transformer_still_runs_on_its_fast_path():
    model, x = torch.nn.Transformer(32, 2, 1, 1, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    expected = model(x, x)
    assert quantize_model(model, "int8").quantized == ["decoder.layers.0.linear1", "decoder.layers.0.linear2"]
    assert 0 < (model(x, x) - expected).norm() < 0.02 * expected.norm()


def test_skip_matches_whole_parts_and_options_reach_the_quantizer():
    layers = [torch.nn.ModuleDict({name: torch.nn.Linear(64, 8) for name in ("up", "down")}) for _ in range(11)]
    model = torch.nn.ModuleList(layers)
    options = {"group_size": 32, "symmetric": False, "method": "absmax", "act": "fp8"}
    expected, dense = qmm.quantize(model[10].up.weight, "int4", **options), weakref.ref(model[10].up.weight)
    assert quantize_model(model, "int4", skip=["1", "down", "[2-9].u*"], **options).quantized == ["0.up", "10.up"]
    assert_same_weight(expected, model[10].up.to_quantized())
    assert dense() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int3"}, "format must be"),
        ({"group_size": 7}, "group_size for int4"),
        ({"method": "rceil"}, "method for int4"),
        ({"format": "int4_fp8", "sparse": True}, "with sparse=True"),
        ({"sparse": "yes"}, "sparse must be"),
        ({"skip": "0"}, "skip must be a list"),
        ({"skip": ["lm_haed"]}, "'lm_haed', which fits none"),
    ],
)
def test_a_bad_option_changes_nothing(options, message):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8))
    with pytest.raises((ValueError, TypeError), match=message):
        quantize_model(model, **{"format": "int4"} | options)
    assert type(model[0]) is torch.nn.Linear


def test_a_lone_layer_cannot_be_replaced_in_place():
    with pytest.raises(TypeError, match="from_float"):
        quantize_model(torch.nn.Linear(8, 8), "int4")


def test_the_manuals_examples_run(monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "reference")
    names = run_examples("docs/models.md")
    assert [isinstance(layer, Linear) for layer in names["model"]] == [True, False, False]
