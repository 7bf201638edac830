"""Every CuTe decoder on the CPU, and the faults that the simulator itself must see."""

import pytest
import torch

import qmm
from qmm.layouts.packing import unpack
from tests import simulator
from tests.simulator import dsl
from tests.support import BF16, BLOCK_SCALED_KINDS, FP16, KINDS, Kind, assert_is_the_weight, make_unfoldable
from tests.tilings import MMA, name, wgmma


@pytest.fixture(autouse=True)
def _simulated(monkeypatch):
    simulator.install(monkeypatch)


def identity_product(packed, dtype=BF16, config=None):
    identity, config = torch.eye(packed[0].shape[1], dtype=dtype), config or wgmma(160, 64, 4, 2)
    return qmm.matmul(identity, *packed, act="none", backend="cute", config=config)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name)
@pytest.mark.parametrize("kind", KINDS + BLOCK_SCALED_KINDS, ids=str)
def test_identity_returns_the_weight(kind, dtype):
    q = kind.random(60, 160, device="cpu")
    assert_is_the_weight(identity_product(qmm.pack(q), dtype), q)


@pytest.mark.parametrize(
    "kind", [Kind("int4"), Kind("int4", 32, zeros=True), Kind("int8", 128), Kind("mxfp4")], ids=str
)
def test_the_slower_decoder(kind):
    make_unfoldable(q := kind.random(60, 160, device="cpu"))
    packed = qmm.pack(q)
    assert not packed[1]._foldable.any()
    assert_is_the_weight(identity_product(packed), unpack(*packed))


@pytest.mark.parametrize(
    ("module", "function", "config", "complaint"),
    [
        ("qmm.instructions.ptx", "pdl_wait", MMA, "before the PDL wait"),
        ("qmm.backends.cute.common.pipeline", "release", wgmma(16, 64, 4, 2), "every warp waits for another"),
    ],
)
def test_a_missing_step_is_seen(module, function, config, complaint, monkeypatch):
    monkeypatch.setattr(dsl.load(module), function, lambda *arguments: None)
    with pytest.raises(AssertionError, match=complaint):
        identity_product(qmm.pack(Kind("int4").random(16, 384, device="cpu")), config=config)


def test_a_read_past_a_tensor_is_seen():
    b_packed, scales = qmm.pack(Kind("int4").random(128, 128, device="cpu"))
    with pytest.raises(AssertionError, match="not within one of the launch's tensors"):
        identity_product((b_packed._replace(_words=b_packed._words[:1].clone()), scales), config=wgmma(128, 128, 8, 2))
