"""What each version scored on each dataset. A score outlives its job and its dataset, but not its version."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tapwise_server.store.database import Database
from tapwise_server.store.tables import scores
from tapwise_server.store.versions import Version


@dataclass(frozen=True)
class Score:
    dataset: str
    split: str
    kind: str
    """`evaluate`, or `train` for the validation of the job that made the version."""
    job: str
    samples: int | None
    created_at: float
    metrics: dict[str, Any]


@dataclass(frozen=True)
class DetailedScore(Score):
    """Its metrics include those of each class, and the confusion matrix."""

    worst: list[dict[str, Any]]


class Scores:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(
        self,
        connection: sa.Connection,
        version: Version,
        *,
        dataset: str,
        split: str,
        kind: str,
        job: str,
        metrics: Mapping[str, Any],
        samples: int | None = None,
        worst: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """Replaces the version's earlier score of the same dataset, split and kind."""
        lists = {name: value for name, value in metrics.items() if isinstance(value, list)}
        self._database.upsert(
            connection,
            scores,
            model=version.model,
            version=version.version,
            dataset=dataset,
            split=split,
            kind=kind,
            job=job,
            samples=samples,
            metrics={name: value for name, value in metrics.items() if name not in lists},
            details={"metrics": lists, "worst": list(worst)},
            created_at=self._database.now,
        )

    def of(self, version: Version) -> list[Score]:
        """Oldest first, with only the metrics that are single numbers."""
        return [Score(**row._asdict()) for row in self._rows(version)]

    def detailed(self, version: Version) -> list[DetailedScore]:
        found = []
        for row in self._rows(version, scores.c.details):
            details = (fields := row._asdict()).pop("details")
            fields["metrics"] |= details["metrics"]
            found.append(DetailedScore(**fields, worst=details["worst"]))
        return found

    def _rows(self, version: Version, *more: sa.Column[Any]) -> list[sa.Row[Any]]:
        query = sa.select(*(scores.c[name] for name in Score.__dataclass_fields__), *more)
        own = query.where(scores.c.model == version.model, scores.c.version == version.version)
        return self._database.rows(own.order_by(scores.c.created_at))
