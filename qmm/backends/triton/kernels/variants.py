"""The compile-time choices of each kernel, as plain values that kernel code can read."""

from dataclasses import dataclass
from typing import Literal

from qmm.elements import E4M3, Element
from qmm.epilogue import Epilogue
from qmm.layouts.groups import Encoding

Mma = Literal["bfloat16", "float16", "int8", "fp8", "scaled"]


@dataclass(frozen=True)
class Machine:
    interpreted: bool
    capability: int  # 0 without PTX

    @property
    def dependent_launch(self) -> bool:
        return self.capability >= 90


@dataclass(frozen=True)
class Operand:
    """One side of the product."""

    element: Element
    scale: str | None  # how its group scales are stored: "e4m3", "e8m0" or a dtype's name
    group: int


@dataclass(frozen=True)
class Weight(Operand):
    codec: str
    rounded_to: Element | None  # after scaling
    offset_dtype: str | None
    offsets_at: int
    zeros_at: int | None
    record_bytes: int
    block_scaled: bool
    sparse_unit: int | None  # None if dense
    chunk_words: int  # of one strip
    tile_words: int  # of one block

    @staticmethod
    def of(encoding: Encoding) -> "Weight":
        kind, starts = encoding.kind, {name: start for name, (start, _) in encoding.sections.items()}
        scale = kind.scale if encoding.scale_dtype == "uint8" else encoding.scale_dtype
        places = (encoding.offset_dtype, starts.get("offsets", 0), starts.get("zeros"), encoding.record_bytes)
        words = (kind.sparse_unit if encoding.sparse else None, encoding.chunk_bytes // 4, encoding.tile_bytes // 4)
        codes = (kind.element, scale, encoding.group, encoding.codec.name, kind.rounded_to)
        return Weight(*(*codes, *places, encoding.block_scaled, *words))

    @property
    def sparse(self) -> bool:
        return self.sparse_unit is not None

    @property
    def rounded(self) -> bool:
        return self.rounded_to is not None


@dataclass(frozen=True)
class Output:
    """What happens to complete sums."""

    bias: bool
    epilogue: Epilogue
    residual: bool
    aligned: bool  # Whether the rows of the output, and of any residual, are whole multiples of eight elements.

    @property
    def is_plain(self) -> bool:
        return self.epilogue == Epilogue() and not self.residual


@dataclass(frozen=True)
class Product:
    machine: Machine
    weight: Weight
    tokens: Operand | None  # None for 16-bit activations
    mma: Mma
    tile_m: int
    tile_n: int
    tile_k: int
    split: bool
    output: Output
    grouped: bool
    # These are for an expert layer's products. See `base.Routing`.
    routed: bool = False
    gathers: bool = False
    by_slot: bool = False
    widened: bool = False  # Whether 16-bit activations have a scale for each token.
    scale_element: Element = E4M3  # of NVFP4

    @property
    def can_fold(self) -> bool:
        """Whether there is a second mainloop, for a weight that `layouts.rows` finds foldable."""
        return self.weight.scale == "e8m0" and self.mma == "bfloat16" and not self.weight.sparse

    @property
    def kept_k(self) -> int:
        """The weight's codes in a row of one step."""
        return self.tile_k // 2 if self.weight.sparse else self.tile_k


@dataclass(frozen=True)
class Summation:
    machine: Machine
    output: Output
    width: int = 512  # features a program


@dataclass(frozen=True)
class Quantizer:
    machine: Machine
    tokens: Operand
    natural: bool  # the order of the codes
    calibrated: bool
    width: int  # columns a step
    widens: bool  # whether it writes values in place of codes
    scale_element: Element = E4M3  # of NVFP4
