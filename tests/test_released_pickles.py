"""What release 0.1 pickled. Never write the file again: it stands for the pickles that users keep."""

import io
import lzma

import pytest
import torch

import qmm
from tests.support import ROOT, assert_same_weight


@pytest.fixture(scope="module")
def stored():
    content = lzma.decompress((ROOT / "tests/data/version_1_pickles.pt.xz").read_bytes())
    return torch.load(io.BytesIO(content), weights_only=False)


def test_weights_layers_and_state_dicts(stored):
    assert len(stored["weights"]) == 6
    for sample in stored["weights"].values():
        q, layer = sample["quantized"], sample["layer"]
        assert torch.equal(qmm.dequantize(q), sample["values"])
        assert_same_weight(qmm.unpack(*sample["packed"]), q)
        assert_same_weight(layer.to_quantized(), q)
        assert torch.equal(layer(stored["x"]), sample["y"])
        fresh = qmm.nn.Linear(qmm.quantize(torch.ones(16, 64), "int8"), torch.zeros(16))
        fresh.load_state_dict(sample["state"], assign=True)
        assert torch.equal(fresh(stored["x"]), sample["y"])


def test_models_experts_and_parallel_layers(stored):
    (model, report, y), (experts, routing, mixed) = stored["model"], stored["experts"]
    assert torch.equal(model(stored["x"]), y) and torch.equal(experts(stored["x"], *routing), mixed)
    assert report == qmm.nn.Report(["0"], {"1": "it matches skip"})
    for layer, values in stored["parallel"]:
        assert torch.equal(qmm.dequantize(layer.local.to_quantized()), values)


def test_activations_and_descriptions(stored):
    for a, values in stored["activations"]:
        assert torch.equal(qmm.dequantize(a), values)
    assert stored["config"] == qmm.Config(kernel="direct", tile_m=128) and stored["plan"].backend == "triton"
    assert stored["qmm_config"] == qmm.QmmConfig("int4", skip=["lm_head"])
    assert stored["quantizer"]._recipe.format == "int4" and isinstance(stored["error"], qmm.UnsupportedError)
