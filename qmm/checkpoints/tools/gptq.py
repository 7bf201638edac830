"""GPTQ, as AutoGPTQ, GPTQModel and Optimum write it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from qmm.checkpoints.bits import unpack_bits
from qmm.checkpoints.container import Stored
from qmm.checkpoints.layers import Layer, Parts
from qmm.checkpoints.patterns import Patterns
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.tools.common import collect, integer_scheme, read_group_size, unless_central, unless_in_order
from qmm.errors import FLOAT_DTYPES
from qmm.formats import GroupSize, ceil_div, scale_shape
from qmm.tensors.quantized import Quantized

_WORD = (torch.int32,)
_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class Options:
    """None stands for what the config does not say."""

    version: str
    bits: int | None = None
    group_size: GroupSize | None = None
    desc_act: bool | None = None
    sym: bool | None = None

    def overridden_by(self, settings: Settings) -> "Options":
        desc_act, sym = settings.get("desc_act", bool), settings.get("sym", bool)
        return replace(
            self,
            bits=settings.choice(("bits", "w_bit", "wbits"), range(2, 9), self.bits),
            group_size=read_group_size(settings, ("group_size", "q_group_size")) or self.group_size,
            desc_act=self.desc_act if desc_act is None else desc_act,
            sym=self.sym if sym is None else sym,
        )


def find_layers(tensors: Mapping[str, Stored], settings: Settings) -> dict[str, Layer]:
    settings.choice("is_marlin_format", (False,), False)
    version = settings.choice(("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    base, patterns = Options(version).overridden_by(settings), Patterns(settings.file)
    rules = [
        (patterns.regex(rule[2:]), None)
        if rule.startswith("-:")
        else (patterns.regex(rule.removeprefix("+:")), base.overridden_by(overrides))
        for rule, overrides in settings.sections("dynamic").items()
    ]

    def describe_named(name: str, parts: Parts) -> Layer:
        options = next((options for matches, options in rules if matches(name)), base)
        if options is None:
            raise ValueError(f"{name} is quantized, but dynamic excludes it")
        return describe(parts, options)

    return collect(tensors, settings, (".qweight", ".qzeros"), describe_named)


def unpack_zeros(qzeros: torch.Tensor, bits: int, n: int, version: str) -> torch.Tensor:
    """The zero points as [N, groups]."""
    if version == "gptq" and bits not in _ONE_IN_EACH_FIELD:  # These straddle words, and are offset one by one.
        return (unpack_bits(qzeros, bits, n).T.contiguous() + 1).remainder(2**bits)
    # Version 1 takes 1 off each field by subtracting from the whole word, so a zero point of 0 has borrowed.
    bias = _ONE_IN_EACH_FIELD[bits] if version == "gptq" else 0
    return unpack_bits((qzeros.long() + bias).int(), bits, n).T.contiguous()


def describe(parts: Parts, options: Options) -> Layer:
    assert options.bits is not None
    bits = options.bits
    words, n = parts.take("qweight", _WORD, (None, None)).shape
    take_index = parts.take if options.desc_act else parts.take_if_there
    g_idx = take_index("g_idx", (torch.int32, torch.int64), (None,))
    k = words * 32 // bits if g_idx is None else g_idx.shape[0]
    qweight = parts.take("qweight", _WORD, (ceil_div(k * bits, 32), n))
    # The tools' defaults differ: -1 in AutoGPTQ, and 128 in the others.
    default = "channel" if parts.take("scales", FLOAT_DTYPES, (None, n)).shape[0] == 1 else 128
    scheme = integer_scheme(bits, options.group_size or default)
    groups = scale_shape(scheme.group_size, n, k)[1]
    scales = parts.take("scales", FLOAT_DTYPES, (groups, n))
    qzeros = parts.take("qzeros", _WORD, (groups, ceil_div(n * bits, 32)))

    def read() -> Quantized:
        zeros = unpack_zeros(qzeros.read(), bits, n, options.version)
        if options.sym and (point := int(zeros.min())) == zeros.max() and abs(point - 2 ** (bits - 1)) == 1:
            raise ValueError(
                f"sym is true, but every zero point is {point}, so checkpoint_format is not {options.version!r}"
            )
        group_index = unless_in_order(g_idx.read(), scheme.group_size) if g_idx else None
        if group_index is not None and options.desc_act is False:
            raise ValueError("desc_act is false, but g_idx is not k // group_size")
        points = unless_central(zeros, bits)
        return scheme.weight(
            qweight.read().T,
            k,
            scales=scales.read().T.contiguous(),
            zeros=None if points is None else scheme.widened(points),
            group_index=group_index,
        )

    return scheme.layer((n, k), parts, read)
