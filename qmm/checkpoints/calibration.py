"""Activation scales that calibration left missing or at odds, as it does for experts that few tokens reach."""

import warnings
from collections.abc import Sequence

import torch

from qmm.errors import some_of
from qmm.tensors.concat import stack
from qmm.tensors.quantized import Quantized


def stack_with_gaps(experts: Sequence[Quantized]) -> Quantized:
    """A stack has a scale for every expert or for none, so 0 marks those that lack one until it is `filled`."""
    scales = [0.0 if q.act_scale is None else float(q.act_scale) for q in experts]
    whole = stack([q._replace(act_scale=None) for q in experts])
    return whole._replace(act_scale=whole.codes.new_tensor(scales, dtype=torch.float32)) if any(scales) else whole


def filled(q: Quantized) -> tuple[Quantized, bool]:
    """`q` with the largest of its scales, which clips least, for each that is 0; and whether any was 0 or missing."""
    if q.act_scale is None or not q.act_scale.any():
        return q._replace(act_scale=None), True
    gaps = q.act_scale == 0
    return q._replace(act_scale=torch.where(gaps, q.act_scale.max(), q.act_scale)), bool(gaps.any())


def warn(source: object, missing: Sequence[str], unequal: Sequence[str] = (), unused: Sequence[str] = ()) -> None:
    faults = {
        "an activation scale is missing, zero or infinite in {}, so the largest of the stack's is used, "
        "or else a dynamic one": missing,
        "the fused parts of {} have different activation scales, so the larger is used": unequal,
        "qmm does not use the scales and zero points for attention, the KV cache or activations in {}": unused,
    }
    if told := [fault.format(some_of(names)) for fault, names in faults.items() if names]:
        warnings.warn(f"{source}: {'; '.join(told)}", stacklevel=3)
