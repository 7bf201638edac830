"""How to quantize a whole model."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from qmm.checkpoints.layers import blaming
from qmm.elements import floor_log2, power_of_two
from qmm.errors import check_choice, check_type
from qmm.formats import GroupSize, weight_format
from qmm.nn.selection import matches
from qmm.quantization.scaling import NVFP4_RANGE, outer_scale
from qmm.quantization.weights import quantize_in_chunks
from qmm.tensors.quantized import Quantized

Overrides = Mapping[str, str | Mapping[str, Any]]
_OVERRIDABLE = ("format", "group_size", "symmetric", "method", "sparse", "act")
# Sibling layers that serving engines multiply as one, and which must then share a scheme and a global scale.
FUSED_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


@dataclass(frozen=True)
class Recipe:
    """Checked when it is made, so that a bad option never leaves a model half converted."""

    format: str
    group_size: GroupSize | None
    symmetric: bool
    method: str
    act: str | None
    skip: Sequence[str]
    quantize_head: bool
    sparse: bool

    def __post_init__(self) -> None:
        if not isinstance(self.skip, list | tuple) or not all(isinstance(pattern, str) for pattern in self.skip):
            raise TypeError(f"skip must be a list of module names or patterns, got {self.skip!r}")
        check_choice("quantize_head", self.quantize_head, (False, True))
        with torch.device("cpu"):
            self.quantize(torch.ones(1, 1))

    def quantize(self, w: torch.Tensor, hessian: torch.Tensor | None = None, *, fused: bool = False) -> Quantized:
        """A `fused` NVFP4 layer gets a power of two as its global scale, which an export can move into the others."""
        global_scale = None
        if fused and self.format == "nvfp4" and self.method == "search" and w.ndim == 2:
            amax = torch.stack(w.detach().aminmax()).abs().amax().float().nan_to_num()
            global_scale = power_of_two(floor_log2(outer_scale(amax, NVFP4_RANGE)) + 1)
        options = (self.group_size, self.symmetric, self.method, None, global_scale, self.sparse, self.act)
        return quantize_in_chunks(w, self.format, *options, None, hessian, large=True)

    def changed(self, options: Mapping[str, Any]) -> "Recipe":
        """Another format starts from its own group size, and drops the options that it does not have."""
        for option in options:
            check_choice("each option", option, _OVERRIDABLE)
        kind, fresh = weight_format(options.get("format", self.format)), dict[str, Any]()
        if kind.name != self.format:
            method = "absmax" if self.method == "rceil" and kind.scale != "e8m0" else self.method
            fresh = {"group_size": None, "symmetric": self.symmetric or not kind.has_zeros, "method": method}
        return dataclasses.replace(self, **fresh | dict(options))


class Recipes:
    """A recipe for each layer: that of the first pattern that fits its name, or else `usual`."""

    def __init__(self, usual: Recipe, overrides: Overrides | None) -> None:
        overrides = {} if overrides is None else overrides
        check_type("overrides", overrides, Mapping, "a mapping of module names or patterns to formats or options")
        self.usual, self._by_pattern = usual, dict[str, Recipe]()
        self.record: list[list[Any]] = []  # Pairs, since transformers sorts a config's keys.
        for pattern, change in overrides.items():
            check_type("each pattern in overrides", pattern, str, "a string")
            options = {"format": change} if isinstance(change, str) else change
            check_type(f"overrides[{pattern!r}]", options, Mapping, "a format or a mapping of options")
            with blaming(f"overrides[{pattern!r}]"):
                self._by_pattern[pattern] = usual.changed(options)
            self.record.append([pattern, dict(options)])

    def check(self, keys: Iterable[str]) -> None:
        """Refuse a pattern that would change nothing among the weights of these names."""
        used = {self._pattern(key) for key in keys}
        if unused := [pattern for pattern in self._by_pattern if pattern not in used]:
            raise ValueError(
                f"overrides must hold names or patterns of layers that will be quantized, got {unused[0]!r}, "
                "which fits none, or only those that an earlier pattern takes"
            )

    def of(self, key: str) -> Recipe:
        """`key` is a parameter's name in the model, so that "down_proj" fits fused experts too."""
        pattern = self._pattern(key)
        return self.usual if pattern is None else self._by_pattern[pattern]

    def quantize(self, key: str, w: torch.Tensor, hessian: torch.Tensor | None = None) -> Quantized:
        layer = key.removesuffix(".weight").rpartition(".")[2]
        return self.of(key).quantize(w, hessian, fused=any(layer in names for names in FUSED_SIBLINGS))

    def _pattern(self, key: str) -> str | None:
        return next((pattern for pattern in self._by_pattern if matches(key, pattern)), None)
