"""`python -m tools faults` takes minutes, so this only checks that its faults still fit the source."""

import pytest

from tests.support import ROOT
from tools import faults


@pytest.mark.parametrize("fault", faults.FAULTS.values(), ids=faults.FAULTS)
def test_each_fault_has_its_place_and_its_tests(fault):
    source, (file, _, test) = (ROOT / "qmm" / fault.file).read_text(), fault.tests.partition("::")
    assert compile(faults.plant(fault, source), fault.file, "exec") != compile(source, fault.file, "exec")
    assert f"def {test}" in (ROOT / file).read_text()
