"""The places of a job's hosts. A worker takes one for an attempt, and rank 0 speaks for the job."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from tapwise_server.jobs.records import Attempt, Job
from tapwise_server.store.tables import seats


class Host(NamedTuple):
    """One of the processes of a job that has several."""

    rank: int
    among: int
    address: str
    """Where the others reach it."""


def needed_by(job: Job) -> int:
    """Jobs of other kinds, and of earlier releases, name no hosts."""
    return 1 if job.request.get("compile_only") else int(job.request.get("hosts", 1))


def of(attempt: Attempt) -> sa.ColumnElement[bool]:
    return (seats.c.job == attempt.job) & (seats.c.delivery == attempt.number)


def taken(attempt: Attempt) -> sa.Select[Any]:
    return seats.select().where(of(attempt)).order_by(seats.c.rank)
