"""AWQ in AutoAWQ's `gemm` layout."""

from collections.abc import Mapping

import torch

from qmm.checkpoints.bits import unpack_bits
from qmm.checkpoints.layers import Layer, Parts
from qmm.checkpoints.patterns import Patterns
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.shards import Stored
from qmm.checkpoints.tools.common import Scheme, collect, read_group_size, unless_central
from qmm.errors import FLOAT_DTYPES
from qmm.formats import scale_shape
from qmm.tensors.quantized import Quantized

_WORD = (torch.int32,)


def find_layers(tensors: Mapping[str, Stored], settings: Settings) -> dict[str, Layer]:
    settings.choice(("version", "checkpoint_format", "format"), ("gemm",), "gemm")
    settings.choice(("bits", "w_bit"), (4,), 4)
    scheme = Scheme("int4", read_group_size(settings, ("group_size", "q_group_size")) or 128)
    # Not by substring, as the tool does before quantizing: other writers list `mlp.gate` and quantize `mlp.gate_proj`.
    excluded = Patterns(settings.file).globs(settings.strings("modules_to_not_convert"))
    return collect(tensors, settings, (".qweight", ".qzeros"), lambda _, parts: _layer(parts, scheme), excluded)


def _layer(parts: Parts, scheme: Scheme) -> Layer:
    qweight = parts.take("qweight", _WORD, (None, None))
    k, n = qweight.shape[0], 8 * qweight.shape[1]
    groups = scale_shape(scheme.group_size, n, k)[1]
    scales = parts.take("scales", FLOAT_DTYPES, (groups, n))
    qzeros = parts.take("qzeros", _WORD, (groups, n // 8))

    def read() -> Quantized:
        zeros = unless_central(_unpack(qzeros.read()), 4)
        return Quantized(
            "int4", _unpack(qweight.read()), scales.read().T.contiguous(), group_size=scheme.group_size, zeros=zeros
        )

    return scheme.layer((n, k), parts, read)


def _unpack(words: torch.Tensor) -> torch.Tensor:
    """[K, N / 8] words, whose nibbles are rows 0, 2, 4, 6, 1, 3, 5, 7 of their eight, to [N, K]."""
    k, n = words.shape[0], 8 * words.shape[1]
    return unpack_bits(words, 4, n).view(k, n // 8, 2, 4).permute(1, 3, 2, 0).reshape(n, k).contiguous()
