"""GPTQ (Frantar et al., 2022): rounding a column at a time, each making up for the errors of those before it.

The scales are fixed beforehand, so the columns may go in order of falling importance and still need no `group_index`.
With the Hessian as `L @ L.T`, the loss is `|(w - q) @ L|^2`. Its term for column j holds only columns from j on, so
going backwards leaves one unknown in each term, and no inverse is needed.
"""

import torch

from qmm.formats import FORMATS, group_extent
from qmm.quantization.moments import factor
from qmm.tensors.quantized import Quantized

_BLOCK = 128  # columns whose errors reach the rest in one product
_BATCH_ELEMENTS = 1 << 27  # Experts go together, since a column costs the same launches however many rows it has.


def round_with_feedback(q: Quantized, w: torch.Tensor, hessian: torch.Tensor, kept: torch.Tensor | None) -> None:
    """Overwrite the codes of `q`. The tensors are stacks, and `kept` marks what pruning left."""
    count, n, k = w.shape
    step = max(1, _BATCH_ELEMENTS // (k * max(n, k)))
    for experts in (slice(start, start + step) for start in range(0, count, step)):
        _round_stack(q._experts(experts), w[experts], hessian[experts], None if kept is None else kept[experts])


def _round_stack(q: Quantized, w: torch.Tensor, hessian: torch.Tensor, kept: torch.Tensor | None) -> None:
    assert q.scales is not None
    kind, (count, n, k), (order, lower) = FORMATS[q.format], w.shape, factor(hessian)
    lower /= lower.diagonal(dim1=-2, dim2=-1).clone()[:, None, :]
    height, width = group_extent(q.group_size, n, k)
    experts, rows = torch.arange(count, device=w.device)[:, None], torch.arange(n, device=w.device) // height
    # From here on tensors are [E, columns, N], which makes a column contiguous.
    scales, zeros = kind.decode_scales(q.scales).mT, None if q.zeros is None else q.zeros.mT.float()
    outer = w.new_ones((), dtype=torch.float32) if q.global_scale is None else q.global_scale
    outer = outer.expand(count, n)[:, None]
    targets = w.mT[experts, order].float().contiguous()
    for stop in range(k, 0, -_BLOCK):
        start = max(0, stop - _BLOCK)
        columns, block = order[:, start:stop], targets[:, start:stop]
        scale = scales[experts, columns // width][..., rows]
        zero = None if zeros is None else zeros[experts, columns // width][..., rows]
        unit = scale * outer if kept is None else scale * outer * kept.mT[experts, columns]
        divisor = torch.where(unit == 0, torch.inf, unit)
        errors = w.mT[experts, columns].float().contiguous()
        # The loop is bound by the host, so its views are made at once.
        shares = lower[:, start:stop, start:stop][..., None].unbind(1)
        steps = zip(*(x.split(1, 1) for x in (block, errors, divisor, unit, scale)), shares, strict=True)
        for j, (target, error, its_divisor, its_unit, its_scale, share) in reversed(list(enumerate(steps))):
            value = kind.element.nearest(target / its_divisor, None if zero is None else zero[:, j, None])
            if kind.rounded_to is not None:
                value = kind.rounded_to.nearest(value.mul_(its_scale)).div_(its_scale)
            block[:, :j].addcmul_(share[:, :j], error.addcmul_(value, its_unit, value=-1))
        q.codes.mT[experts, columns] = kind.element.encode((block / divisor).nan_to_num_(), zero)
        targets[:, :start].baddbmm_(lower[:, start:stop, :start].mT, errors)
