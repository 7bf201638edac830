"""Matching layer names against a config's patterns, in bounded time and memory."""

import math
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from qmm.checkpoints.documents import brief

MOST_LENGTH = 20_000  # of one pattern, since some compile in quadratic time
MOST_CHARACTERS = 1_000_000  # of all patterns together, with their repeats written out
MOST_MATCH_SECONDS = 1.0
MOST_SECONDS = 5.0  # for all compiling and matching, on top of an allowance for each name
SECONDS_PER_NAME = 0.002
Matcher = Callable[[str], bool]


class Patterns:
    """Compiles the patterns of one config. They share their limits, so that many slow ones cannot add up."""

    def __init__(self, file: Path) -> None:
        self._file, self._characters, self._seconds = file, 0, 0.0
        self._names: set[str] = set()

    def regex(self, pattern: str) -> Matcher:
        """Matches from the start of a name, as the tools' `re.match` does."""
        if len(pattern) > MOST_LENGTH:
            raise ValueError(f"{self._file}: the pattern {brief(pattern)} passes the limit of {MOST_LENGTH} characters")
        # Verbose mode could hide a repeat's count, and full case folding makes each range cost milliseconds.
        if flag := re.search(r"\(\?[\w-]*([xfV])", pattern):
            raise ValueError(
                f"{self._file}: the pattern {brief(pattern)} has the flag {flag[1]}, which qmm does not read"
            )
        return self._compile(pattern, pattern, _written_out_length(pattern))

    def globs(self, entries: Iterable[str]) -> Matcher:
        """Matches a whole name against any of `entries`, in which `*` and `?` are wildcards."""
        entries = set(entries)
        wild = sorted(entry for entry in entries if "*" in entry or "?" in entry)
        if not wild:
            return entries.__contains__
        self._charge(wild, sum(map(len, wild)))
        source = "|".join(re.escape(entry).replace(r"\*", ".*").replace(r"\?", ".") for entry in wild)
        matches = self._compile(wild, rf"(?:{source})\Z", 0)
        return lambda name: name in entries or matches(name)

    def _charge(self, shown: object, length: int) -> None:
        self._characters += length
        if self._characters > MOST_CHARACTERS:
            raise ValueError(
                f"{self._file}: with {brief(shown)}, its patterns pass the limit of {MOST_CHARACTERS} characters, "
                "counting each repeat"
            )

    def _compile(self, shown: object, source: str, length: int) -> Matcher:
        import regex  # unlike `re` it has timeouts; most configs have no pattern, and need not wait for the import

        self._charge(shown, length + 20)  # even an empty pattern takes as long to compile as that many characters
        if self._seconds > MOST_SECONDS:
            raise ValueError(f"{self._file}: its patterns take too long to compile")
        start = time.perf_counter()
        try:
            compiled = regex.compile(source, cache_pattern=False)
        except (regex.error, ValueError, KeyError, RecursionError, OverflowError) as error:
            raise ValueError(f"{self._file}: {brief(shown)} is not a valid pattern ({error})") from error
        self._seconds += time.perf_counter() - start

        def matches(name: str) -> bool:
            self._names.add(name)
            left = MOST_SECONDS + SECONDS_PER_NAME * len(self._names) - self._seconds
            start = time.perf_counter()
            try:
                return compiled.match(name, timeout=max(0, min(left, MOST_MATCH_SECONDS))) is not None
            except (TimeoutError, MemoryError) as error:
                raise ValueError(f"{self._file}: the pattern {brief(shown)} takes too long to match") from error
            finally:
                self._seconds += time.perf_counter() - start

        return matches


def _written_out_length(pattern: str) -> int:
    """An upper bound. Compiling has no timeout, and copies what is repeated once for each time that it must occur."""
    # Repeats multiply only when they nest, and only a group can hold another.
    repeats = re.findall(r"([)}]?)(?:\+|\{0*(\d+))", pattern)
    copies = [(bool(group), int(count[:9] or 1) + 1) for group, count in repeats]
    grouped = [count for group, count in copies if group and count > 1][:64]
    return len(pattern) * math.prod(grouped) * max((count for group, count in copies if not group), default=1)
