"""What the tasks have in common: each sample is measured alone, and a tally turns those into scores."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from numpy.typing import NDArray

from tapwise_lowering.errors import InputError


@dataclass(frozen=True)
class Measurement:
    """Of one sample."""

    score: float
    """What the worst samples are picked by."""
    counts: Mapping[str, Any] = field(default_factory=dict)
    """These are summed over the samples."""
    values: Mapping[str, float] = field(default_factory=dict)
    """Each of these is averaged over the samples that have it."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """For the list of the worst samples."""


class Scorer(ABC):
    ranked_by: ClassVar[str]
    """The name of a measurement's `score`."""
    lower_is_better: ClassVar[bool] = False

    @abstractmethod
    def measure(self, result: NDArray[Any], label: NDArray[Any], valid: NDArray[Any]) -> Measurement | None:
        """None if no part of the label counts. Any thread may call it."""

    def metrics(self, counts: Mapping[str, Any], means: Mapping[str, float]) -> dict[str, Any]:
        """The most telling one comes first."""
        return dict(means)


class Tally:
    def __init__(self, scorer: Scorer, worst: int) -> None:
        self._scorer, self._most = scorer, worst
        self._counts: dict[str, Any] = {}
        self._sums: dict[str, float] = {}
        self._seen = Counter[str]()
        self._worst: list[dict[str, Any]] = []
        self._samples = 0

    def add(self, name: str, found: Measurement | None) -> None:
        if found is None:
            return
        self._samples += 1
        self._seen.update(found.values.keys())
        for totals, parts in ((self._counts, found.counts), (self._sums, found.values)):
            for key, part in parts.items():
                totals[key] = totals.get(key, 0) + part
        self._worst.append(
            {"input": name, "metric": self._scorer.ranked_by, "score": found.score, **found.notes}
        )
        if len(self._worst) > 2 * self._most:
            self._keep_worst()

    def result(self) -> dict[str, Any]:
        if not self._samples:
            raise InputError("nothing is left to score: every label is ignored or empty")
        self._keep_worst()
        means = {key: total / self._seen[key] for key, total in self._sums.items()}
        metrics = self._scorer.metrics(self._counts, means)
        return {"samples": self._samples, "metrics": metrics, "worst": self._worst}

    def _keep_worst(self) -> None:
        self._worst.sort(key=lambda entry: entry["score"], reverse=self._scorer.lower_is_better)
        del self._worst[self._most :]
