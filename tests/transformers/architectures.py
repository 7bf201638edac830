"""A tiny model of each architecture whose layers or checkpoints are laid out in a way of their own."""

import copy
import re

import torch

from tests.transformers.support import transformers

TEXT = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
TEXT |= {"num_key_value_heads": 2, "initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2}
DENSE = TEXT | {"intermediate_size": 96}
MIXTURE = DENSE | {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN = DENSE | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 160, "head_dim": 32}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
LATENT = DENSE | ROUTED | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "kv_lora_rank": 32}
LATENT |= {"q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
}
GEMMA_4 = DENSE | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA_4 |= {"head_dim": 32, "global_head_dim": 32, "hidden_size_per_layer_input": 0, "layer_types": ["full_attention"]}
DEEPSEEK_V4 = TEXT | ROUTED | {"num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 16, "q_lora_rank": 32}
DEEPSEEK_V4 |= {"o_groups": 2, "o_lora_rank": 32, "num_hash_layers": 0, "hc_mult": 2, "compress_ratios": [0]}
NEMOTRON_H = {key: value for key, value in DENSE.items() if key != "num_hidden_layers"} | ROUTED
NEMOTRON_H |= {"layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 32, "n_group": 1, "topk_group": 1}
MODELS = {
    "LlamaForCausalLM": DENSE,
    "MixtralForCausalLM": MIXTURE,
    "GraniteMoeForCausalLM": MIXTURE,
    "GptOssForCausalLM": MIXTURE | {"head_dim": 32, "intermediate_size": 64},
    "Llama4ForCausalLM": MIXTURE | {"head_dim": 32, "intermediate_size": 32, "intermediate_size_mlp": 32},
    "Qwen2MoeForCausalLM": QWEN | {"shared_expert_intermediate_size": 32},
    "Qwen3MoeForCausalLM": QWEN,
    "Qwen3VLMoeForConditionalGeneration": {
        "text_config": QWEN | ROPE,
        "vision_config": VISION | {"deepstack_visual_indexes": [0]},
    },
    "Qwen2_5_VLForConditionalGeneration": {"text_config": DENSE | ROPE, "vision_config": VISION},
    "Gemma4ForCausalLM": GEMMA_4,
    "DeepseekV3ForCausalLM": LATENT,
    "Mistral4ForCausalLM": LATENT,
    "DeepseekV4ForCausalLM": DEEPSEEK_V4,
    "NemotronHForCausalLM": NEMOTRON_H,
    "FalconForCausalLM": TEXT | {"bias": True},
    "GPT2LMHeadModel": {"vocab_size": 96, "n_embd": 64, "n_layer": 1, "n_head": 2, "initializer_range": 0.1},
    "HrmTextForCausalLM": DENSE | {"head_dim": 32},
    "NomicBertForMaskedLM": DENSE,
}


def random_model(name, **fields):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**copy.deepcopy(MODELS[name] | fields))).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias") or re.search(r"experts|router|gate\.weight", key):
            torch.nn.init.normal_(parameter, std=0.2)
    return model
