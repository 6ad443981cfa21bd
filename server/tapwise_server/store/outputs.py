"""A predict job's shards: who works on each, and its results. A shard is published once, whole."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tapwise_export.format import archive, storage
from tapwise_server.errors import DamagedError
from tapwise_server.store import files
from tapwise_server.store.store import Store
from tapwise_server.store.tables import jobs, shards

Holder = tuple[str, int]
"""A job, and the number of its attempt."""
_IS_HELD = sa.exists().where(
    jobs.c.id == shards.c.holder, jobs.c.delivery == shards.c.delivery, jobs.c.state == "running"
)


class Outputs:
    """Of one job."""

    def __init__(self, store: Store, job: str) -> None:
        self._store, self._job, self._ours = store, job, shards.c.job == job

    def plan(self, parts: Sequence[Sequence[Any]], fence: sa.Executable) -> None:
        rows = [{"number": n, "size": len(cases), "cases": list(cases)} for n, cases in enumerate(parts)]
        with self._store.database.writing() as connection:
            connection.execute(fence).one()
            connection.execute(shards.insert().values(job=self._job), rows)

    def states(self) -> list[sa.Row[Any]]:
        """Each shard's `size`, and its `digest` and `summary` once it is done."""
        query = sa.select(shards.c.size, shards.c.digest, shards.c.summary).where(self._ours)
        return self._store.database.rows(query.order_by(shards.c.number))

    def done(self) -> int:
        """Cases, failed ones included."""
        query = sa.select(sa.func.sum(shards.c.size)).where(self._ours, shards.c.digest.is_not(None))
        return int(self._store.database.rows(query)[0][0] or 0)

    def take(self, holder: Holder) -> tuple[int, list[Any]] | None:
        """The number and the cases of a shard that is not done, and that no running attempt holds."""
        free = sa.select(shards.c.number, shards.c.cases).where(
            self._ours, shards.c.digest.is_(None), ~_IS_HELD
        )
        with self._store.database.writing() as connection:
            # The job's row makes the takers go one at a time.
            job = sa.select(jobs.c.state).where(jobs.c.id == self._job).with_for_update()
            if connection.scalar(job) not in ("queued", "running"):
                return None
            if row := connection.execute(free.order_by(shards.c.number).limit(1)).first():
                taken = shards.update().where(self._ours, shards.c.number == row.number)
                connection.execute(taken.values(holder=holder[0], delivery=holder[1]))
        return (row.number, row.cases) if row else None

    def publish(self, number: int, holder: Holder, path: Path, summary: Mapping[str, Any]) -> None:
        """`path` is a zip file in a scratch folder. It is dropped if another has taken the shard over."""
        digest = storage.digest(path)
        held = (shards.c.number == number, shards.c.holder == holder[0], shards.c.delivery == holder[1])
        update = shards.update().where(self._ours, *held, shards.c.digest.is_(None))
        with self._store.files.adding({_name(digest): path}) as (connection, keep):
            if connection.execute(update.values(digest=digest, summary=dict(summary), cases=[])).rowcount:
                keep(connection, _owner(self._job, number))

    def zipped(self, manifest: str) -> Iterator[bytes]:
        """All shards as one zip file. Every one is checked before the first chunk comes.

        Each shard's last member holds lines of the manifest, and those are joined under the name `manifest`.
        """
        names = [_name(row.digest) for row in self.states()]
        try:
            for name in names:
                self._store.files.check(name)
        except DamagedError as error:
            raise DamagedError(
                f"the output of job {self._job} is damaged ({error}). Submit it again."
            ) from None
        pending = bytearray()
        for chunk in archive.zipped(self._members(names, manifest)):
            pending += chunk
            if len(pending) >= archive.CHUNK:  # each chunk costs its reader a change of thread
                yield bytes(pending)
                pending.clear()
        yield bytes(pending)

    def _members(self, names: Sequence[str], manifest: str) -> Iterator[tuple[str, Iterator[bytes]]]:
        with self._store.scratch.folder(f"the output of job {self._job}") as folder:
            with (folder / "manifest").open("wb") as lines:
                for name in names:
                    self._store.files.fetch(name, path := folder / "shard")
                    with zipfile.ZipFile(path) as shard:
                        *results, last = shard.infolist()
                        lines.write(shard.read(last))
                        yield from ((member.filename, _chunks(shard, member)) for member in results)
                    path.unlink()
            yield manifest, archive.chunks_of(folder / "manifest")

    def forget(self) -> None:
        names = [_name(row.digest) for row in self.states() if row.digest]
        with self._store.database.writing() as connection:
            forget(connection, self._job)
        self._store.files.collect(names)


def forget(connection: sa.Connection, *ids: str) -> None:
    """The shards of these jobs. Their files go at the next collection."""
    gone = connection.execute(
        shards.delete().where(shards.c.job.in_(ids)).returning(shards.c.job, shards.c.number)
    )
    files.release(connection, *[_owner(*row) for row in gone])


def _chunks(shard: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    with shard.open(member) as file:
        yield from iter(lambda: file.read(archive.CHUNK), b"")


def _name(digest: str) -> str:
    return f"outputs/{digest}"


def _owner(job: str, number: int) -> str:
    return f"output {job} {number}"
