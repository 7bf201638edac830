"""What a codec says of its packing. `layouts.fragments` names the axes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

BY_ROW = "g t1 t0 step1 step0 row odd upper"  # A lane's words each hold four codes of one row.
IN_RUNS = "g upper t1 step1 step0 row t0 odd"  # The same, for a sparse 8-bit MMA, whose four codes are neighbours.


@dataclass(frozen=True)
class Codec:
    name: str  # Its folder's.
    order: str  # The axes of one strip of one chunk, from the slowest.
    registers: int  # The words that a lane holds once it has loaded its part of a chunk.
    dequant_instructions: int  # About what one 16-bit fragment takes, for the planner.
    # These go between bytes in that order, with 4-bit codes two to a byte, and the bytes that are stored.
    pack: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.contiguous
    unpack: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.contiguous
