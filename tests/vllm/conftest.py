"""These tests need vLLM, and run it on the CPU. `make test-vllm` builds an environment for them."""

import functools
import importlib.metadata
import json
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest

from bench import checkpoints, offline
from tests.support import TINY_LLAMA

_PLATFORM = str(Path(__file__).with_name("cpu"))
sys.path.append(_PLATFORM)
os.environ |= offline.ENVIRONMENT | {
    "PYTHONPATH": os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), _PLATFORM))),
    "VLLM_CPU_CI_ENV": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
}
if importlib.metadata.version("vllm").startswith("0.26."):
    os.environ.pop("TRITON_INTERPRET", None)
else:  # it then runs its own Triton kernels in the interpreter
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Quantizing would take most of a test's time, so each model is made once."""

    @functools.cache
    def written(scheme, seed, config):
        folder = tmp_path_factory.mktemp("model")
        return folder, checkpoints.write(folder, json.loads(config), checkpoints.SCHEMES[scheme], seed)

    return written


@pytest.fixture
def write(written, tmp_path):
    """Writes a tiny model in a scheme, and returns its folder and its first block's weights."""

    def write(scheme, seed=0, **changes):
        original, weights = written(scheme, seed, json.dumps(TINY_LLAMA | changes))
        return shutil.copytree(original, tmp_path / f"{scheme}-{seed}"), weights

    return write


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr("qmm.vllm.internals.log", logging.getLogger("test").warning)
    return lambda: list(dict.fromkeys(record.message for record in caplog.records if record.name == "test"))
