"""AWQ in AutoAWQ's `gemm` layout."""

from collections.abc import Mapping
from typing import Any

import torch

from qmm.checkpoints.bits import as_bytes, unpack_bits
from qmm.checkpoints.container import Stored
from qmm.checkpoints.layers import Layer, Parts
from qmm.checkpoints.patterns import Patterns
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.tools.common import Scheme, collect, read_group_size, unless_central
from qmm.errors import FLOAT_DTYPES
from qmm.formats import scale_shape
from qmm.tensors.nibbles import Nibbles, transpose_nibbles
from qmm.tensors.quantized import Quantized

_WORD = (torch.int32,)


def find_layers(tensors: Mapping[str, Stored], settings: Settings) -> dict[str, Layer]:
    settings.choice(("version", "checkpoint_format", "format"), ("gemm",), "gemm")
    settings.choice(("bits", "w_bit"), (4,), 4)
    scheme = Scheme("int4", read_group_size(settings, ("group_size", "q_group_size")) or 128)
    # Not by substring, as the tool does before quantizing: other writers list `mlp.gate` and quantize `mlp.gate_proj`.
    excluded = Patterns(settings.file).globs(settings.strings("modules_to_not_convert"))
    return collect(tensors, settings, (".qweight", ".qzeros"), lambda _, parts: describe(parts, scheme), excluded)


def describe(parts: Parts, scheme: Scheme) -> Layer:
    qweight = parts.take("qweight", _WORD, (None, None))
    k, n = qweight.shape[0], 8 * qweight.shape[1]
    groups = scale_shape(scheme.group_size, n, k)[1]
    scales = parts.take("scales", FLOAT_DTYPES, (groups, n))
    qzeros = parts.take("qzeros", _WORD, (groups, n // 8))

    def read() -> Quantized:
        zeros = unless_central(unpack_words(qzeros.read()), 4)
        return weight(qweight.read(), scales=scales.read().T.contiguous(), group_size=scheme.group_size, zeros=zeros)

    return scheme.layer((n, k), parts, read)


def _in_order(columns: torch.Tensor) -> torch.Tensor:
    """[K, N] to [N, K]. The nibbles of a word are rows 0, 2, 4, 6, 1, 3, 5, 7 of their eight."""
    k, n = columns.shape
    return columns.view(k, n // 8, 2, 4).permute(1, 3, 2, 0).reshape(n, k).contiguous()


def unpack_words(words: torch.Tensor) -> torch.Tensor:
    """[K, N / 8] words to [N, K] codes."""
    return _in_order(unpack_bits(words, 4, 8 * words.shape[1]))


def weight(qweight: torch.Tensor, **fields: Any) -> Quantized:
    if len(qweight) % 2:
        return Quantized("int4", unpack_words(qweight), **fields)
    pairs = transpose_nibbles(as_bytes(qweight).unflatten(0, (-1, 2)).mT, 2)
    return Nibbles("int4", _in_order(pairs.flatten(1)), **fields)
