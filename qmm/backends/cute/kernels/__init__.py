"""The CuTe kernels, a folder each. `kernel.py` and its mainloops need the DSL; `variant.py` and `spec.py` do not."""

from qmm.backends.cute.kernels.blockscaled.spec import BlockScaledSpec
from qmm.backends.cute.kernels.direct.spec import DirectSpec
from qmm.backends.cute.kernels.mma.spec import MmaSpec
from qmm.backends.cute.kernels.multistage.spec import MultistageSpec
from qmm.backends.cute.kernels.wgmma.spec import WgmmaSpec
from qmm.backends.cute.planning.spec import KernelSpec

_ALL: list[KernelSpec] = [MmaSpec(), MultistageSpec(), WgmmaSpec(), DirectSpec(), BlockScaledSpec()]
SPECS = {spec.variant.name: spec for spec in _ALL}
