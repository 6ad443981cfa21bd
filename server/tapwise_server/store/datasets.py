"""Uploaded datasets, by their content."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa

from tapwise_export.format import storage
from tapwise_server.errors import DamagedError, NotFoundError
from tapwise_server.store import files
from tapwise_server.store.store import Store
from tapwise_server.store.tables import datasets


@dataclass(frozen=True)
class Dataset:
    id: str
    """The file's SHA-256."""
    size_bytes: int
    created_at: float
    format: Literal["safetensors", "npz", "files"]
    columns: dict[str, dict[str, Any]]
    files: int
    folders: dict[str, int]


class Datasets:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._contents = lru_cache(maxsize=4)(self._read_contents)

    def add(self, path: Path, contents: dict[str, Any], summary: dict[str, Any]) -> Dataset:
        """`path` lies in a scratch folder. The same file again is the same dataset, and mends its copy."""
        store, digest, listing = self._store, storage.digest(path), path.with_suffix(".json")
        listing.write_text(json.dumps(contents))
        row = {"id": digest, "size_bytes": path.stat().st_size, "summary": summary}
        row["listing"] = storage.digest(listing)
        sources = {_name(digest): path, _name(digest) + ".json": listing}
        with store.files.adding(sources) as (connection, keep):
            store.database.upsert(connection, datasets, **row, created_at=store.database.now)
            keep(connection, _name(digest))
        return self.get(digest)

    def get(self, dataset: str) -> Dataset:
        if not (dataset.isascii() and dataset.isalnum() and (found := self._where(datasets.c.id == dataset))):
            raise NotFoundError(
                f"unknown dataset {dataset[:80]!r}; POST /api/v1/datasets answers with its id"
            )
        return found[0]

    def after(self, dataset: str, limit: int) -> list[Dataset]:
        return self._where(datasets.c.id > dataset, limit)

    def contents(self, dataset: str) -> dict[str, Any]:
        """As `add` was given them."""
        query = sa.select(datasets.c.listing).where(datasets.c.id == self.get(dataset).id)
        row = self._store.database.row(query)
        return self._contents(dataset, row.listing if row else None)

    def check(self, dataset: str) -> None:
        """Reads all that is stored of it."""
        with _stored(dataset):
            self._store.files.check(_name(self.get(dataset).id))
        self._contents.cache_clear()
        self.contents(dataset)

    def fetch(self, dataset: str, folder: Path) -> Path:
        if not (path := folder / dataset).exists():
            with _stored(dataset):
                self._store.files.fetch(_name(dataset), path)
        return path

    def delete(self, dataset: str) -> None:
        with self._store.database.writing() as connection:
            connection.execute(datasets.delete().where(datasets.c.id == dataset))
            files.release(connection, _name(dataset))
        self._store.files.collect([_name(dataset), _name(dataset) + ".json"])

    def _where(self, condition: sa.ColumnElement[bool], limit: int = 1) -> list[Dataset]:
        query = datasets.select().where(condition).order_by(datasets.c.id).limit(limit)
        rows = self._store.database.rows(query)
        return [Dataset(row.id, row.size_bytes, row.created_at, **row.summary) for row in rows]

    def _read_contents(self, dataset: str, digest: str | None) -> dict[str, Any]:
        """A list from before revision 0003 has no hash, and can only be checked for being whole JSON."""
        files, name = self._store.files, _name(dataset) + ".json"
        with _stored(dataset):
            return dict(
                json.loads(files.read(name, digest) if digest else b"".join(files.backend.chunks(name)))
            )


def _name(dataset: str) -> str:
    return f"datasets/{dataset}"


@contextmanager
def _stored(dataset: str) -> Iterator[None]:
    try:
        yield
    except (DamagedError, FileNotFoundError, ValueError) as error:
        raise DamagedError(
            f"the stored file of dataset {dataset} is missing or damaged ({error}). "
            "Uploading the same file again mends it."
        ) from None
