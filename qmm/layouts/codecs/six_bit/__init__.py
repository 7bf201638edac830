"""FP6: the words of `byte`, by k-step and then row, with a code in the top of each byte.

Every fourth word is dealt out to the spare bits of the three before it, which leaves three planes of two words a lane.
"""

import torch

from qmm.layouts.codecs.codec import BY_ROW, IN_RUNS, Codec


def _pack(lanes: torch.Tensor) -> torch.Tensor:
    *kept, dealt = lanes.reshape(-1, 32, 2, 4, 4).unbind(3)
    return torch.stack([word << 2 | (dealt >> 2 * i) & 3 for i, word in enumerate(kept)], dim=1)


def _unpack(stored: torch.Tensor) -> torch.Tensor:
    kept = stored.view(-1, 3, 32, 2, 4).unbind(1)
    dealt = (kept[0] & 3) | (kept[1] & 3) << 2 | (kept[2] & 3) << 4
    return torch.stack([*(word >> 2 for word in kept), dealt], dim=3)


DENSE, SPARSE = (Codec("six_bit", order, 8, 16, _pack, _unpack) for order in (BY_ROW, IN_RUNS))
