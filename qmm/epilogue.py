"""What a product does to its sums before it stores them."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F

from qmm.errors import check_choice

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda gate: F.relu(gate).square(),
    "gpt_oss": lambda gate: gate * torch.sigmoid(1.702 * gate),  # torch.compile takes a literal as constant.
}


@dataclass(frozen=True)
class Epilogue:
    """An activation that a product applies to `a @ w.T + bias`, in fp32.

    With `gated`, even features are the gate and odd ones `up`, and the result is `activation(gate) * up`, of half the
    width. `limit` first caps the gate from above and `up` on both sides. "gpt_oss" multiplies by `up + 1`.
    """

    activation: str | None = None
    _: KW_ONLY
    gated: bool = False
    limit: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, (None, *ACTIVATIONS))
        check_choice("gated", self.gated, (False, True))
        if self.limit is not None and not (type(self.limit) in (int, float) and 0 < self.limit < math.inf):
            raise ValueError(f"limit must be a positive number or None, got {self.limit!r}")
        if not self.gated and (self.limit is not None or self.activation == "gpt_oss"):
            raise ValueError("limit and 'gpt_oss' need a gate, got gated=False")


PLAIN = Epilogue()


def width(epilogue: Epilogue, n: int) -> int:
    """The features of the result, for a weight of `n` rows."""
    if epilogue.gated and n % 2:
        raise ValueError(f"a gated epilogue needs an even N, whose rows alternate between gate and up, got {n}")
    return n // 2 if epilogue.gated else n


def gate(epilogue: Epilogue, x: torch.Tensor, up: torch.Tensor | None) -> torch.Tensor:
    if epilogue.limit is not None and up is not None:
        x, up = x.clamp(max=epilogue.limit), up.clamp(-epilogue.limit, epilogue.limit)
    x = x if epilogue.activation is None else ACTIVATIONS[epilogue.activation](x)
    return x if up is None else x.addcmul(x, up) if epilogue.activation == "gpt_oss" else x * up


def apply(epilogue: Epilogue, y: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    """`epilogue(y) + residual` in plain torch."""
    y = gate(epilogue, y[..., 0::2], y[..., 1::2]) if epilogue.gated else gate(epilogue, y, None)
    return y if residual is None else y + residual
