"""Jobs as their submitters see them."""

import hashlib
import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import sqlalchemy as sa

from tapwise_server import tracing
from tapwise_server.errors import ConflictError, NotFoundError
from tapwise_server.jobs import records, status
from tapwise_server.jobs.engine import Dispatcher
from tapwise_server.jobs.records import ACTIVE, Job
from tapwise_server.jobs.worker_registry import WorkerRegistry
from tapwise_server.store.database import Database, Outage
from tapwise_server.store.tables import events, jobs

RETRY_SECONDS = 60
"""Or every request for a model that cannot compile would queue a job."""


class JobSpec(NamedTuple):
    """A job that has been checked, and can be queued."""

    kind: str
    request: dict[str, Any]
    queue: str
    steps: int


_WAITING = sa.select(jobs.c.queue).where(jobs.c.state == "queued").distinct()


def fingerprint(submitted: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(submitted, sort_keys=True).encode()).hexdigest()


class JobQueue:
    def __init__(self, database: Database) -> None:
        self._database, self.dispatcher = database, Dispatcher(database)
        self.worker_registry = WorkerRegistry(database)
        self.has_own_worker = False

    def submit(
        self, spec: JobSpec, key: str | None = None, submitted: Mapping[str, Any] | None = None
    ) -> Job:
        """With a key that was used before, the job of that time, provided `submitted` is the same."""
        with self._database.writing() as connection:
            job = self.submit_in(connection, spec, key, submitted)
        return self._explained([job])[0]

    def submit_in(
        self,
        connection: sa.Connection,
        spec: JobSpec,
        key: str | None = None,
        submitted: Mapping[str, Any] | None = None,
    ) -> Job:
        insert = self._database.insert(jobs).values(
            id=uuid.uuid4().hex[:16],
            kind=spec.kind,
            request=spec.request,
            queue=spec.queue,
            state="queued",
            delivery=1,
            crashes=0,
            events=0,
            progress={"step": 0, "total": spec.steps},
            idempotency_key=key,
            fingerprint=fingerprint(submitted or {}),
            created_at=self._database.now,
            traceparent=tracing.traceparent(),
        )
        row = connection.execute(
            insert.on_conflict_do_nothing(index_elements=["idempotency_key"]).returning(jobs)
        ).first()
        if row is None:
            return _same_request(connection.execute(_by_key(key)).one(), submitted)
        self.dispatcher.send(connection, spec.queue, row.id, row.delivery)
        return records.change(self._database, connection, Job(**row._asdict()), state="queued")

    def join_or_submit(self, spec: JobSpec) -> Job:
        """A job with the same request that is unfinished or has just failed, or else a new one."""
        same = (jobs.c.queue == spec.queue, jobs.c.fingerprint == fingerprint(spec.request))
        failed = (jobs.c.state == "failed") & (jobs.c.finished_at > self._database.now - RETRY_SECONDS)
        row = self._database.row(jobs.select().where(jobs.c.state.in_(ACTIVE) | failed, *same).limit(1))
        return self.get(row.id) if row else self.submit(spec, submitted=spec.request)

    def earlier(self, key: str, submitted: Mapping[str, Any]) -> Job | None:
        row = self._database.row(_by_key(key))
        return self._explained([_same_request(row, submitted)])[0] if row else None

    def get(self, job_id: str) -> Job:
        return self._explained([_found(self._database.row(_by_id(job_id)), job_id)])[0]

    def newest(self, limit: int, before: int | None = None, state: str | None = None) -> list[Job]:
        query = jobs.select().order_by(jobs.c.number.desc()).limit(limit)
        query = query if before is None else query.where(jobs.c.number < before)
        query = query if state is None else query.where(jobs.c.state == state)
        return self._explained([Job(**row._asdict()) for row in self._database.rows(query)])

    def active(self, kind: str) -> list[Job]:
        query = jobs.select().where(jobs.c.kind == kind, jobs.c.state.in_(ACTIVE))
        return [Job(**row._asdict()) for row in self._database.rows(query)]

    def queues_with_work(self) -> set[str]:
        return {row.queue for row in self._database.rows(_WAITING)}

    def counts(self) -> dict[tuple[str, str], int]:
        """By kind and state."""
        grouped = (jobs.c.kind, jobs.c.state)
        rows = self._database.rows(sa.select(*grouped, sa.func.count().label("jobs")).group_by(*grouped))
        return {(row.kind, row.state): row.jobs for row in rows}

    def events(self, job: str, after: int, limit: int) -> list[sa.Row[Any]]:
        query = events.select().where(events.c.job == job, events.c.number > after)
        return self._database.rows(query.order_by(events.c.number).limit(limit))

    def cancel(self, job_id: str) -> Job:
        with self._database.writing() as connection:
            job = _found(connection.execute(_by_id(job_id).with_for_update()).first(), job_id)
            if job.state in ACTIVE:
                cancelled = records.change(
                    self._database, connection, job, state="cancelled", delivery=job.delivery + 1
                )
            elif job.state == "cancelled":
                cancelled = job
            else:
                raise ConflictError(f"job {job.id} has already {job.state}, so it cannot be cancelled")
        if job.state == "queued" and not job.waiting:  # one that waits for a device is in a worker's hands
            with suppress(*Outage):  # only tidiness: if a worker gets it, nothing happens
                self.dispatcher.withdraw(job.id, job.delivery)
        return self._explained([cancelled])[0]

    def resume(self, job_id: str) -> Job:
        with self._database.writing() as connection:
            job = _found(connection.execute(_by_id(job_id).with_for_update()).first(), job_id)
            if job.state == "succeeded":
                raise ConflictError(
                    f"job {job.id} has succeeded; only a failed or cancelled job can be resumed"
                )
            if job.state not in ACTIVE:
                job = self.requeue(connection, job, "resumed", crashes=0, error=None, error_type=None)
        return self._explained([job])[0]

    def requeue(self, connection: sa.Connection, job: Job, note: str, delay: float = 0, **values: Any) -> Job:
        self.dispatcher.send(connection, job.queue, job.id, job.delivery + 1, delay)
        values |= {"state": "queued", "delivery": job.delivery + 1, "worker": None}
        values["progress"] = {"step": job.progress["step"], "total": job.progress["total"]}
        return records.change(self._database, connection, job, note, **values)

    def _explained(self, found: list[Job]) -> list[Job]:
        return status.explained(self._database, found, self.has_own_worker)


def _by_id(job_id: str) -> sa.Select[Any]:
    return jobs.select().where(jobs.c.id == job_id if job_id.isalnum() else sa.false())


def _found(row: sa.Row[Any] | None, job_id: str) -> Job:
    if row is None:
        raise NotFoundError(f"unknown job {job_id[:80]!r}")
    return Job(**row._asdict())


def _by_key(key: str | None) -> sa.Executable:
    return jobs.select().where(jobs.c.idempotency_key == key)


def _same_request(row: sa.Row[Any], submitted: Mapping[str, Any] | None) -> Job:
    if row.fingerprint != fingerprint(submitted or {}):
        raise ConflictError(f"this idempotency key was used for another request, which is job {row.id}")
    return Job(**row._asdict())
