"""The last minutes of a version's requests: how many came, how many failed, and how long they took."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

INTERVAL_SECONDS, INTERVALS = 10, 90
_BINS_AN_OCTAVE = 16
"""So a percentile is within 2.2% of the true one."""
_SHORTEST_SECONDS = 1e-6


@dataclass(slots=True)
class _Interval:
    number: int
    failures: int = 0
    latencies: Counter[int] = field(default_factory=Counter)
    """How many answers fell in each bin."""


@dataclass(frozen=True)
class Summary:
    requests: int
    """The failures too."""
    failures: int
    p50_seconds: float | None
    p99_seconds: float | None


class Traffic:
    """On the event loop only."""

    def __init__(self) -> None:
        self.intervals: deque[_Interval] = deque(maxlen=INTERVALS + 1)

    def answered(self, seconds: float) -> None:
        self._current().latencies[round(math.log2(seconds + _SHORTEST_SECONDS) * _BINS_AN_OCTAVE)] += 1

    def failed(self) -> None:
        self._current().failures += 1

    def _current(self) -> _Interval:
        number = _now()
        if not self.intervals or self.intervals[-1].number != number:
            self.intervals.append(_Interval(number))
        return self.intervals[-1]


def history(versions: Iterable[Traffic]) -> list[Summary]:
    """Of all the versions together, oldest first. The last interval has not ended yet."""
    by_number: dict[int, list[_Interval]] = {number: [] for number in _window()}
    for traffic in versions:
        for interval in traffic.intervals:
            by_number.get(interval.number, []).append(interval)
    return [_summary(intervals) for intervals in by_number.values()]


def total(versions: Iterable[Traffic]) -> Summary:
    """Over the whole of `history`."""
    window = _window()
    return _summary([each for traffic in versions for each in traffic.intervals if each.number in window])


def elapsed_seconds() -> float:
    """Of the interval that has not ended yet."""
    return time.monotonic() % INTERVAL_SECONDS


def _now() -> int:
    return int(time.monotonic() // INTERVAL_SECONDS)


def _window() -> range:
    return range((now := _now()) - INTERVALS, now + 1)


def _summary(intervals: list[_Interval]) -> Summary:
    latencies: Counter[int] = Counter()
    for interval in intervals:
        latencies.update(interval.latencies)
    failures = sum(interval.failures for interval in intervals)
    return Summary(latencies.total() + failures, failures, *(_percentile(latencies, p) for p in (0.5, 0.99)))


def _percentile(latencies: Counter[int], share: float) -> float | None:
    left = share * latencies.total()
    for place, count in sorted(latencies.items()):
        if (left := left - count) <= 0:
            return float(2 ** (place / _BINS_AN_OCTAVE))
    return None
