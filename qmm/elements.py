"""The scalar types that codes and block scales are made of, with their codecs."""

from dataclasses import dataclass

import torch

_FP32_EXPONENT = 0x7F800000


def power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """Exactly 2**exponent in fp32, for -127..127."""
    return ((exponent.int() + 127) << 23).clamp_min(0x00400000).view(torch.float32)


def floor_log2(x: torch.Tensor) -> torch.Tensor:
    """Exact for positive values; zero gives a number below every float's exponent."""
    return torch.where(x > 0, torch.frexp(x).exponent - 1, -4096)


@dataclass(frozen=True)
class Element:
    """An unsigned integer with a zero point, or a sign-magnitude float if it has exponent bits."""

    name: str
    bits: int
    largest: float
    exponent_bits: int = 0
    top_code: int = 0  # the code of `largest`; magnitudes above it are Inf or NaN
    dtype: torch.dtype = torch.int8  # the torch dtype that is accepted besides uint8

    @property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0

    @property
    def high_bit(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def zero_code(self) -> int:
        return self.high_bit if self.is_integer else 0

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    def decode(self, codes: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        """The fp32 values of finite codes."""
        if self.is_integer:
            return codes.float() - (self.zero_code if zeros is None else zeros.float())
        magnitude = (codes & (self.high_bit - 1)).int()
        exponent = (magnitude >> self.mantissa_bits).clamp_min(1)
        steps = magnitude - ((exponent - 1) << self.mantissa_bits)
        value = steps * power_of_two(exponent - self.bias - self.mantissa_bits)
        return torch.where(codes >= self.high_bit, -value, value)

    def nearest(self, x: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        """The representable value nearest to fp32 `x`: ties to even, saturating."""
        if self.is_integer:
            if zeros is None:
                return x.round().clamp_(-self.high_bit, self.high_bit - 1)
            return x.round().clamp_(-zeros, 2 * self.high_bit - 1 - zeros)
        x = x.clamp(-self.largest, self.largest)
        # Adding a number whose last place is x's step makes the float adder do the rounding.
        rounder = self._binade(x).mul_(1.5 * 2.0 ** (23 - self.mantissa_bits))
        return x.add_(rounder).sub_(rounder)

    def encode(self, x: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        """The uint8 codes of `nearest(x)`; a float keeps its sign when it rounds to zero."""
        value = self.nearest(x, zeros)
        if self.is_integer:
            return value.add_(self.zero_code if zeros is None else zeros).to(torch.uint8)
        binade = self._binade(value)
        steps = value.abs_().div_(binade).mul_(1 << self.mantissa_bits).to(torch.uint8)
        exponent = ((binade.view(torch.int32) >> 23) - (128 - self.bias)).to(torch.uint8)
        sign = x.signbit().to(torch.uint8) << (self.bits - 1)
        return (steps + (exponent << self.mantissa_bits)) | sign

    def _binade(self, x: torch.Tensor) -> torch.Tensor:
        """The power of two at or below |x|, but no less than the smallest normal value."""
        power = (x.view(torch.int32) & _FP32_EXPONENT).view(torch.float32)
        return power.clamp_min_(2.0 ** (1 - self.bias))


INT4 = Element("int4", 4, 7)
INT8 = Element("int8", 8, 127)
E2M1 = Element("e2m1", 4, 6, 2, 0x07, torch.uint8)
E2M3 = Element("e2m3", 6, 7.5, 2, 0x1F, torch.uint8)
E3M2 = Element("e3m2", 6, 28, 3, 0x1F, torch.uint8)
E4M3 = Element("e4m3", 8, 448, 4, 0x7E, torch.float8_e4m3fn)
E5M2 = Element("e5m2", 8, 57344, 5, 0x7B, torch.float8_e5m2)
