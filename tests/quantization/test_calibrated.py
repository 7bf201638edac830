import pytest
import torch

import qmm
from qmm.formats import FORMATS, SPARSE_FORMATS
from qmm.quantization import feedback, moments
from tests.support import BF16, DEVICE, assert_same_weight

CASES = [
    *((format, {}) for format in FORMATS),
    *((format, {"sparse": True}) for format in SPARSE_FORMATS),
    ("int4", {"symmetric": False}),
    ("int4", {"symmetric": False, "sparse": True, "group_size": 32}),
    ("int4", {"group_size": "tensor"}),
    ("fp8", {"group_size": (128, 128)}),
]


def problem(n=24, k=200, tokens=600):
    """Correlated inputs of unequal sizes. K leaves a short last group and a short last block of columns."""
    x = torch.randn(tokens, k) + 0.5 * torch.randn(tokens, 12) @ torch.randn(12, k)
    x *= torch.randn(k).exp()
    return torch.randn(n, k).to(DEVICE), (x.T @ x / tokens).to(DEVICE)


def loss(q, w, hessian):
    error = qmm.dequantize(q, torch.float64) - w
    return float((error @ hessian.double() * error).sum())


@pytest.mark.parametrize(("format", "options"), CASES, ids=str)
def test_each_statistic_lowers_the_error_that_it_describes(format, options):
    w, hessian = problem()
    given = (w.clone(), hessian.clone())
    plain = qmm.quantize(w, format, **options)
    weighted = qmm.quantize(w, format, importance=hessian.diagonal(), **options)
    fed_back = qmm.quantize(w, format, hessian=hessian, **options)
    diagonal = hessian.diagonal().diag()
    assert loss(weighted, w, diagonal) <= loss(plain, w, diagonal)
    assert loss(fed_back, w, hessian) < 0.7 * loss(weighted, w, hessian)
    assert fed_back.group_index is None and torch.equal(fed_back.scales, weighted.scales)
    assert torch.equal(w, given[0]) and torch.equal(hessian, given[1])
    assert_same_weight(qmm.unpack(*qmm.pack(fed_back)), fed_back)


def test_feedback_is_the_textbook_recurrence():
    w, hessian = problem()
    q = qmm.quantize(w, "int4", hessian=hessian)
    squares = hessian.diagonal().double()
    squares = (squares + moments._FLOOR * squares.median()) * (1 + moments._DAMPING)
    order = squares.argsort(descending=True)
    inverse = hessian.double().diagonal_scatter(squares)[order][:, order].inverse()
    left, codes = w.double()[:, order], torch.empty_like(q.codes)
    for j, column in enumerate(order.tolist()):
        scale = q.scales[:, column // 128].double()
        steps = (left[:, j] / scale).round().clamp(-8, 7)
        codes[:, column] = steps + 8
        left -= torch.outer((left[:, j] - steps * scale) / inverse[j, j], inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    assert (codes != q.codes).any(1).sum() <= 1  # A near-tie in fp32 may turn one row.


def test_importance_decides_what_is_pruned():
    w, importance = torch.tensor([[4.0, 3, 2, 1]]), torch.tensor([1e-3, 1e-3, 1, 1])
    assert (qmm.dequantize(qmm.quantize(w, "int8", sparse=True, importance=importance)) != 0).tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("format", "options"), [("int4", {"symmetric": False}), ("nvfp4", {"sparse": True}), ("int4_fp8", {})], ids=str
)
@pytest.mark.parametrize("batch", [1, 2**27])
def test_a_stack_is_its_experts_and_an_idle_one_is_plain(format, options, batch, monkeypatch):
    monkeypatch.setattr(feedback, "_BATCH_ELEMENTS", batch)
    w, hessian = map(torch.stack, zip(*(problem(8, 144) for _ in range(3)), strict=True))
    hessian[1] = 0
    stack = qmm.quantize(w, format, hessian=hessian, **options)
    for expert in (0, 2):
        assert_same_weight(stack[expert], qmm.quantize(w[expert], format, hessian=hessian[expert], **options))
    plain = qmm.dequantize(qmm.quantize(w[1], format, **options))
    assert (qmm.dequantize(stack[1]) - plain).norm() < 1e-3 * plain.norm()


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
@pytest.mark.parametrize("flaw", ["dead", "rank one", "spread", "tiny", "huge", "beyond fp32", "bf16", "zero rows"])
def test_a_poor_hessian_still_helps_and_spoils_no_weight(flaw, format):
    w, hessian = problem(tokens={"rank one": 1, "bf16": 20}.get(flaw, 600))
    sizes = {"dead": torch.arange(200) % 3 > 0, "spread": torch.logspace(-9, 9, 200)}.get(flaw, torch.ones(200))
    hessian = hessian * torch.outer(sizes, sizes).to(DEVICE)
    hessian = hessian.double() * 1e200 if flaw == "beyond fp32" else hessian.to(BF16) if flaw == "bf16" else hessian
    hessian = hessian * {"tiny": 1e-32, "huge": 1e32}.get(flaw, 1)
    w[: 4 * (flaw == "zero rows")] = 0
    q, plain = qmm.quantize(w, format, hessian=hessian), qmm.quantize(w, format)
    assert loss(q, w, hessian) < loss(plain, w, hessian)
    assert (qmm.dequantize(q) - w).norm() < 0.3 * w.norm()
    assert not qmm.dequantize(q)[: 4 * (flaw == "zero rows")].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"importance": torch.ones(15)}, r"importance must have shape \[16\]"),
        ({"importance": -torch.ones(16)}, "not negative"),
        ({"importance": [1.0] * 16}, "must be a torch.Tensor"),
        ({"importance": torch.full((16,), torch.inf)}, "importance must be finite"),
        ({"hessian": torch.ones(16)}, r"hessian must have shape \[16, 16\]"),
        ({"hessian": torch.full((16, 16), torch.nan).fill_diagonal_(1)}, "hessian must be finite"),
        ({"hessian": -torch.eye(16)}, "the diagonal of hessian"),
        ({"hessian": torch.full((16, 16), 50.0).fill_diagonal_(1)}, "positive semidefinite"),
    ],
)
def test_bad_statistics_get_a_sentence(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        qmm.quantize(torch.ones(4, 16), "int4", **options)


def test_the_correction_goes_halfway_to_undoing_a_known_distortion():
    w, x = torch.randn(8, 32), torch.randn(4000, 32)
    exact = 1.2 * x
    moved = moments.corrected(w, x.T @ x, w @ (exact - x).T @ x)
    damped = 0.2 * moments._CORRECTION / ((1 + moments._FLOOR) * (1 + moments._DAMPING))
    assert (moved - w * (1 + damped)).norm() < 0.1 * damped * w.norm()
