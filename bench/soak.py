"""Many requests of mixed lengths, for `bench serve --soak`. It looks for bad answers and for memory that grows."""

import math
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

AT_ONCE = 64
_ROUNDS = 10
_LONGEST_PROMPT, _LONGEST_ANSWER = 3000, 256


class Request(NamedTuple):
    prompt: list[int]
    tokens: int


class Answer(NamedTuple):
    tokens: int
    log_probability: float


def _request(chooser: random.Random) -> Request:
    """Lengths are even on a log scale, so steps of every size occur."""
    length, tokens = (int(most ** chooser.random()) for most in (_LONGEST_PROMPT, _LONGEST_ANSWER))
    return Request(chooser.choices(range(3, 1000), k=length), tokens)


def run(
    generate: Callable[[list[Request]], list[Answer]], megabytes: Callable[[], Mapping[str, float]], count: int
) -> dict[str, Any]:
    """Growth counts from the end of the first round, in which the allocators find their size."""
    chooser, bad, used = random.Random(0), 0, []
    requests = [_request(chooser) for _ in range(count)]
    for own in (requests[start::_ROUNDS] for start in range(min(_ROUNDS, count))):
        pairs = zip(own, generate(own), strict=True)
        bad += sum(answer.tokens != x.tokens or not math.isfinite(answer.log_probability) for x, answer in pairs)
        used.append(megabytes())
    figures: dict[str, Any] = {"requests": count, "bad_answers": bad}
    figures |= {f"{name}_mb_by_round": [round(x[name], 1) for x in used] for name in used[0]}
    if bad:
        return figures | {"failed": f"{bad} answers were short or not finite"}
    if (growth := used[-1]["tensors"] - used[0]["tensors"]) > 1:
        return figures | {"failed": f"tensors grew by {growth:.0f} MB"}
    return figures
