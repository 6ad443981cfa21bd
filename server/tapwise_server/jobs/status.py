"""What a job's row cannot say: what it waits for, that its worker is gone, and where it would resume."""

import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from tapwise_server.jobs import routing
from tapwise_server.jobs.records import ACTIVE, Job
from tapwise_server.jobs.worker_registry import WorkerRegistry
from tapwise_server.store.database import Database
from tapwise_server.store.tables import checkpoints, jobs, seats

_JOBS_NAMED = 3
_SEATED = sa.select(sa.func.count()).where(seats.c.job == jobs.c.id, seats.c.delivery == jobs.c.delivery)
_ACTIVE = sa.select(
    *jobs.c["number", "id", "queue", "state", "waiting"],
    sa.func.coalesce(jobs.c.request["hosts"].as_integer(), 1).label("hosts"),
    _SEATED.scalar_subquery().label("seated"),
).where(jobs.c.state.in_(ACTIVE))


def explained(database: Database, found: Sequence[Job], has_own_worker: bool = False) -> list[Job]:
    """`has_own_worker` says that this process keeps a worker running beside it."""
    steps = _checkpoint_steps(database, found)
    found = [replace(job, checkpoint_step=steps.get(job.id)) for job in found]
    if not (queues := {job.queue for job in found if job.state in ACTIVE}):
        return found
    living = WorkerRegistry(database).living()
    others = database.rows(_ACTIVE.where(jobs.c.queue.in_(queues)))
    is_starting = has_own_worker and all(worker["host"] != socket.gethostname() for worker in living)
    return [_with_reason(job, living, others, is_starting) if job.state in ACTIVE else job for job in found]


def _with_reason(
    job: Job, living: Sequence[dict[str, Any]], active: Sequence[sa.Row[Any]], is_starting: bool
) -> Job:
    serving = {worker["id"]: worker for worker in living if job.queue in worker["queues"]}
    unserved = "the server's own worker is starting" if is_starting else routing.unserved(job.queue)
    if job.state == "running":
        if any(worker["id"] == job.worker for worker in living):
            return job
        outlook = "another worker is about to take it over" if serving else unserved
        return replace(job, worker_gone=True, waiting=f"its worker {job.worker} is gone, and {outlook}")
    if not serving:
        return replace(job, waiting=unserved)
    same = [other for other in active if other.queue == job.queue]
    ids = {other.id for other in same}
    running = [each for worker in serving.values() for each in worker["jobs"] if each in ids]
    queued = [other for other in same if other.state == "queued" and other.number < job.number]
    running += [other.id for other in queued for _ in range(_places_held(other))]
    places = sum(routing.places(job.queue, worker["devices"]) for worker in serving.values())
    if job.waiting or len(running) < places:
        return job  # its worker has given a reason, or is about to start it
    ahead = sum(not other.waiting for other in queued)
    distinct = list(dict.fromkeys(running))  # a job with several hosts takes a place on each
    named = " or ".join(distinct[:_JOBS_NAMED]) + " or another" * (len(distinct) > _JOBS_NAMED)
    behind = f", behind {ahead} other queued job{'s' * (ahead > 1)}" if ahead else ""
    return replace(job, waiting=f"it waits for job {named} to end{behind}")


def _places_held(queued: sa.Row[Any]) -> int:
    """A job that waits for a device is in a worker's hands. One with several hosts holds only its seats."""
    return int(queued.seated if queued.hosts > 1 else queued.waiting is not None)


def _checkpoint_steps(database: Database, found: Sequence[Job]) -> dict[str, int]:
    if not (ids := [job.id for job in found if job.kind == "train" and job.state != "succeeded"]):
        return {}
    last = checkpoints.select().where(checkpoints.c.job.in_(ids), checkpoints.c.role == "last")
    return dict.fromkeys(ids, 0) | {row.job: row.notes["step"] for row in database.rows(last)}
