"""The workers, and their heartbeats on the database's clock."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import sqlalchemy as sa

from tapwise_export.hardware import leases
from tapwise_export.hardware.machine import Accelerator
from tapwise_server.store.database import Database
from tapwise_server.store.tables import jobs, seats, workers


@dataclass(frozen=True)
class WorkerInfo:
    id: str
    host: str
    pid: int
    targets: list[str]
    devices: list[str]
    queues: list[str]


class WorkerRegistry:
    def __init__(self, database: Database) -> None:
        self._database = database

    def beat(self, info: WorkerInfo, lease: float, cards: Sequence[Accelerator] = ()) -> None:
        """Each worker states its own lease, so workers with different settings do not evict each other."""
        now = self._database.now
        news = {"expires_at": now + lease, "cards": [asdict(card) for card in leases.usage(cards)]}
        insert = self._database.insert(workers).values(**asdict(info), **news, started_at=now)
        self._database.write(insert.on_conflict_do_update(index_elements=["id"], set_=news))

    def living(self) -> list[dict[str, Any]]:
        described = sa.select(*(column for column in workers.c if column is not workers.c.cards))
        query = described.where(workers.c.expires_at > self._database.now).order_by(workers.c.id)
        led = sa.select(jobs.c.id, jobs.c.worker).where(jobs.c.state == "running")
        seated = sa.select(jobs.c.id, seats.c.worker).where(
            jobs.c.state == "running", seats.c.job == jobs.c.id, seats.c.delivery == jobs.c.delivery
        )
        running = self._database.rows(led.union(seated))
        return [
            {**row._asdict(), "jobs": [job.id for job in running if job.worker == row.id]}
            for row in self._database.rows(query)
        ]

    def cards(self) -> list[tuple[str, dict[str, Any]]]:
        """Each living worker's host with each of its cards, as `leases.Usage` at its last beat."""
        query = sa.select(workers.c.host, workers.c.cards).where(workers.c.expires_at > self._database.now)
        rows = self._database.rows(query.order_by(workers.c.id))
        return [(row.host, card) for row in rows for card in row.cards or ()]

    def queues(self) -> set[str]:
        query = sa.select(workers.c.queues).where(workers.c.expires_at > self._database.now)
        return {queue for (listed,) in self._database.rows(query) for queue in listed}

    def dead(self) -> list[str]:
        query = sa.select(workers.c.id).where(workers.c.expires_at <= self._database.now)
        return [worker for (worker,) in self._database.rows(query)]

    def remove(self, dead: list[str]) -> None:
        expired = workers.c.expires_at <= self._database.now
        self._database.write(workers.delete().where(workers.c.id.in_(dead), expired))
