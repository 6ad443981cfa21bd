"""Gang scheduling: the workers of a job with several hosts start together, or not at all.

DBOS delivers such an attempt once for each host, so each host uses up a worker's place in the queue. The
first worker takes a seat and sends the other deliveries, and the last one to take a seat starts the job.

Waiting workers could deadlock, with each job holding some that another needs. So only the oldest job that the
pool is large enough for may hold any. The others give theirs up, and their deliveries come again later.
"""

import socket
from collections.abc import Mapping, Sequence
from ipaddress import ip_address
from typing import Any

import sqlalchemy as sa

from tapwise_lowering.errors import InputError
from tapwise_server.jobs import records, routing, seats
from tapwise_server.jobs.queue import JobQueue
from tapwise_server.jobs.records import Attempt, Job
from tapwise_server.jobs.seats import Host
from tapwise_server.store import tables
from tapwise_server.store.database import Database

AGAIN_SECONDS = 2
"""After which a delivery that found no seat comes again."""
_QUEUED = tables.jobs.select().where(tables.jobs.c.state == "queued", tables.jobs.c.kind == "train")


class Gangs:
    """As one worker takes part in them."""

    def __init__(self, worker: str, database: Database, job_queue: JobQueue) -> None:
        self._worker, self._database, self._job_queue = worker, database, job_queue

    def may_gather(self, attempt: Attempt, job: Job) -> bool:
        """If it may not, this ends the worker's part in the attempt, and the job says why it waits."""
        if (why := self._obstacle(attempt, job)) is None:
            return True
        with self._database.writing() as connection:
            if not (queued := records.locked(connection, attempt.current("queued"))):
                return False
            if connection.execute(tables.seats.delete().where(seats.of(attempt))).rowcount:
                self._job_queue.requeue(connection, queued, why, AGAIN_SECONDS, waiting=why)
                return False
            self._deliver(connection, queued, AGAIN_SECONDS)
            if queued.waiting != why:
                records.change(self._database, connection, queued, waiting=why)
        return False

    def sit(self, attempt: Attempt) -> int | None:
        """This worker's rank, if it gets a seat."""
        with self._database.writing() as connection:
            if not (job := records.locked(connection, attempt.current("queued"))):
                return None
            seated = [seat.worker for seat in connection.execute(seats.taken(attempt))]
            if self._worker in seated:  # it has a place for each of its cards, but is one host
                self._deliver(connection, job, AGAIN_SECONDS)
                return None
            rank, count = len(seated), seats.needed_by(job)
            seat = {"job": job.id, "delivery": job.delivery, "rank": rank, "worker": self._worker}
            connection.execute(tables.seats.insert().values(seat))
            for _ in range(count - 1 if rank == 0 else 0):
                self._deliver(connection, job)
            if rank == count - 1:
                started = {"state": "running", "worker": seated[0], "started_at": self._database.now}
                records.change(self._database, connection, job, **started)
            else:
                why = f"it has {rank + 1} of its {count} workers, and waits for more to be free"
                records.change(self._database, connection, job, waiting=why)
        return rank

    def leave(self, attempt: Attempt) -> None:
        self._database.write(
            tables.seats.delete().where(seats.of(attempt), tables.seats.c.worker == self._worker)
        )

    def host(self, attempt: Attempt, job: Job, rank: int, address: str | None) -> Host:
        """Without an `address`, the hosts of one machine meet on loopback, and others by their names."""
        seated = sa.select(tables.seats.c.worker).where(seats.of(attempt))
        machines = sa.select(tables.workers.c.host).where(tables.workers.c.id.in_(seated)).distinct()
        if address is None:
            address = "127.0.0.1" if len(self._database.rows(machines)) <= 1 else self._own_address()
        return Host(rank, seats.needed_by(job), address)

    def _own_address(self) -> str:
        name, remedy = socket.gethostname(), f"Start the worker {self._worker} with --peer-address."
        try:
            address = socket.gethostbyname(name)
        except OSError:
            raise InputError(f"hosts: the name {name!r} has no address. {remedy}") from None
        if ip_address(address).is_loopback:
            raise InputError(f"hosts: {name!r} is {address}, which other machines cannot reach. {remedy}")
        return address

    def _deliver(self, connection: sa.Connection, job: Job, delay: float = 0) -> None:
        self._job_queue.dispatcher.send(connection, job.queue, job.id, job.delivery, delay, again=True)

    def _obstacle(self, attempt: Attempt, job: Job) -> str | None:
        living = self._job_queue.worker_registry.living()
        seated = {seat.worker for seat in self._database.rows(seats.taken(attempt))}
        if gone := seated - {worker["id"] for worker in living}:
            return f"its worker {min(gone)} stopped answering"
        if (missing := _missing(job, living)) > 0:
            count = seats.needed_by(job)
            return (
                f"it needs {count} workers, and the pool has {count - missing} that could take it. "
                f"Start {missing} more with `tapwise worker`."
            )
        older = _QUEUED.where(tables.jobs.c.number < job.number).order_by(tables.jobs.c.number)
        for other in (Job(**row._asdict()) for row in self._database.rows(older)):
            competes = seats.needed_by(other) > 1 and _platform(other) == _platform(job)
            if competes and _missing(other, living) <= 0:
                return f"it waits behind job {other.id}, which also needs several workers"
        return None


def _missing(job: Job, living: Sequence[Mapping[str, Any]]) -> int:
    return seats.needed_by(job) - sum(job.queue in worker["queues"] for worker in living)


def _platform(job: Job) -> str | None:
    """The queues of `cuda` and of `cuda:h100` share their cards."""
    return device.platform if (device := routing.device_of(job.queue)) else None
