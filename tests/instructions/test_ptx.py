"""`ptx.asm` keeps a predicate or refuses it."""

import pytest

cutlass = pytest.importorskip("cutlass", reason="this needs the CuTe DSL")
from cutlass import Int32, Int64, cute  # noqa: E402

from qmm.instructions import ptx  # noqa: E402


def test_any_instruction_keeps_its_predicate(tmp_path):
    @cute.kernel
    def kernel(address: Int64):
        lane = cute.arch.lane_idx()
        (value,) = ptx.asm("ld.global.b32 $0, [$1];", address, updates=[lane], when=lane < 3)
        ptx.asm("red.global.add.s32 [$0], $1;", address, value, when=lane > 1)

    @cute.jit
    def launch(address: Int64):
        kernel(address).launch(grid=(1, 1, 1), block=(32, 1, 1))

    cute.compile(launch, Int64(0), options=f"--gpu-arch sm_90a --keep-ptx --dump-dir {tmp_path}")
    (listing,) = tmp_path.glob("*.ptx")
    assert "@on ld.global.b32" in listing.read_text() and "@on red.global.add" in listing.read_text()


@pytest.mark.parametrize(
    ("text", "returns"),
    [("ld.global.b32 $0, [$1];", [Int32]), ("membar.gl; exit;", []), ("{ exit; }", []), ("@p exit;", [])],
)
def test_a_predicate_that_would_not_hold_is_refused(text, returns):
    with pytest.raises(ValueError, match="`when` needs one plain instruction"):
        ptx.asm(text, returns=returns, when=True)
