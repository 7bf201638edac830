"""`quant_method: mxfp4`: gpt-oss's stacks of experts."""

from collections.abc import Mapping

import torch

from qmm.checkpoints.bits import unpack_bits
from qmm.checkpoints.container import Stored
from qmm.checkpoints.layers import Layer, Parts
from qmm.checkpoints.patterns import Patterns
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.tools.common import Scheme, collect
from qmm.tensors.quantized import Quantized

_SCHEME = Scheme("mxfp4", 32)


def find_layers(tensors: Mapping[str, Stored], settings: Settings) -> dict[str, Layer]:
    excluded = Patterns(settings.file).globs(settings.strings("modules_to_not_convert"))
    return collect(tensors, settings, ("_blocks", "_scales"), lambda _, parts: _layer(parts), excluded)


def _layer(parts: Parts) -> Layer:
    blocks = parts.take("blocks", (torch.uint8,), (None, None, None, 16))
    experts, n, groups, _ = blocks.shape
    scales = parts.take("scales", (torch.uint8, torch.float8_e8m0fnu), (experts, n, groups))

    def read() -> Quantized:
        return Quantized("mxfp4", unpack_bits(blocks.read().flatten(2), 4, 32 * groups), scales.read())

    return _SCHEME.layer((experts, n, 32 * groups), parts, read)
