"""Training jobs' checkpoints: the `last` of each, and its `best`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tapwise_export.format import archive, storage
from tapwise_export.format.storage import Arrays
from tapwise_server.errors import DamagedError, NotFoundError
from tapwise_server.store import files
from tapwise_server.store.store import Store
from tapwise_server.store.tables import checkpoints, jobs, versions

_NO_ROW = sa.select(1).where(sa.false())


class Checkpoints:
    """Of one job."""

    def __init__(self, store: Store, job: str, fence: sa.Executable = _NO_ROW) -> None:
        """Saving needs a query `fence` that finds a row: that the job is still this process's."""
        self._store, self._job, self._fence = store, job, fence

    def notes(self, role: str) -> dict[str, Any] | None:
        return row.notes if (row := self._find(role)) else None

    def chunks(self, role: str) -> Iterator[bytes]:
        """The file is checked before the first chunk comes."""
        if self._find(role) is None:
            raise NotFoundError(
                f"job {self._job} has no {role} checkpoint. One that has succeeded keeps none."
            )
        with self._fetched(role) as path:
            yield from archive.chunks_of(path)

    def load(self, role: str) -> Arrays:
        with self._fetched(role) as path:
            return storage.read_tensors(path)

    @contextmanager
    def _fetched(self, role: str) -> Iterator[Path]:
        with self._store.scratch.folder() as folder:
            try:
                if (row := self._find(role)) is None:
                    raise DamagedError("there is none")
                self._store.files.fetch(_name(row.digest), folder / role)
            except DamagedError as error:
                raise DamagedError(
                    f"the job's {role} checkpoint is missing or damaged ({error}). To start over, "
                    f"DELETE /api/v1/jobs/{self._job}/checkpoint and resume the job."
                ) from None
            yield folder / role

    def save(self, tensors: Arrays, notes: Mapping[str, Any], roles: Sequence[str]) -> None:
        store, job = self._store, self._job
        with store.scratch.folder(f"a checkpoint of job {job}") as folder:
            storage.write_tensors(path := folder / "checkpoint", tensors, {"tapwise": json.dumps(notes)})
            digest = storage.digest(path)
            with store.files.adding({_name(digest): path}) as (connection, keep):
                connection.execute(self._fence).one()
                before = self._digests(connection)
                for role in roles:
                    row = {"job": job, "role": role, "digest": digest, "notes": dict(notes)}
                    store.database.upsert(connection, checkpoints, **row)
                keep(connection, self._owner(digest))
                replaced = before - self._digests(connection)
                files.release(connection, *map(self._owner, replaced))
        store.files.collect([_name(old) for old in replaced])

    def forget(self) -> None:
        with self._store.database.writing() as connection:
            held = self._digests(connection)
            connection.execute(checkpoints.delete().where(checkpoints.c.job == self._job))
            files.release(connection, *map(self._owner, held))
        self._store.files.collect([_name(digest) for digest in held])

    def _find(self, role: str) -> sa.Row[Any] | None:
        mine = (checkpoints.c.job == self._job, checkpoints.c.role == role)
        return self._store.database.row(checkpoints.select().where(*mine))

    def _digests(self, connection: sa.Connection) -> set[str]:
        return set(connection.scalars(sa.select(checkpoints.c.digest).where(checkpoints.c.job == self._job)))

    def _owner(self, digest: str) -> str:
        return f"checkpoint {self._job} {digest}"


def forget_unused(store: Store) -> None:
    """The checkpoints of jobs that can never be resumed: they succeeded, or their version is gone."""
    for job in store.database.rows(jobs.select().where(jobs.c.id.in_(sa.select(checkpoints.c.job)))):
        parent = (versions.c.model == job.request["model"], versions.c.version == job.request["version"])
        is_orphan = job.finished_at is not None and not store.database.row(versions.select().where(*parent))
        if job.state == "succeeded" or is_orphan:
            Checkpoints(store, job.id).forget()


def _name(digest: str) -> str:
    return f"checkpoints/{digest}"
