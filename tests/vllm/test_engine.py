"""The real engine on the CPU, against the same checkpoint in transformers."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import peft
import pytest
import tokenizers
import torch

import qmm
from tests.support import TINY_LLAMA
from tests.vllm.support import IS_OLD, NEW_TOKENS, PROMPT, TINY_MIXTURE, TOLERANCE, disagreement

_OPTIONS = [
    *("--quantization", "qmm", "--host", "127.0.0.1", "--served-model-name", "base", "--return-tokens-as-token-ids"),
    *("--max-model-len", "128", "--max-num-seqs", "2", "--max-num-batched-tokens", "128"),
    *("--kv-cache-memory-bytes", str(2**24), "--gpu-memory-utilization", "0.1"),
    *(() if IS_OLD else ("--kernel-config", '{"enable_jit_warmup": false}')),
    *("--compilation-config", '{"custom_ops": ["none"]}'),
]


class Server:
    def __init__(self, folder, *options):
        words = tokenizers.models.WordLevel({f"w{i}": i for i in range(TINY_LLAMA["vocab_size"])}, "w0")
        tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--port", str(self.port)]
        self.log = folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen([*command, *_OPTIONS, *options], stdout=log, stderr=log, process_group=0)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def complete(self, model="base"):
        """The greedy tokens, and their log-probabilities."""
        while "Application startup complete" not in self.log.read_text():
            assert self.process.poll() is None, self.log.read_text()[-6000:]
            time.sleep(0.5)
        body = {"model": model, "prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0}
        url, headers = f"http://127.0.0.1:{self.port}/v1/completions", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body | {"ignore_eos": True}).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            found = json.load(response)["choices"][0]["logprobs"]
        tokens = [int(token.removeprefix("token_id:")) for token in found["tokens"]]
        return tokens, torch.tensor(found["token_logprobs"])


def test_one_rank_with_and_without_an_adapter(write, tmp_path):
    folder, _ = write("awq")
    adapter = peft.LoraConfig(
        r=8, lora_alpha=2, target_modules=["q_proj", "up_proj", "down_proj"], init_lora_weights=False
    )
    tuned = peft.get_peft_model(qmm.nn.load_model(folder), adapter)
    tuned.save_pretrained(tmp_path / "adapter")
    lora = ("--enable-lora", "--lora-modules", f"tuned={tmp_path / 'adapter'}")
    with Server(folder, "--enforce-eager", *lora) as server:
        base, adapted = server.complete(), server.complete("tuned")
    assert server.log.read_text().count("qmm multiplies 8 linear layers (8 int4 with 16-bit activations)") == 1
    assert disagreement(tuned, *adapted) < TOLERANCE < disagreement(tuned, *base)
    assert disagreement(qmm.nn.load_model(folder), *base) < TOLERANCE


@pytest.mark.parametrize(
    ("scheme", "model", "options", "taken"),
    [
        (
            "ct-int4",
            TINY_MIXTURE | {"mlp_only_layers": [1]},
            ["--tensor-parallel-size", "2", "--enable-expert-parallel"],
            ["applies Qwen3MoeMLP's SwiGLU", "multiplies 6 linear layers", "and 1 layer of experts"],
        ),
        ("qmm-nvfp4", {}, ["--pipeline-parallel-size", "2", "--enforce-eager"], ["multiplies 4 linear layers"]),
    ],
    ids=["tensor-and-expert-parallel-compiled", "pipeline-parallel"],
)
def test_two_ranks(scheme, model, options, taken, write):
    folder, _ = write(scheme, **model)
    with Server(folder, *options) as server:
        answer = server.complete()
    assert all(words in server.log.read_text() for words in taken)
    assert disagreement(qmm.nn.load_model(folder), *answer) < TOLERANCE
