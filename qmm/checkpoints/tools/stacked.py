"""Other tools' stacks of experts, read as one layer for each expert, so that no reader need know of them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from qmm.checkpoints import calibration
from qmm.checkpoints.container import Stored
from qmm.checkpoints.layers import Layer, Parts
from qmm.tensors.quantized import Quantized

_COMPANION = re.compile(r"(.+?)_(?:weight_)?(scale|scale_inv|scale_2|(?:input|activation)_scale|bias)")


def with_usual_names(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """The tensors under a linear layer's names.

    A stack of codes is often a bare parameter, `<stack>`, beside `<stack>_scale_inv` and the like. DeepSeek V4 calls
    a weight's scale `<layer>.scale`.
    """

    def holds_codes(name: str, ranks: tuple[int, ...]) -> bool:
        return name in tensors and tensors[name].dtype.itemsize == 1 and len(tensors[name].shape) in ranks

    renamed = {}
    for name in tensors:
        match = _COMPANION.fullmatch(name)
        if match and not match[1].endswith(".weight") and holds_codes(match[1], (3,)):
            renamed[match[1]] = f"{match[1]}.weight"
            renamed[name] = f"{match[1]}.{'weight_' * match[2].startswith('scale')}{match[2]}"
        elif name.endswith(".scale") and holds_codes(name.removesuffix("scale") + "weight", (2, 3)):
            renamed[name] = name.removesuffix("scale") + "weight_scale_inv"
    return {name if renamed.get(name, name) in tensors else renamed[name]: stored for name, stored in tensors.items()}


def describe_stack(parts: Parts, count: int, describe: Callable[[Parts], Layer], transposed: bool) -> Layer:
    """A stack is [E, N, K] or [E, K, N]. `transposed` is the tool's habit, which only the scales' shapes overrule."""
    try:
        first = describe(parts.expert(0, count, transposed))
    except ValueError as error:
        try:
            first = describe(parts.expert(0, count, transposed := not transposed))
        except ValueError:
            raise ValueError(f"in each of {count} experts, {error}") from error

    def read() -> Quantized:
        experts = [describe(parts.expert(index, count, transposed)).read()._widened() for index in range(count)]
        return calibration.stack_with_gaps(experts)

    whole = tuple(part.shard.tensors[part.name] for part in first.parts)
    return replace(first, shape=(count, *first.shape), parts=whole, read=read)
