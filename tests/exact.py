"""Operands of small integers, whose products fp32 sums exactly in any order."""

import torch

import qmm
from qmm.formats import FORMATS, activation_group, ceil_div
from qmm.tensors.sparsity import zero_points
from tests.support import DEVICE, HAS_GPU


def halves_and_ones(kind, shape):
    exponents = torch.randint(-1, 1, shape)
    if kind.scale == "float":
        return exponents.exp2()
    return (0x38 + 8 * exponents if kind.scale == "e4m3" else 127 + exponents).to(torch.uint8)


def small_weight(kind, n, k, seed=0):
    q = kind.random(n, k, seed, "cpu")
    format, values = FORMATS[q.format], torch.randint(-3, 4, (n, k)).float()
    if q.sparse:
        values[qmm.dequantize(q) == 0] = 0
    fields = {"codes": format.element.encode(values)}
    if q.zeros is not None:
        fields["zeros"] = (torch.randint(-4, 5, q.zeros.shape) + format.element.zero_code).to(torch.uint8)
        fields["codes"] = (values + zero_points(fields["zeros"], q.group_size, n, k, slice(0, n))).to(torch.uint8)
    if q.scales is not None:
        fields["scales"] = halves_and_ones(format, q.scales.shape).to(q.scales.dtype)
    if q.global_scale is not None:
        fields["global_scale"] = torch.randint(-1, 2, q.global_scale.shape).exp2()
    return q._replace(**fields)


def small_activations(q, m, dtype):
    values = torch.randint(-2, 3, (m, q.shape[-1])).float()
    if q.act is None:
        return values.to(DEVICE, dtype)
    format, group = FORMATS[q.act], activation_group(q.act, q.group_size, q.format if q.sparse else None)
    scales = halves_and_ones(format, (m, ceil_div(q.shape[-1], group or q.shape[-1])))
    options = {"group_size": group, "dtype": dtype, "sparse": q.sparse}
    return qmm.Activations.from_codes(q.act, format.element.encode(values), scales, **options).to(DEVICE)


def sizes(config):
    """M, N and K: ragged, and with more than one tile. A simulated kernel gets as few as that takes."""
    tile_m, tile_n, steps = config.tile_m or 64, config.tile_n or 64, max(config.split_k or 1, 3)
    if HAS_GPU:
        return 2 * tile_m + 5, 2 * tile_n + 24, 128 * steps + 1064
    return tile_m + 5, tile_n - 8, 128 * steps - 88
