"""Models to export, and the schemes to export them in."""

import qmm
from qmm.cli import main
from tests.transformers.support import saved, tiny

SCHEMES = {
    "int4": ("int4", {}),  # whose groups do not divide K
    "int4-zeros": ("int4", {"symmetric": False, "group_size": 32}),
    "int4-fp8": ("int4", {"act": "fp8"}),
    "int8": ("int8", {"group_size": "tensor", "symmetric": False}),
    "int8-int8": ("int8", {"act": "int8"}),
    "fp8": ("fp8", {}),
    "fp8-blocks": ("fp8", {"group_size": (128, 128), "act": "fp8"}),
    "nvfp4": ("nvfp4", {}),
    "nvfp4-sparse": ("nvfp4", {"sparse": True}),
    "mxfp4": ("mxfp4", {"act": "mxfp4"}),
    "mxfp8": ("mxfp8", {}),
    "mixed": ("int4", {"overrides": {"o_proj": "fp8", "layers.0.mlp": "nvfp4"}, "skip": ["layers.1.mlp.down_proj"]}),
}
MIXTURES = {
    "mixtral": {"num_local_experts": 3, "intermediate_size": 32},
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 96},
    "gpt_oss": {"num_local_experts": 3, "intermediate_size": 64, "head_dim": 32},
}


def export(model, tmp_path, *flags):
    return main(["export", str(saved(model, tmp_path / "qmm")), "-o", str(tmp_path / "out"), *flags])


def quantized(format, model=None, **options):
    model = model or tiny()
    model.model.layers[0].self_attn.k_proj.weight.data *= 5  # so that fused layers differ in range
    qmm.nn.quantize_model(model, format, **options)
    return model


def values(model):
    """The values of every weight, by its name in a float model."""
    found = {name: x for name, x in model.named_parameters() if name.endswith("weight")}
    for name, layer in model.named_modules():
        if hasattr(layer, "to_quantized"):
            found[f"{name}.weight"] = qmm.dequantize(layer.to_quantized())
    return found
