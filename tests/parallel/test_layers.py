import subprocess
import sys

import pytest
import torch

import qmm
from qmm.formats import BLOCK
from qmm.parallel import RowParallelLinear, shard
from tests.support import BACKENDS, FP32, KINDS, ROOT, SPARSE_KINDS, Kind, constant_weight, ones


def assert_exact(q, dim, world_size):
    parts = [shard(q, dim, rank, world_size) for rank in range(world_size)]
    joined = torch.cat([qmm.dequantize(part, torch.float64) for part in parts], dim)
    assert torch.equal(joined, qmm.dequantize(q, torch.float64))
    assert len({(part.shape, part.group_size) for part in parts}) == 1
    assert all(part.sparse == q.sparse for part in parts)
    for part in parts:  # a view would keep the whole weight alive
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in part._tensors().values())
    return parts[0]


@pytest.mark.parametrize("kind", KINDS + SPARSE_KINDS, ids=str)
def test_every_kind_is_split_exactly(kind):
    q = kind.random(300, 768)
    for dim, world_size in [(0, 1), (0, 2), (-2, 5), (1, 1), (1, 2), (-1, 3)]:
        assert_exact(q, dim, world_size)


@pytest.mark.parametrize(
    ("kind", "k", "dim", "group_size"),
    [
        (Kind("int4", 128, zeros=True, offsets=FP32), 384, 1, 64),
        (Kind("int4", 128), 576, 1, 32),
        (Kind("int4", 128), 100, 1, 128),
        (Kind("int4", 128), 100, 0, 128),
        (Kind("int4", 128, zeros=True, group_index="even"), 512, 1, 80),
        (Kind("fp8", BLOCK, FP32), 512, 0, BLOCK),
        (Kind("fp8", BLOCK, FP32), 512, 1, BLOCK),
        (Kind("fp8", BLOCK, FP32), 384, 1, 64),
        (Kind("fp8", "tensor", FP32), 70, 1, "tensor"),
    ],
)
def test_groups_are_split_no_further_than_they_must_be(kind, k, dim, group_size):
    assert assert_exact(kind.random(256, k), dim, 2).group_size == group_size


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_stacks_of_experts(dim):
    w = torch.randn(4, 6, 256) * torch.arange(1, 5)[:, None, None]
    assert_exact(qmm.quantize(w, "nvfp4"), dim, 2)
    q = qmm.quantize(w, "int4", group_size=64, symmetric=False)
    index = (torch.rand(4, 256).argsort() // 64).int()
    assert_exact(q._replace(group_index=index, global_scale=torch.rand(4, 6), act_scale=torch.rand(4)), dim, 2)


def test_the_sparse_pattern_is_never_cut():
    q = Kind("fp8", sparse=True).stack(2, 4, 24)
    for dim, world_size in [(0, 2), (1, 4), (2, 6)]:
        assert_exact(q, dim, world_size)
    with pytest.raises(ValueError, match=r"must be 1, 2, 3 or 6 to split K=24 .* and sparse=True, got 4"):
        shard(q, 2, 0, 4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_groups_across_ranks(backend):
    q = constant_weight("int4", 384, scale=torch.tensor([1, 2, 4]))
    sums = [qmm.matmul(ones(1, 192), *qmm.pack(shard(q, 1, rank, 2)), backend=backend) for rank in range(2)]
    assert [y.unique().tolist() for y in sums] == [[256], [640]]


@pytest.mark.parametrize(
    ("kind", "k", "dim", "world_size", "message"),
    [
        (Kind("mxfp4"), 96, 1, 2, "1 or 3 to split K=96 of mxfp4 with group_size=32, got 2"),
        (Kind("int4_fp8"), 384, 1, 2, "1 or 3 to split K=384"),
        (Kind("int4", 64), 96, 1, 4, "1, 2, 3 or 6 to split K=96"),
        (Kind("int4", 32, group_index="even"), 1024, 1, 4, "1, 2 or 1024 to split K=1024 .* and a group_index"),
        (Kind("int4"), 128, 0, 4, "1, 2, 5 or 10 to split N=10, got 4"),
    ],
)
def test_a_refusal_names_the_world_sizes_that_work(kind, k, dim, world_size, message):
    for rank in range(world_size):
        with pytest.raises(ValueError, match=f"world_size must be {message}"):
            shard(kind.random(10, k), dim, rank, world_size)


@pytest.mark.parametrize(
    ("arguments", "name"), [((2, 0, 2), "dim"), ((0, 2, 2), "rank"), ((0, -1, 2), "rank"), ((0, 0, 0), "world_size")]
)
def test_bad_arguments_are_named(arguments, name):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        shard(constant_weight("int4", 128), *arguments)


def test_a_layer_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        RowParallelLinear(constant_weight("int4", 128))


def test_two_processes_over_gloo(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("QMM_BACKEND", "reference")
    command = [sys.executable, "-m", "tests.parallel.two_ranks", (tmp_path / "rendezvous").as_uri()]
    ranks = [subprocess.Popen([*command, rank], cwd=ROOT, stderr=subprocess.PIPE, text=True) for rank in "01"]
    errors = [rank.communicate()[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], errors
