"""What each format is, stated once."""

from dataclasses import dataclass
from typing import Literal

import torch

from qmm.elements import E2M1, E2M3, E3M2, E4M3, E5M2, INT4, INT8, Element, power_of_two
from qmm.errors import check_choice, one_of

GroupSize = int | str | tuple[int, int]
BLOCK = (128, 128)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@dataclass(frozen=True)
class Format:
    name: str
    element: Element
    scale: Literal["float", "e4m3", "e8m0"]
    group_size: GroupSize  # the default; the only one unless the scale is a float
    rounded_to: Element | None = None  # what `element * scale` is rounded to
    activations: bool = True  # whether activations can take this format

    @property
    def sparse_unit(self) -> int:
        """A sparse weight keeps two of every four runs of this many columns."""
        return 2 if self.element == E2M1 else 1

    @property
    def has_zeros(self) -> bool:
        """Whether a weight may have zero points and offsets."""
        return self.element.is_integer and self.scale == "float"

    def decode_scales(self, scales: torch.Tensor) -> torch.Tensor:
        if self.scale == "e4m3":
            return E4M3.decode(scales)
        if self.scale == "e8m0":
            return power_of_two(scales.int() - 127)
        return scales.float()

    def default_group(self, sparse: bool) -> GroupSize:
        """A sparse MMA takes one block scale for the usual number of kept codes, which span twice the columns."""
        check_choice("sparse", sparse, (False, True))
        if sparse and self.rounded_to is not None:
            raise ValueError(f"format must be {one_of(SPARSE_FORMATS)} with sparse=True, got {self.name!r}")
        if not sparse or self.scale == "float":
            return self.group_size
        assert isinstance(self.group_size, int)
        return 2 * self.group_size

    def resolve_group_size(self, group_size: object, sparse: bool = False) -> GroupSize:
        """Check a weight's `group_size`, and fill in the default."""
        choices: list[GroupSize] = [self.default_group(sparse)]
        if group_size is None:
            return choices[0]
        if isinstance(group_size, list):
            group_size = tuple(group_size)
        also = ""
        if self.scale == "float":
            if type(group_size) is int and 0 < group_size < 2**63 and group_size % 16 == 0:
                return group_size
            choices = ["channel", "tensor"] if self.element.is_integer else ["channel", "tensor", BLOCK]
            also = "a positive multiple of 16, "
        for choice in choices:
            if type(choice) is type(group_size) and choice == group_size:
                return choice
        name = "sparse " * sparse + self.name
        raise ValueError(f"group_size for {name} must be {also}{one_of(choices)}, got {group_size!r}")

    def resolve_activation_group(self, group_size: object, sparse: bool = False) -> int | None:
        """Check the `group_size` of activations; None stands for one scale a token."""
        default = self.default_group(sparse)
        if self.scale != "float":
            group = default if group_size is None else group_size
            check_choice(f"group_size for {self.name} activations", group, (self.group_size, self.default_group(True)))
            assert isinstance(group, int)
            return group
        check_choice(f"group_size for {self.name} activations", group_size, (None, "channel", 128))
        return 128 if group_size == 128 else None


FORMATS = {
    format.name: format
    for format in (
        Format("int4", INT4, "float", 128, activations=False),
        Format("int8", INT8, "float", "channel"),
        Format("fp8", E4M3, "float", "channel"),
        Format("fp8_e5m2", E5M2, "float", "channel"),
        Format("nvfp4", E2M1, "e4m3", 16),
        Format("mxfp4", E2M1, "e8m0", 32),
        Format("mxfp6_e2m3", E2M3, "e8m0", 32),
        Format("mxfp6_e3m2", E3M2, "e8m0", 32),
        Format("mxfp8", E4M3, "e8m0", 32),
        Format("mxfp8_e5m2", E5M2, "e8m0", 32),
        Format("int4_fp8", INT4, "e4m3", 128, rounded_to=E4M3, activations=False),
    )
}
ACTIVATION_FORMATS = tuple(name for name, format in FORMATS.items() if format.activations)
SPARSE_FORMATS = tuple(name for name, format in FORMATS.items() if format.rounded_to is None)


def weight_format(name: str) -> Format:
    check_choice("format", name, FORMATS)
    return FORMATS[name]


def activation_format(name: str) -> Format:
    check_choice("format", name, ACTIVATION_FORMATS)
    return FORMATS[name]


def check_act(act: str | None) -> None:
    if act is not None:
        check_choice("act", act, ("none", *ACTIVATION_FORMATS))


def activation_group(act: str, weight_group: GroupSize, sparse_format: str | None = None) -> int | None:
    """The group that `act` is quantized in on its way to a weight with these groups and, if sparse, this format."""
    tied = FORMATS[act].scale == "float" and weight_group == BLOCK
    doubled = sparse_format is not None and FORMATS[sparse_format].scale != "float"
    return FORMATS[act].resolve_activation_group(BLOCK[1] if tied else None, doubled)


def group_extent(group_size: GroupSize, n: int, k: int) -> tuple[int, int]:
    """The rows and columns that one scale covers."""
    if isinstance(group_size, tuple):
        return group_size
    if isinstance(group_size, int):
        return 1, group_size
    return (1 if group_size == "channel" else n), k


def scale_shape(group_size: GroupSize, n: int, k: int) -> tuple[int, int]:
    rows, columns = group_extent(group_size, n, k)
    return ceil_div(n, rows), ceil_div(k, columns)
