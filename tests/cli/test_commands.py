import pytest
import torch
from safetensors.torch import save_file

import qmm
from qmm.cli import main
from tests.support import HAS_GPU, run_python


@pytest.fixture
def weights(tmp_path):
    tensors = {
        "up.weight": torch.randn(96, 576).bfloat16(),
        "norm.weight": torch.ones(576),
        "ids": torch.ones(2, 2).int(),
    }
    save_file(tensors, tmp_path / "block.safetensors")
    return tmp_path / "block.safetensors"


@pytest.mark.parametrize("backend", ["reference", "triton", pytest.param("cute", marks=pytest.mark.cute)])
def test_demo_reports_each_matrix(weights, capsys, monkeypatch, backend):
    monkeypatch.setenv("QMM_BACKEND", backend)
    assert main(["demo", "--weights", str(weights), "--format", "nvfp4"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if ".weight" in line or "ids" in line]
    assert [row[:3] for row in rows] == [["up.weight", "96x576", backend]]
    assert 0.03 < float(rows[0][7]) < 0.2 and float(rows[0][8]) < 2**-7


def test_demo_checks_a_fast_product_against_the_pair_that_ran(weights, capsys, monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "triton")
    monkeypatch.setenv("QMM_PRECISION", "fast")
    assert main(["demo", "--weights", str(weights), "--format", "nvfp4", "--act", "nvfp4"]) == 0
    (row,) = (line.split() for line in capsys.readouterr().out.splitlines() if ".weight" in line)
    assert float(row[8]) < 2**-7


def test_demo_fails_on_a_wrong_product(weights, capsys, monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "reference")
    right = qmm.matmul
    monkeypatch.setattr(qmm, "matmul", lambda *arguments: 1.02 * right(*arguments))
    assert main(["demo", "--weights", str(weights)]) == 1
    assert "outside the contract for up.weight" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "not a whole safetensors file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "not a whole safetensors file"),
        (lambda path: save_file({"bias": torch.ones(3)}, path), "holds no bf16, fp16 or fp32 matrix"),
        (lambda path: save_file({"w": torch.full((2, 2), torch.nan)}, path), "w: w must be finite"),
    ],
)
def test_demo_names_what_is_wrong_with_a_file(weights, capsys, spoil, message):
    spoil(weights)
    assert main(["demo", "--weights", str(weights)]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_info_says_why_a_backend_is_unavailable():
    process = run_python("-m", "qmm", "info")
    assert process.returncode == 0
    on_cpu = process.stdout.split("\ncpu\n")[1].splitlines()
    assert [line.split()[:2] for line in on_cpu] == [
        ["cute", "unavailable:"],
        ["triton", "unavailable:"],
        ["reference", "available"],
    ]
    assert "TRITON_INTERPRET=1" in on_cpu[1]


@pytest.mark.parametrize(("command", "status"), [("info", 0), ("demo", 0), ("selftest", 2)])
def test_a_driver_that_is_too_old_is_reported(command, status, capsys, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old.\nPlease update")

    for name, function in (("init", init), ("device_count", lambda: 1), ("is_available", lambda: False)):
        monkeypatch.setattr(torch.cuda, name, function)
    assert main([command]) == status
    assert "cannot use this machine's GPU: The NVIDIA driver on your system is too old. P" in "".join(
        capsys.readouterr()
    )


def test_precompile_fills_tritons_cache(tmp_path):
    arguments = ["--arch", "sm_100", "--format", "fp8", "--act", "fp8", "--shape", "256x256", "--m", 1]
    process = run_python("-m", "qmm", "precompile", *arguments, TRITON_CACHE_DIR=str(tmp_path))
    assert process.returncode == 0, process.stderr
    assert {path.stem for path in tmp_path.rglob("*.cubin")} == {"product", "quantize"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--arch", "sm_42"], "arch must be"), (["--arch", "sm_90a", "--zeros"], "--zeros is for int4 and int8 only")],
)
def test_precompile_refuses_before_compiling(capsys, arguments, message):
    assert main(["precompile", "--format", "nvfp4", "--shape", "64x64", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "kind"), [(["--sparse"], (True, None)), (["--experts", "8"], (False, 8))])
def test_precompile_plans_for_sparse_weights_and_experts(flags, kind, monkeypatch):
    work = []
    monkeypatch.setattr("qmm.startup.compiling.compile_all", lambda kernels, jobs: work.extend(kernels))
    assert main(["precompile", "--arch", "sm_89", "--format", "nvfp4", "--shape", "256x256", "--m", "4", *flags]) == 0
    assert [(problem.spec.sparse, problem.spec.experts) for problem, _ in work] == [kind]


@pytest.mark.gpu
@pytest.mark.parametrize(("flags", "name"), [(["--sparse"], "sparse nvfp4"), (["--experts", "8"], "nvfp4 experts")])
def test_selftest_covers_sparse_weights_and_experts(flags, name, capsys, monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "triton")
    assert main(["selftest", "--format", "nvfp4", "--shape", "192x1536", "--m", "50", "--jobs", "2", *flags]) == 0
    assert f"{name} x nvfp4" in capsys.readouterr().out


@pytest.mark.skipif(HAS_GPU, reason="is about a machine without a GPU")
def test_selftest_needs_a_gpu(capsys):
    assert main(["selftest"]) == 2 and "needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_selftest_reports_each_weight_and_fails_on_a_wrong_kernel(capsys, monkeypatch):
    arguments = ["selftest", "--format", "nvfp4", "--shape", "192x1536", "--m", "1", "50", "--jobs", "2"]
    assert main(arguments) == 0
    report = capsys.readouterr().out
    assert torch.cuda.get_device_name() in report and "nvfp4 x nvfp4" in report and "FAILED" not in report
    monkeypatch.setattr("qmm.startup.compiling.compile_all", lambda *work: None)
    monkeypatch.setattr("qmm.backends.self_check.allowed_error", lambda problem: 0)
    assert main(arguments) == 1 and "FAILED nvfp4" in capsys.readouterr().out
