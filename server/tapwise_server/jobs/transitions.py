"""What a worker does to a job's row. Each change holds only while the worker's attempt does."""

from typing import Any

import sqlalchemy as sa

from tapwise_server.jobs import records
from tapwise_server.jobs.queue import JobQueue
from tapwise_server.jobs.records import ACTIVE, Attempt, Job
from tapwise_server.store.database import Database
from tapwise_server.store.tables import jobs, seats, workers

MAX_CRASHES = 3


class Transitions:
    def __init__(self, database: Database, job_queue: JobQueue) -> None:
        self._database, self._job_queue = database, job_queue

    def current(self, attempt: Attempt) -> Job | None:
        row = self._database.row(attempt.current(*ACTIVE))
        return Job(**row._asdict()) if row else None

    def start(self, attempt: Attempt, worker: str) -> Job | None:
        with self._database.writing() as connection:
            job = records.locked(connection, attempt.current(*ACTIVE))
            if job is not None and job.state == "queued":
                now = self._database.now
                return records.change(
                    self._database, connection, job, state="running", worker=worker, started_at=now
                )
            if job is not None and job.worker != worker:  # DBOS took this attempt from a dead worker
                self._crashed(connection, job, _died(job.worker))
                return None
            return job

    def update(self, attempt: Attempt, **values: Any) -> None:
        with self._database.writing() as connection:
            if job := records.locked(connection, attempt.current(*ACTIVE)):
                records.change(self._database, connection, job, **values)

    def hand_back(self, attempt: Attempt, note: str, delay: float = 0, **values: Any) -> None:
        """Through no fault of the job's, so it is not counted."""
        with self._database.writing() as connection:
            if job := records.locked(connection, attempt.current(*ACTIVE)):
                self._job_queue.requeue(connection, job, note, delay, **values)

    def crashed(self, attempt: Attempt, cause: str) -> None:
        with self._database.writing() as connection:
            if job := records.locked(connection, attempt.current("running")):
                self._crashed(connection, job, cause)

    def take_over(self) -> None:
        """Every job with a worker that is not alive, even one that has left the registry altogether."""
        seated = (seats.c.job == jobs.c.id) & (seats.c.delivery == jobs.c.delivery)
        worker = sa.func.coalesce(seats.c.worker, jobs.c.worker)
        alive = sa.select(workers.c.id).where(workers.c.expires_at > self._database.now)
        running = sa.select(jobs.c.id, jobs.c.delivery, worker.label("worker")).outerjoin(seats, seated)
        for row in self._database.rows(running.where(jobs.c.state == "running", worker.not_in(alive))):
            self.crashed(Attempt(row.id, row.delivery), _died(row.worker))

    def _crashed(self, connection: sa.Connection, job: Job, cause: str) -> None:
        crashes = job.crashes + 1
        if crashes < MAX_CRASHES:
            self._job_queue.requeue(connection, job, cause, crashes=crashes)
        else:
            error = f"the job's process died {crashes} times. The last time, {cause}"
            records.change(self._database, connection, job, state="failed", crashes=crashes, error=error)


def _died(worker: str | None) -> str:
    return f"its worker {worker} stopped answering"
