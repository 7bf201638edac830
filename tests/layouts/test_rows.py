import pytest
import torch

import qmm
from tests.support import BACKENDS, BF16, DEVICE


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_huge_global_scale_leaves_no_room_to_fold(backend):
    codes, scales = torch.full((1, 128), 9, dtype=torch.uint8), torch.full((1, 1), 2.0**-20, dtype=BF16)
    packed = qmm.pack(qmm.Quantized("int4", codes, scales, global_scale=2.0**112).to(DEVICE))
    a = torch.full((1, 128), 2.0**-80, dtype=BF16, device=DEVICE)
    assert qmm.matmul(a, *packed, backend=backend).item() == 524288
