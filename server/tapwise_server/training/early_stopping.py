"""Whether a validation is better than another, and when a job has stopped getting better."""

from collections.abc import Mapping
from dataclasses import dataclass

from tapwise_server.training import metrics
from tapwise_server.training.recipe import EarlyStop


def gain(metric: str, now: Mapping[str, float], before: Mapping[str, float]) -> float:
    """Positive if `now` is better."""
    rise = now[metric] - before[metric]
    return -rise if metric in metrics.LOWER_IS_BETTER else rise


@dataclass(frozen=True)
class Plateau:
    """A checkpoint keeps it, so that a resumed job stops where an undisturbed one does."""

    level: Mapping[str, float] | None = None
    """The last validation that counted as a gain."""
    length: int = 0
    """The validations since then."""

    def after(self, measured: Mapping[str, float], metric: str, rule: EarlyStop) -> "Plateau":
        if self.level is None or gain(metric, measured, self.level) > rule.min_delta:
            return Plateau(measured)
        return Plateau(self.level, self.length + 1)
