"""A job's row and its events, which change together."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import sqlalchemy as sa
from pydantic import Field

from tapwise_server.store.database import Database, Internal
from tapwise_server.store.tables import events, jobs

ACTIVE = ("queued", "running")
State = Literal["queued", "running", "succeeded", "failed", "cancelled"]


@dataclass(frozen=True)
class Job:
    number: Internal[int]
    id: str
    kind: str
    request: dict[str, Any]
    queue: Internal[str]
    state: State
    delivery: Internal[int]
    """The number of its current attempt, under its column's name."""
    crashes: int
    events: Internal[int]
    progress: Annotated[dict[str, Any], Field(description="`step` and `total`, and what the kind adds.")]
    idempotency_key: Internal[str | None]
    fingerprint: Internal[str | None]
    """Of the request as it was submitted."""
    worker: str | None
    waiting: str | None
    result: dict[str, Any] | None
    error: str | None
    created_at: float
    started_at: float | None
    finished_at: float | None
    error_type: Literal["too_large", "bad_input"] | None
    """Where the job's own code knew its error for one."""
    traceparent: Internal[str | None]
    """Of the span that queued it."""
    worker_gone: Annotated[bool, Field(description="It counts as running, but its worker has died.")] = field(
        default=False, kw_only=True
    )
    checkpoint_step: Annotated[
        int | None, Field(description="The step from which an unfinished training job would resume.")
    ] = field(default=None, kw_only=True)


class Attempt(NamedTuple):
    """The right to run a job. It ends when the job's attempt number moves on."""

    job: str
    number: int

    def current(self, *states: str) -> sa.Select[Any]:
        """Finds the job's row while this attempt holds."""
        return jobs.select().where(
            jobs.c.id == self.job, jobs.c.delivery == self.number, jobs.c.state.in_(states)
        )


def locked(connection: sa.Connection, query: sa.Select[Any]) -> Job | None:
    row = connection.execute(query.with_for_update()).first()
    return Job(**row._asdict()) if row else None


def change(
    database: Database, connection: sa.Connection, job: Job, note: str | None = None, **values: Any
) -> Job:
    """Update a locked job, and tell of it in an event."""
    if (state := values.get("state")) is not None:
        values = {"waiting": None, "finished_at": None if state in ACTIVE else database.now, **values}
    update = jobs.update().where(jobs.c.id == job.id).values(**values, events=job.events + 1)
    job = Job(**connection.execute(update.returning(jobs)).one()._asdict())
    data = {name: getattr(job, name) for name in ("state", "progress", "waiting", "error", "result")}
    event = {"job": job.id, "number": job.events, "type": "state" if state else "progress"}
    connection.execute(events.insert().values(**event, at=database.now, data={**data, "note": note}))
    return job
