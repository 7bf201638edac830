"""A model as one rank of vLLM builds and loads it, without an engine around it."""

import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import torch
import vllm
from safetensors.torch import load_file, save_file
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model, get_model_loader, reload

from bench.checkpoints import QWEN3_MOE
from qmm.layouts.columns import sorted_spec
from qmm.layouts.groups import Encoding

IS_OLD = vllm.__version__.startswith("0.26.")
TINY_MIXTURE = QWEN3_MOE | {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "attention_bias": False,
    "hidden_act": "silu",
}
RELOAD_MODES = ["layerwise"] if IS_OLD else ["layerwise", "direct"]
LAYERS = {
    "self_attn.qkv_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.o_proj": ["self_attn.o_proj"],
    "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down_proj": ["mlp.down_proj"],
}
PROMPT, NEW_TOKENS = list(range(3, 483, 24)), 4
# Logits are bf16, whose step at their size is up to 2^-5, and the two programs round in different places.
TOLERANCE = 0.1


def engine_config(folder, **options):
    defaults = {"quantization": "qmm", "skip_tokenizer_init": True, "enforce_eager": True}
    arguments = EngineArgs(str(folder), compilation_config={"custom_ops": ["none"]}, **defaults | options)
    # vLLM would look at each new architecture in a process of its own, which takes many seconds to start.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()):
        return arguments.create_engine_config()


@contextlib.contextmanager
def as_rank(config, rank=0, ranks=1):
    """Loading asks a process group only for this process's place in it."""
    tensor = SimpleNamespace(rank_in_group=rank, world_size=ranks)
    tensor.device_group = SimpleNamespace(size=lambda: ranks)
    alone = SimpleNamespace(rank_in_group=0, world_size=1, is_first_rank=True, is_last_rank=True)
    groups = {"_TP": tensor, "_EP": tensor} | dict.fromkeys(("_PP", "_DCP", "_DP", "_PCP"), alone)
    with mock.patch.multiple(parallel_state, **groups), set_current_vllm_config(config):
        yield


def load(config, rank=0, ranks=1):
    # vLLM collects garbage twice a load, which would take most of a test's time.
    with as_rank(config, rank, ranks), mock.patch("gc.collect"):
        return get_model(vllm_config=config)


def reload_from(folder, config, model, mode, rank=0, ranks=1):
    config.model_config.model = str(folder)
    with as_rank(config, rank, ranks):
        tensors = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
        if IS_OLD:
            reload.initialize_layerwise_reload(model)
            model.load_weights(tensors)
            reload.finalize_layerwise_reload(model, config.model_config)
        else:
            from vllm.model_executor.model_loader.reload import direct, inplace

            inplace.reload_weights_from_iterator(config, model, tensors, True)
            assert direct.reloads_directly(model) == (mode == "direct")


def addresses(model):
    return {name: x.data_ptr() for name, x in model.named_parameters() if "qmm_" in name}


def kernel_kind(spec):
    weight = sorted_spec(spec)
    return weight.shape, Encoding.of(weight), spec.act, spec.group_size == (128, 128)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    file = next(folder.glob("model-00001-*"))
    tensors = {name.removeprefix("model.layers.0."): x.clone() for name, x in load_file(file).items()}
    change(tensors)
    save_file({f"model.layers.0.{name}": x for name, x in tensors.items()}, file)


def disagreement(model, tokens, log_probabilities):
    with torch.no_grad():
        wanted = model(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -NEW_TOKENS:].float().log_softmax(-1)
    chosen = wanted[range(NEW_TOKENS), tokens]
    return max((chosen - log_probabilities).abs().max(), (wanted.amax(-1) - chosen).max())
