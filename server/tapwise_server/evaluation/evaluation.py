"""One model's evaluation on one dataset, whichever kind of dataset that is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any, TypeAlias

from tapwise_export.media import batching
from tapwise_export.media.batching import Stages
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_server.evaluation.options import Options
from tapwise_server.evaluation.scorer import Measurement, Scorer, Tally

Measured: TypeAlias = Sequence[tuple[str, Measurement | None]]
"""Samples by their names."""


class Evaluation(ABC):
    """Making one reads no file and runs no model, so a server can refuse a job when it is submitted."""

    options: Options
    scorer: Scorer
    split: str
    total: int
    """The number of samples."""

    @abstractmethod
    def opened(
        self, model: LoadedModel, path: Path, scratch: Path
    ) -> AbstractContextManager[tuple[Iterable[Any], Stages[Any]]]:
        """The items of work, and the stages that turn each into a `Measured`."""

    def run(
        self, model: LoadedModel, path: Path, scratch: Path, progress: Callable[[int, int], None]
    ) -> dict[str, Any]:
        """A sample that cannot be read ends it, since scores of different samples cannot be compared."""
        tally, done = Tally(self.scorer, self.options.worst), 0
        with (
            self.opened(model, path, scratch) as (items, stages),
            closing(batching.outcomes(items, stages, lambda *_: progress(done, self.total))) as outcomes,
        ):
            for _, outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome
                for name, measurement in outcome:
                    tally.add(name, measurement)
                progress(done := done + len(outcome), self.total)
        return {"split": self.split, **tally.result()}
