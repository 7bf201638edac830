"""What Triton needs of a machine: a cache that it can write, and a C compiler for its launcher."""

import subprocess
from unittest import mock

import pytest

from qmm.backends.base import Target
from qmm.backends.conversions import Conversion
from qmm.backends.triton import activations, programs
from tests.support import BF16, run_python


@pytest.fixture
def program(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    return activations.program.__wrapped__(
        Conversion(BF16, "fp8", None, False, False), 128, False, Target.named("sm_90")
    )


_COMPILE_TWICE = """
import os, pathlib, sys, torch
from qmm.backends.base import Target
from qmm.backends.conversions import Conversion
from qmm.backends.triton import activations, programs

conversion = Conversion(torch.bfloat16, "fp8", None, False, False)

def complaint():
    programs._compiled.clear()
    try:
        activations.program(conversion, 128, False, Target.named("sm_90")).compile()
    except OSError as error:
        return error

print(complaint())
(record,) = pathlib.Path(os.environ["TRITON_CACHE_DIR"]).rglob("quantize.json")
os.truncate(record, 10)
print(complaint())
os.environ["TRITON_CACHE_DIR"] = str(record / "under-a-file")
print(complaint())
"""


def test_a_damaged_or_unwritable_cache_is_named(tmp_path):
    process = run_python("-c", _COMPILE_TWICE, TRITON_CACHE_DIR=str(tmp_path))
    assert process.returncode == 0, process.stderr
    whole, damaged, unwritable = process.stdout.splitlines()
    assert whole == "None" and damaged.endswith(f"damaged; delete {tmp_path}")
    assert "under-a-file (Not a directory); set TRITON_CACHE_DIR" in unwritable


@pytest.mark.parametrize(
    ("fault", "raised", "message"),
    [
        (RuntimeError("Failed to find C compiler."), OSError, "install a C compiler and Python's headers"),
        (subprocess.CalledProcessError(1, ["gcc"]), OSError, "install a C compiler and Python's headers"),
        (RuntimeError("out of memory"), RuntimeError, "out of memory"),
    ],
)
def test_a_launcher_that_cannot_be_built_is_told_from_other_faults(program, fault, raised, message, monkeypatch):
    kernel = mock.MagicMock()
    kernel.__getitem__.side_effect = fault
    monkeypatch.setattr(programs, "_compile", lambda *program: kernel)
    monkeypatch.setattr(programs, "_compiled", {})
    with pytest.raises(raised, match=message):
        program((1, 1, 1))


@pytest.mark.gpu
def test_a_real_launch_without_a_c_compiler(tmp_path):
    code = "import qmm, torch; qmm.quantize_activations(torch.ones(1, 128, device='cuda').bfloat16(), 'fp8')"
    process = run_python("-c", code, TRITON_CACHE_DIR=str(tmp_path), CC="no-such-compiler", QMM_BACKEND="triton")
    assert "OSError: Triton could not build its launcher" in process.stderr.splitlines()[-1]
