"""Uploaded ONNX files, kept by their content until a job has made a bundle of them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from tapwise_export.format import storage
from tapwise_server.errors import DamagedError, NotFoundError
from tapwise_server.store import files
from tapwise_server.store.store import Store
from tapwise_server.store.tables import holds

_PREFIX = "uploads/"


class Uploads:
    def __init__(self, store: Store) -> None:
        self._store = store

    @contextmanager
    def adding(self, path: Path) -> Iterator[tuple[sa.Connection, str]]:
        """The transaction that keeps the upload, and its id."""
        store, digest = self._store, storage.digest(path)
        with store.files.adding({_PREFIX + digest: path}) as (connection, keep):
            keep(connection, _PREFIX + digest)
            yield connection, digest

    def check(self, upload: str) -> None:
        if upload not in self.ids():
            raise _gone(upload)

    def ids(self) -> set[str]:
        query = sa.select(holds.c.owner).where(holds.c.owner.startswith(_PREFIX))
        return {owner.removeprefix(_PREFIX) for (owner,) in self._store.database.rows(query)}

    def fetch(self, upload: str, path: Path) -> None:
        self.check(upload)
        try:
            self._store.files.fetch(_PREFIX + upload, path)
        except DamagedError as error:
            raise DamagedError(
                f"the upload is missing or damaged ({error}). Push the ONNX file again."
            ) from None

    def release(self, uploads: Collection[str]) -> None:
        """Their files go at the next collection."""
        with self._store.database.writing() as connection:
            files.release(connection, *(_PREFIX + upload for upload in uploads))


def _gone(upload: str) -> NotFoundError:
    return NotFoundError(f"there is no upload {upload[:80]!r}. Push the ONNX file again.")
