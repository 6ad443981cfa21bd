"""Files by content hash, and who holds each. A file that nobody holds can be collected."""

import hashlib
import logging
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from tapwise_export.format import storage
from tapwise_server.errors import DamagedError, StoreError
from tapwise_server.store.backends import Backend
from tapwise_server.store.database import Database, Outage
from tapwise_server.store.tables import files, holds
from tapwise_server.store.writing import writing

PUBLISH_SECONDS = 6 * 3600
"""How long the files of a process that died while publishing stay held."""
COLLECT_SECONDS = 300
"""The same for one that died while deleting a file. Until then, that file cannot be stored again."""
_COLLECTING = "collecting "
_PATIENCE_SECONDS = 30

Keep = Callable[[sa.Connection, str], None]
"""Hands the files to an owner, in the transaction that publishes the owner."""

log = logging.getLogger(__name__)


class Files:
    """Every read is checked against the hash that ends the file's name, and may raise `DamagedError`."""

    def __init__(self, database: Database, backend: Backend) -> None:
        self._database, self.backend = database, backend

    def read(self, name: str, digest: str | None = None) -> bytes:
        """`digest` is for a file that has another's name."""
        with self._checked(name, digest) as check:
            check(hashlib.sha256(data := b"".join(self.backend.chunks(name))).hexdigest())
        return data

    def fetch(self, name: str, destination: Path) -> None:
        """The destination is for reading only."""
        with self._checked(name) as check:
            with writing(f"a copy of {name}", destination):
                self.backend.fetch(name, destination)
            check(storage.digest(destination))

    def check(self, name: str) -> None:
        with self._checked(name) as check:
            digest = hashlib.sha256()
            for chunk in self.backend.chunks(name):
                digest.update(chunk)
            check(digest.hexdigest())

    @contextmanager
    def _checked(self, name: str, digest: str | None = None) -> Iterator[Callable[[str], None]]:
        def check(found: str) -> None:
            if found != (digest or name.rpartition("/")[2]):
                raise DamagedError(f"{self.backend.location(name)} does not match its SHA-256 hash")

        try:
            yield check
        except FileNotFoundError:
            raise DamagedError(f"{self.backend.location(name)} is not there") from None

    @contextmanager
    def adding(self, sources: Mapping[str, Path]) -> Iterator[tuple[sa.Connection, Keep]]:
        """Store files by name, then open a transaction. Those that get no owner in it are removed."""
        database, token = self._database, f"publishing {uuid.uuid4().hex}"
        with database.writing() as connection:
            for name in sorted(sources):  # in one order, so that two uploads cannot deadlock
                database.upsert(connection, files, name=name)  # takes turns with a collection of that file
                held = {"owner": token, "file": name, "expires_at": database.now + PUBLISH_SECONDS}
                connection.execute(holds.insert().values(held))

        def keep(connection: sa.Connection, owner: str) -> None:
            release(connection, owner)
            handed = holds.update().where(holds.c.owner == token).values(owner=owner, expires_at=None)
            if connection.execute(handed).rowcount != len(sources):
                raise StoreError(f"storing the files took more than {PUBLISH_SECONDS} s. Try again.")

        try:
            self._wait_for_collections(sources)
            for name, source in sources.items():
                with writing(f"the file {name}", self.backend.location(name)):
                    self.backend.put(name, source)  # even if it is there: that mends a damaged copy
            with database.writing() as connection:
                yield connection, keep
        finally:
            try:
                with database.writing() as connection:
                    release(connection, token)
                self.collect(sources)
            except (*Outage, StoreError, OSError) as error:
                log.warning("Files of an upload stay until the next collection: %s", error)

    def collect(self, among: Collection[str] | None = None) -> tuple[int, int]:
        """Remove the files that nobody holds. Gives their number and their bytes."""
        database, count, size = self._database, 0, 0
        database.write(holds.delete().where(holds.c.expires_at < database.now))
        unheld = sa.select(files.c.name).where(~sa.exists().where(holds.c.file == files.c.name))
        for (name,) in database.rows(unheld if among is None else unheld.where(files.c.name.in_(among))):
            locked = files.select().where(files.c.name == name).with_for_update()
            is_unheld, token = unheld.where(files.c.name == name), f"{_COLLECTING}{uuid.uuid4().hex}"
            with database.writing() as connection:
                # Locked, then looked at again: an upload may have taken hold of it since.
                connection.execute(locked)
                if not connection.execute(is_unheld).first():
                    continue
                held = {"owner": token, "file": name, "expires_at": database.now + COLLECT_SECONDS}
                connection.execute(holds.insert().values(held))
            try:
                freed = self.backend.delete(name)  # in no transaction, or a slow store would stop every write
            except BaseException:
                database.write(holds.delete().where(holds.c.owner == token))
                raise
            with database.writing() as connection:
                connection.execute(locked)
                release(connection, token)
                if connection.execute(is_unheld).first():
                    connection.execute(files.delete().where(files.c.name == name))
            count, size = count + (freed is not None), size + (freed or 0)
        return count, size

    def _wait_for_collections(self, names: Collection[str]) -> None:
        """One that began before these files were held would delete the new copy."""
        query = sa.select(holds.c.file).where(
            holds.c.owner.startswith(_COLLECTING),
            holds.c.file.in_(names),
            holds.c.expires_at > self._database.now,
        )
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while row := self._database.row(query):
            if time.monotonic() > deadline:
                raise StoreError(f"the store is still deleting an earlier copy of {row.file}. Try again.")
            time.sleep(0.05)


def release(connection: sa.Connection, *owners: str) -> None:
    for owner in owners:
        connection.execute(holds.delete().where(holds.c.owner == owner))
