"""Finding a weight's fastest config for each range of M by timing alone, since the cost models may be wrong here."""

import math
import statistics
from collections.abc import Callable

from qmm.backends import self_check
from qmm.backends.base import Config, config_key
from qmm.backends.tuned import Record
from qmm.cli.workload import Workload
from qmm.errors import UnsupportedError

_GRAPH_US, _MOST_CALLS = 600, 200  # A graph is long enough that launching it does not show.
_CLOSE = 1.1  # A first timing within this factor of the best may be behind by noise alone.
_FINALISTS, _ROUNDS = 5, 3
# One that was this much slower with fewer tokens is skipped, until M has grown by the second factor. More tokens can
# take a little less time, since TMA is slow to fill a tile that is mostly empty.
_HOPELESS, _MOST_GROWTH = 1.25, 1.5
_CLEARLY_FASTER = 0.99  # For less, the planner's pick stays, which keeps a model's kernels few.


class Search:
    """It takes the ranges from the lowest up."""

    def __init__(self, workload: Workload, backend: str) -> None:
        self.workload, self.backend = workload, backend
        self.latest: dict[Config, tuple[int, float]] = {}  # The M that each was last timed at, and its time.
        self.refused: dict[Config, str] = {}
        self.wrong: dict[Config, str] = {}

    def _timer(self, config: Config) -> Callable[[], float] | None:
        if config in self.refused or config in self.wrong:
            return None
        try:
            timer, error = self.workload.timer(self.backend, config)
        except UnsupportedError as refusal:
            self.refused[config] = str(refusal)
            return None
        except RuntimeError as fault:
            fault.add_note(f"while running {config} at M={self.workload.m}")
            raise
        if error <= self_check.allowed_error(self.workload.problem):
            return timer
        self.wrong[config] = f"off by {error:.2g} at M={self.workload.m}"
        return None

    def run(self, m: int, configs: list[Config]) -> Record | None:
        """The planner's pick is the first of `configs`. There is no record if none of them is right."""
        self.workload.resize(m, 1)
        if (probe := next(filter(None, map(self._timer, configs)), None)) is None:
            return None
        self.workload.resize(m, min(math.ceil(_GRAPH_US / probe()), _MOST_CALLS))
        pick, best, finalists = configs[0], math.inf, dict[Config, Callable[[], float]]()
        times = {config: time for config, (at, time) in self.latest.items() if m <= _MOST_GROWTH * at}
        for config in [pick, *sorted(configs[1:], key=lambda config: times.get(config, 0))]:
            if times.get(config, 0) <= _HOPELESS * best and (timer := self._timer(config)):
                finalists[config], times[config] = timer, timer()
                self.latest[config], best = (m, times[config]), min(best, times[config])
                close = sorted((x for x in finalists if times[x] <= _CLOSE * best), key=times.__getitem__)
                finalists = {x: finalists[x] for x in finalists if x == pick or x in close[:_FINALISTS]}
        if not finalists:
            return None

        # They take turns, since the clock moves with the card's power and heat.
        rounds = [[timer() for timer in finalists.values()] for _ in range(_ROUNDS)]
        times = dict(zip(finalists, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        winner = min(times, key=lambda config: times[config] * (_CLEARLY_FASTER if config == pick else 1))
        return Record(config_key(winner), times[winner], times.get(pick), self.workload.dense_time())
