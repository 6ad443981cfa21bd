"""What a job's code is given, in its own process."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tapwise_export.hardware.leases import Lease
from tapwise_server.jobs.records import Attempt
from tapwise_server.jobs.seats import Host
from tapwise_server.store.store import Store
from tapwise_server.store.tables import claims, jobs

RENEWS = "renews"
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Context:
    store: Store
    attempt: Attempt
    lease: Lease | None
    """The cards that the worker holds for this job."""
    tell: Callable[[dict[str, Any]], None]
    """Sets fields of the job."""
    host: Host | None = None
    """None if the job has no other hosts."""

    @property
    def fence(self) -> sa.Executable:
        """Run it with `.one()` in a transaction that publishes: it fails if the job is no longer ours."""
        return self.attempt.current("running").with_for_update()

    def progress(self, step: int, total: int, stage: str) -> None:
        self.tell({"progress": {"step": step, "total": total, "stage": stage}})

    def advance(self, progress: dict[str, Any]) -> None:
        """For a job that may take days: its time limit starts over."""
        self.tell({"progress": progress, RENEWS: True})

    @contextmanager
    def claim(self, name: str, doing: str) -> Iterator[None]:
        """Of all jobs, one at a time is in the block. A claim ends when its attempt does."""
        told = None
        while holder := self._try_claim(name):
            if holder != told:
                self.tell({"waiting": f"job {holder} is {doing}"})
            told = holder
            time.sleep(_POLL_SECONDS)
        if told:
            self.tell({"waiting": None})
        try:
            yield
        finally:
            ours = (claims.c.job == self.attempt.job, claims.c.delivery == self.attempt.number)
            self.store.database.write(claims.delete().where(claims.c.name == name, *ours))

    def _try_claim(self, name: str) -> str | None:
        """None on success, and otherwise the job that holds it."""
        database, (job, attempt) = self.store.database, self.attempt
        holding = sa.exists().where(
            jobs.c.id == claims.c.job, jobs.c.delivery == claims.c.delivery, jobs.c.state == "running"
        )
        with database.writing() as connection:
            connection.execute(claims.delete().where(claims.c.name == name, ~holding))
            insert = database.insert(claims).values(name=name, job=job, delivery=attempt)
            kept = insert.on_conflict_do_update(index_elements=["name"], set_={"name": name})
            holder = connection.execute(kept.returning(claims.c.job, claims.c.delivery)).one()
        return None if tuple(holder) == self.attempt else str(holder.job)
