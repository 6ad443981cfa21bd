"""Models, their immutable versions and their aliases, in the database."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from tapwise_server.errors import ConflictError, NotFoundError
from tapwise_server.store import files
from tapwise_server.store.database import Database
from tapwise_server.store.revision import settle
from tapwise_server.store.tables import aliases, folders, models, versions
from tapwise_server.store.versions import LATEST, Version, check_alias, is_alias, is_name, split

_NAMES_IN_AN_ERROR = 20


class Registry:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, reference: str, version: str | int | None = None) -> Version:
        """By number or alias, and otherwise the latest."""
        name, wanted = split(reference, version)
        query = versions.select().where(versions.c.model == name if is_name(name) else sa.false())
        if wanted in (None, LATEST):
            chosen = query.order_by(versions.c.version.desc()).limit(1)
        elif wanted and wanted.isascii() and wanted.isdigit() and len(wanted) < 10:
            chosen = query.where(versions.c.version == int(wanted))
        else:
            chosen = query.join(aliases).where(
                aliases.c.alias == wanted if is_alias(str(wanted)) else sa.false()
            )
        if row := self._database.row(chosen):
            return Version(**row._asdict())
        if not self._database.row(query.limit(1)):
            known = ", ".join(map(repr, self.names(limit=_NAMES_IN_AN_ERROR))) or "none"
            raise NotFoundError(f"unknown model {name!r}; this server has {known}")
        known = ", ".join([*map(str, self.numbers(name)[-_NAMES_IN_AN_ERROR:]), *self.aliases(name)])
        raise NotFoundError(f"model {name!r} has no version {wanted!r}; it has {known}")

    def meant(self, reference: str, version: str | int | None = None) -> Version:
        """As `get`, but a bare name means a served folder's version until a newer one is made."""
        found = self.get(reference, version)
        if (reference, version) == (found.model, None):
            chosen = (folders.c.model == found.model) & (folders.c.latest == found.version)
            same = (folders.c.model == versions.c.model) & (folders.c.version == versions.c.version)
            if row := self._database.row(versions.select().join(folders, same).where(chosen)):
                return Version(**row._asdict())
        return found

    def folder(self, name: str) -> sa.Row[Any] | None:
        """What the folder of this name held when a server last started with it."""
        return self._database.row(folders.select().where(folders.c.model == name))

    def note_folder(self, version: Version, shapes: list[dict[str, int]]) -> None:
        """If the folder's content has changed, the bare name means this version from now on."""
        row: dict[str, Any] = {"model": version.model, "digest": version.digest, "shapes": shapes}
        before = self.folder(version.model)
        if before and before.digest == version.digest:
            row |= {"version": before.version, "latest": before.latest}
        else:
            row |= {"version": version.version, "latest": self.get(version.model).version}
        with self._database.writing() as connection:
            self._database.upsert(connection, folders, **row)
        if not before or before.digest != version.digest:
            settle(self._database)

    def of_graph(self, graph: str) -> list[Version]:
        rows = self._database.rows(versions.select().where(versions.c.graph == graph))
        return [Version(**row._asdict()) for row in rows]

    def with_digest(self, name: str, digest: str) -> Version | None:
        row = self._database.row(_with_digest(name, digest))
        return Version(**row._asdict()) if row else None

    def names(self, limit: int | None = None, after: str = "") -> list[str]:
        query = sa.select(versions.c.model).distinct().where(versions.c.model > after)
        return [name for (name,) in self._database.rows(query.order_by(versions.c.model).limit(limit))]

    def numbers(self, name: str) -> list[int]:
        query = sa.select(versions.c.version).where(versions.c.model == name).order_by(versions.c.version)
        return [number for (number,) in self._database.rows(query)]

    def versions(self, name: str, limit: int | None = None, after: int = 0) -> list[Version]:
        query = versions.select().where(versions.c.model == name, versions.c.version > after)
        rows = self._database.rows(query.order_by(versions.c.version).limit(limit))
        return [Version(**row._asdict()) for row in rows]

    def aliases(self, name: str) -> dict[str, int]:
        query = aliases.select().where(aliases.c.model == name).order_by(aliases.c.alias)
        return {row.alias: row.version for row in self._database.rows(query)}

    def add(
        self, connection: sa.Connection, fields: Mapping[str, Any], keep: files.Keep, reuse: bool
    ) -> tuple[Version, bool]:
        """The next version, or with `reuse` one of the same content, and whether it is new."""
        name = fields["model"]
        connection.execute(
            self._database.insert(models).values(name=name, last_version=0).on_conflict_do_nothing()
        )
        number = _lock(connection, name) + 1
        earlier = [_with_digest(name, fields["digest"])] if reuse else []
        if fields["job"]:  # a job that runs again publishes nothing new
            earlier.append(versions.select().where(versions.c.job == fields["job"]))
        for query in earlier:
            if row := connection.execute(query).first():
                return Version(**row._asdict()), False
        connection.execute(models.update().where(models.c.name == name).values(last_version=number))
        insert = versions.insert().values(**fields, version=number, created_at=self._database.now)
        version = Version(**connection.execute(insert.returning(versions)).one()._asdict())
        keep(connection, _owner(name, number))
        return version, True

    def set_alias(self, version: Version, alias: str) -> None:
        check_alias(alias)
        try:
            with self._database.writing() as connection:
                _lock(connection, version.model)
                self._database.upsert(
                    connection, aliases, model=version.model, alias=alias, version=version.version
                )
        except sa.exc.IntegrityError:
            raise NotFoundError(f"{version} has just been deleted") from None
        settle(self._database)

    def delete_alias(self, name: str, alias: str) -> None:
        if alias not in (known := self.aliases(name)):
            raise NotFoundError(f"model {name!r} has no alias {alias!r}; it has {', '.join(known) or 'none'}")
        self._database.write(aliases.delete().where(aliases.c.model == name, aliases.c.alias == alias))
        settle(self._database)

    def delete(self, name: str, number: int | None = None) -> list[int]:
        """One version that no alias names, or the whole model. Their files stay until a collection."""
        with self._database.writing() as connection:
            _lock(connection, name)
            doomed = versions.delete().where(versions.c.model == name)
            if number is None:
                connection.execute(aliases.delete().where(aliases.c.model == name))
                connection.execute(folders.delete().where(folders.c.model == name))
            else:
                doomed = doomed.where(versions.c.version == number)
                pointing = sa.select(aliases.c.alias).where(
                    aliases.c.model == name, aliases.c.version == number
                )
                if alias := connection.scalar(pointing):
                    raise ConflictError(
                        f"{name}@{number} is {name}@{alias}. Move or remove that alias first."
                    )
            deleted = sorted(connection.scalars(doomed.returning(versions.c.version)))
            files.release(connection, *(_owner(name, each) for each in deleted))
        settle(self._database)
        return deleted


def _with_digest(name: str, digest: str) -> sa.Executable:
    query = versions.select().where(versions.c.model == name, versions.c.digest == digest)
    return query.order_by(versions.c.version.desc()).limit(1)


def _lock(connection: sa.Connection, name: str) -> int:
    """Changes to one model take turns. Returns its last version's number."""
    query = sa.select(models.c.last_version).where(models.c.name == name).with_for_update()
    return int(connection.execute(query).scalar_one())


def _owner(name: str, number: int) -> str:
    return f"version {name}@{number}"
