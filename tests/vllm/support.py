"""A model as one rank of vLLM builds and loads it, without an engine around it."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model

IS_OLD = vllm.__version__.startswith("0.26.")


def engine_config(folder, **options):
    defaults = {"quantization": "qmm", "skip_tokenizer_init": True, "enforce_eager": True}
    return EngineArgs(
        str(folder), compilation_config={"custom_ops": ["none"]}, **defaults | options
    ).create_engine_config()


@contextlib.contextmanager
def as_rank(config, rank=0, ranks=1):
    """Loading asks a process group only for this process's place in it."""
    tensor = SimpleNamespace(rank_in_group=rank, world_size=ranks)
    alone = SimpleNamespace(rank_in_group=0, world_size=1, is_first_rank=True, is_last_rank=True)
    with mock.patch.multiple(parallel_state, _TP=tensor, _PP=alone, _DCP=alone), set_current_vllm_config(config):
        yield


def load(config, rank=0, ranks=1):
    # vLLM collects garbage twice a load, which would take most of a test's time.
    with as_rank(config, rank, ranks), mock.patch("gc.collect"):
        return get_model(vllm_config=config)
