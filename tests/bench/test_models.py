"""The benchmarks that run a whole model."""

import argparse
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qmm
from bench import decode, perplexity
from tests.support import DEVICE

pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("reference_without_a_gpu")

SMALL = argparse.Namespace(format=["int4"], size="small", batch=2, tokens=6)


def test_decode_measures_and_checks_each_model():
    dense, quantized = decode.run(SMALL)
    assert (dense["format"], quantized["format"], sum(quantized["layers"].values())) == ("bf16", "int4", 14)
    assert dense["error"] < 2**-7 and quantized["error"] < 2**-5 and "failed" not in quantized
    assert quantized["weights_mb"] < 0.6 * dense["weights_mb"]


def test_decode_fails_on_a_wrong_product(monkeypatch):
    monkeypatch.setattr(qmm.nn.linear, "matmul", lambda *operands, bias: -qmm.matmul(*operands))
    assert list(decode.run(SMALL))[1]["failed"] == "wrong result"


@torch.no_grad()
def test_steps_give_the_logits_of_one_pass_without_a_cache():
    model = decode.build("small", DEVICE)
    decoder = decode.Decoder(model, 1, 8)
    expected = model(torch.tensor([[0, 100, 200, 300]], device=DEVICE)).logits.float()
    for _ in range(2):
        assert (decoder.logits(decoder.step) - expected).norm() < 2**-5 * expected.norm()


@torch.no_grad()
def test_a_step_reads_no_value_on_the_host_and_takes_none_from_it():
    class OnlyMeta(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function is not torch.ops.aten._local_scalar_dense.default
            result = function(*args, **(kwargs or {}))
            tensors = [x for x in torch.utils._pytree.tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
            assert all(tensor.is_meta for tensor in tensors), function
            return result

    model = decode.build("small", torch.device("meta"))
    qmm.nn.quantize_model(model, "int4", method="absmax")
    decoder = decode.Decoder(model, 1, 8)
    decoder.step()  # the cache is made, as in the warm-up before a capture
    with OnlyMeta():
        assert decoder.step().shape == (1, 1, 512)


def test_a_model_that_knows_nothing_has_the_perplexity_of_its_vocabulary():
    model = decode.build("small", DEVICE)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert math.isclose(perplexity.perplexity(model, torch.randint(512, (2, 9), device=DEVICE)), 512, rel_tol=1e-4)
