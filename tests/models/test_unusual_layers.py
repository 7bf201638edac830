"""Calibration and export of the layers that are not a plain `Linear` or gated experts."""

import copy

import pytest
import torch

from qmm.cli import main
from qmm.nn import load_model, quantize_model
from tests.transformers.architectures import random_model
from tests.transformers.support import saved

pytestmark = pytest.mark.usefixtures("on_the_reference")

NAMES = ["GPT2LMHeadModel", "Llama4ForCausalLM", "NemotronHForCausalLM", "DeepseekV4ForCausalLM"]


@torch.no_grad()
@pytest.mark.parametrize("name", NAMES)
def test_calibration_lowers_the_error(name):
    dense, tokens = random_model(name), torch.randint(3, 12, (4, 16))
    plain, calibrated = copy.deepcopy(dense), copy.deepcopy(dense)
    report = quantize_model(plain, "int4", group_size=32)
    assert quantize_model(calibrated, "int4", group_size=32, calibration=[tokens]) == report
    exact, *others = (model(tokens, use_cache=False).logits for model in (dense, calibrated, plain))
    assert (others[0] - exact).norm() < (others[1] - exact).norm()


@torch.no_grad()
@pytest.mark.parametrize("name", NAMES[:3])
def test_export(name, tmp_path, capsys):
    quantize_model(model := random_model(name), "fp8", method="absmax")
    status = main(["export", str(saved(model, tmp_path / "in")), "-o", str(tmp_path / "out")])
    tokens = torch.arange(9)[None]
    if "GPT2" in name:
        assert status == 2 and "belongs to a Conv1D" in capsys.readouterr().err
        return
    assert "fusion_config" not in (tmp_path / "out/config.json").read_text()
    assert torch.equal(*(each(tokens, use_cache=False).logits for each in (model, load_model(tmp_path / "out"))))
