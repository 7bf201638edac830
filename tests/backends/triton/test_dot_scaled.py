"""The operands that the Triton kernel hands to `dot_scaled`, which neither Hopper nor the interpreter runs."""

import itertools

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

import qmm
from qmm.backends.base import Target
from qmm.elements import E2M1, E4M3
from qmm.formats import FORMATS
from tests.support import HAS_GPU, Kind, activations, assert_within_contract, plan_for


def _values(codes, scales, element):
    """An operand's values, as Triton documents them: FP4 goes two to a byte along K, low nibble first."""
    kind = FORMATS["mxfp8" if scales.dtype == tl.uint8 else "nvfp4"]
    codes, scales = torch.tensor(codes), kind.decode_scales(torch.tensor(scales.handle.data))
    x = E2M1.decode(torch.stack((codes & 15, codes >> 4), -1).flatten(1)) if element == "e2m1" else E4M3.decode(codes)
    return x.double() * scales.repeat_interleave(kind.group_size, 1)


def _dot_scaled(a, a_scales, a_element, b, b_scales, b_element, sums):
    product = _values(a.handle.data, a_scales, a_element) @ _values(b.handle.data.T.copy(), b_scales, b_element).T
    return tl.tensor(TensorHandle((sums.handle.data + product.numpy()).astype(np.float32), tl.float32), sums.type)


@pytest.mark.skipif(HAS_GPU, reason="needs Triton's interpreter")
@pytest.mark.parametrize("packed_for_it", [True, False])
@pytest.mark.parametrize("pair", [("nvfp4", "nvfp4"), *itertools.product(("mxfp4", "mxfp8"), repeat=2)], ids=str)
def test_operands_and_scales_line_up(pair, packed_for_it, monkeypatch):
    format, act = pair
    plan_for(monkeypatch, Target.named("sm_100"))
    monkeypatch.setattr(tl, "dot_scaled", _dot_scaled)
    q = Kind(format, global_scale="rows").random(130, 300)
    a = qmm.reference.quantize_activations(activations(140, 300) * activations(140, 300).exp(), act)
    packed = qmm.pack(q, act=act if packed_for_it else None)
    assert qmm.explain(a, *packed).kernel == ("dot" if pair == ("mxfp8", "mxfp4") else "dot_scaled")
    assert_within_contract(qmm.matmul(a, *packed), a, q)
