"""The pool's executables. Only workers write here, in a part of the store that no upload reaches."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import sqlalchemy as sa

from tapwise_export.compiler.report import Report
from tapwise_export.compiler.steps import TRAINING
from tapwise_export.errors import BrokenExecutableError
from tapwise_server.errors import DamagedError
from tapwise_server.store import files
from tapwise_server.store.database import Outage
from tapwise_server.store.store import Store
from tapwise_server.store.tables import executables, versions


class Executables:
    def __init__(self, store: Store) -> None:
        self._store = store

    def find(self, key: str) -> Report | None:
        row = self._store.database.row(executables.select().where(executables.c.key == key))
        return self._located(Report.from_json(row.report)) if row else None

    def of_graph(self, graph: str) -> list[Report]:
        """Those that a server can use."""
        rows = self._store.database.rows(executables.select().where(executables.c.graph == graph))
        reports = [Report.from_json(row.report) for row in rows if row.report["direction"] != TRAINING]
        return sorted(
            reports, key=lambda r: (r.target, [*r.shapes.values()], r.direction != "forward", r.key)
        )

    def read(self, report: Report) -> bytes:
        database = self._store.database
        with suppress(*Outage):  # only retention goes by it
            database.write(
                executables.update().where(executables.c.key == report.key).values(used_at=database.now)
            )
        try:
            return self._store.files.read(_name(report))
        except DamagedError as error:
            raise BrokenExecutableError(f"its file is missing or damaged: {error}") from None

    def publish(self, payload: bytes, report: Report, graph: str, fence: sa.Executable) -> Report:
        """Publishes it only if the query `fence` finds a row: that its job is still this process's."""
        store = self._store
        with store.scratch.folder("an executable") as folder:
            (folder / "executable").write_bytes(payload)
            sources = {_name(report): folder / "executable"}
            with store.files.adding(sources) as (connection, keep):
                connection.execute(fence).one()
                row = {"key": report.key, "graph": graph, "report": report.to_json()}
                store.database.upsert(connection, executables, **row, used_at=store.database.now)
                keep(connection, _owner(report.key))
        return self._located(report)

    def forget_unused(self) -> int:
        """Drop those whose graph no version has, and say how many."""
        return self._forget(~sa.exists().where(versions.c.graph == executables.c.graph))

    def idle(self, seconds: float) -> list[tuple[str, Report]]:
        """Those that nothing has loaded for this long, each with its graph."""
        rows = self._store.database.rows(executables.select().where(self._is_idle(seconds)))
        return [(row.graph, Report.from_json(row.report)) for row in rows]

    def forget_idle(self, keys: Collection[str], seconds: float) -> int:
        return sum(self._forget((executables.c.key == key) & self._is_idle(seconds)) for key in keys)

    def _is_idle(self, seconds: float) -> sa.ColumnElement[bool]:
        return executables.c.used_at < self._store.database.now - seconds

    def _forget(self, condition: sa.ColumnElement[bool]) -> int:
        with self._store.database.writing() as connection:
            keys = list(
                connection.scalars(executables.delete().where(condition).returning(executables.c.key))
            )
            files.release(connection, *map(_owner, keys))
        return len(keys)

    def _located(self, report: Report) -> Report:
        return replace(report, executable=self._store.files.backend.location(_name(report)))


def _name(report: Report) -> str:
    return f"executables/{report.sha256}"


def _owner(key: str) -> str:
    return f"executable {key}"
