"""The database: SQLite in the data folder, or PostgreSQL."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import sqlalchemy as sa
from filelock import FileLock
from pydantic import Field
from sqlalchemy.dialects import postgresql, sqlite

from tapwise_export.errors import summary
from tapwise_lowering.errors import InputError
from tapwise_server.errors import UnavailableError
from tapwise_server.store.tables import PREFIX

T = TypeVar("T")
Internal = Annotated[T, Field(exclude=True)]
"""A field of a row's record that the API does not show."""
Outage = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError)
"""Errors after which the same statement may succeed later."""

_MIGRATIONS, _SCHEMA_TABLE = Path(__file__).with_name("migrations"), f"{PREFIX}schema"
_MIGRATION_LOCK = int.from_bytes(b"tapwise")
_EXAMPLES = "postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH"


class Database:
    def __init__(self, url: str | None, data_dir: Path) -> None:
        self.url = _parse(url) if url else sa.URL.create("sqlite", database=str(data_dir / "tapwise.db"))
        self.is_sqlite = self.url.drivername == "sqlite"
        if self.is_sqlite:
            self.engine = sa.create_engine(self.url, connect_args={"timeout": 30}, max_overflow=-1)
            sa.event.listen(self.engine, "connect", lambda c, _: c.execute("PRAGMA foreign_keys=ON"))
        else:
            self.engine = sa.create_engine(self.url, connect_args={"connect_timeout": 5}, pool_pre_ping=True)

    @property
    def now(self) -> sa.ColumnElement[float]:
        """Seconds since 1970 on the database's clock, the only one that every machine shares."""
        if self.is_sqlite:
            return sa.literal_column("((julianday('now') - 2440587.5) * 86400)", sa.Double)
        return sa.literal_column("CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS double precision)", sa.Double)

    def rows(self, query: sa.Executable) -> list[sa.Row[Any]]:
        with self.engine.connect() as connection:
            return list(connection.execute(query))

    def row(self, query: sa.Executable) -> sa.Row[Any] | None:
        return next(iter(self.rows(query)), None)

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self.engine.begin() as connection:
            if self.is_sqlite:  # it has no row locks, and its driver would begin only at the first write
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def write(self, statement: sa.Executable) -> list[sa.Row[Any]]:
        """In a transaction of its own. Gives the rows of its RETURNING, if it has one."""
        with self.writing() as connection:
            result = connection.execute(statement)
            return list(result) if result.returns_rows else []

    def insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        """An INSERT that can have ON CONFLICT."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def upsert(self, connection: sa.Connection, table: sa.Table, **values: Any) -> None:
        """Also locks the row until the transaction ends."""
        insert = self.insert(table).values(values)
        connection.execute(insert.on_conflict_do_update(index_elements=table.primary_key, set_=values))

    def _is_current(self) -> bool:
        """Whether its tables are this release's. It tells without Alembic, which is slow to import."""
        newest = max(path.name for path in _MIGRATIONS.glob("versions/[0-9]*.py")).partition("_")[0]
        if not sa.inspect(self.engine).has_table(_SCHEMA_TABLE):
            return False
        return [row.version_num for row in self.rows(sa.text(f"SELECT * FROM {_SCHEMA_TABLE}"))] == [newest]

    def migrate(self) -> None:
        """Create or upgrade Tapwise's tables. Any number of processes may do so at once."""
        try:
            if self.is_sqlite:
                # Changing the journal mode does not wait for other connections, so take turns.
                with FileLock(f"{self.url.database}.lock"), self.engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            if not self._is_current():
                self._upgrade()
        except sa.exc.DBAPIError as error:
            raise UnavailableError(
                f"the database {self} cannot be opened: {summary(error, lines=1)}"
            ) from None

    def _upgrade(self) -> None:
        from alembic import command, config, util

        alembic = config.Config()
        alembic.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        try:
            with self.writing() as connection:
                if not self.is_sqlite:
                    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
                alembic.attributes["connection"] = connection
                command.upgrade(alembic, "head")
        except util.CommandError as error:
            raise InputError(
                f"the database {self} is from a newer release ({error}). Upgrade Tapwise."
            ) from None

    def __str__(self) -> str:
        return self.url.set(query={}).render_as_string(hide_password=True)


def migration_options() -> dict[str, Any]:
    """Alembic's, such that it leaves DBOS's tables alone."""
    return {
        "version_table": _SCHEMA_TABLE,
        "include_name": lambda name, kind, _: kind != "table" or name.startswith(PREFIX),
        "render_as_batch": True,
    }


def _parse(text: str) -> sa.URL:
    try:
        url = sa.make_url(text.strip())
    except (sa.exc.ArgumentError, ValueError):  # it may hold a password, so it is not repeated
        raise InputError(f"TAPWISE_DATABASE_URL is not a URL; expected {_EXAMPLES}") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return sa.URL.create("sqlite", database=str(Path(str(url.database)).expanduser().resolve()))
    raise InputError(f"TAPWISE_DATABASE_URL: expected {_EXAMPLES}, got {url.set(query={})}")
