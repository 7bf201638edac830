"""Tiny models, and their layers in other tools' layouts."""

import json

import pytest
import torch

import qmm
from tests.support import BF16, FP16

transformers = pytest.importorskip("transformers")
Auto, QmmConfig = transformers.AutoModelForCausalLM, qmm.QmmConfig
TOKENS = torch.tensor([[5, 17, 3, 40, 9]])
SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 2}
MIXTURES = {
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 64, "head_dim": 32},  # square, to hide a missed transpose
    "qwen3_moe": {"num_experts": 11, "moe_intermediate_size": 96},  # expert 10 sorts before expert 2
    "mixtral": {"num_local_experts": 3, "intermediate_size": 32},
}
EXPERTS = "model.layers.0.mlp.experts"


def tiny(model_type="llama", **fields):
    fields = SIZES | {"vocab_size": 96, "num_key_value_heads": 1, "pad_token_id": 0, "initializer_range": 0.1} | fields
    model = Auto.from_config(transformers.AutoConfig.for_model(model_type, **fields), dtype=BF16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def mixture(model_type, **fields):
    """A model of experts in fp32, where a twin differs by far less than any mistake. Its gates reach the clamp."""
    model = tiny(model_type, num_hidden_layers=1, num_experts_per_tok=2, **MIXTURES[model_type] | fields).float()
    model.get_submodule(EXPERTS).gate_up_proj.data *= 8
    return model


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.cpu()


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def as_gptq(w):
    """A layer as GPTQ stores it, with activation order and the bias of zeros that the first writers added."""
    order = torch.randperm(w.shape[1])
    q = qmm.quantize(w[:, order], "int4", group_size=32, symmetric=False, method="absmax", scale_dtype=FP16)
    codes, index = q.codes[:, order.argsort()], (order.argsort() // 32).int()

    def words(nibbles):
        return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)

    parts = {"qweight": words(codes).T, "qzeros": words(q.zeros.T), "scales": q.scales.T, "g_idx": index}
    return q._replace(codes=codes, group_index=index), parts | {"bias": torch.zeros(len(w), dtype=FP16)}


def as_modelopt(w):
    q = qmm.quantize(w, "fp8", group_size="tensor", method="absmax", act="fp8")._replace(act_scale=torch.tensor(0.02))
    parts = {"weight": q.codes.view(torch.float8_e4m3fn), "weight_scale": q.scales[0, 0], "input_scale": q.act_scale}
    return q, {name: part.clone() for name, part in parts.items()} | {"k_scale": torch.tensor(1.0)}
