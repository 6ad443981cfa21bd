"""Models, their immutable versions and their aliases, in the database."""

import logging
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

log = logging.getLogger(__name__)


class Registry:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, reference: str, version: str | int | None = None) -> Version:
        """By number or alias. A bare name means the latest: the version last published or promoted."""
        name, wanted = split(reference, version)
        query = versions.select().where(versions.c.model == name if is_name(name) else sa.false())
        if wanted in (None, LATEST):
            chosen = _promoted(query).limit(1)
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

    def folder(self, name: str) -> sa.Row[Any] | None:
        """What the folder of this name held when a server last started with it."""
        return self._database.row(folders.select().where(folders.c.model == name))

    def note_folder(self, version: Version, shapes: list[dict[str, int]]) -> None:
        """If the folder's content has changed since the last start, its version becomes the latest."""
        before, meant = self.folder(version.model), self.latest(version.model)
        has_changed = not before or before.digest != version.digest
        with self._database.writing() as connection:
            if has_changed:
                _promote(connection, version)
            self._database.upsert(
                connection, folders, model=version.model, digest=version.digest, shapes=shapes
            )
        if has_changed:
            settle(self._database)
            if meant != version.version:
                log.warning(
                    "%s now means %s, which its folder holds. It meant version %s.",
                    version.model,
                    version,
                    meant,
                )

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

    def latest(self, name: str) -> int | None:
        row = self._database.row(_promoted(sa.select(versions.c.version).filter_by(model=name)).limit(1))
        return row.version if row else None

    def candidates(self, name: str) -> list[int]:
        query = sa.select(versions.c.version).filter_by(model=name, promotion=None)
        return [number for (number,) in self._database.rows(query.order_by(versions.c.version))]

    def previous(self, name: str) -> dict[str, int]:
        """What each alias, and `latest`, meant before it was last moved, if that version is still there."""
        query = aliases.select().where(aliases.c.model == name, aliases.c.previous.is_not(None))
        found = {row.alias: row.previous for row in self._database.rows(query)}
        second = _promoted(sa.select(versions.c.version).filter_by(model=name)).offset(1).limit(1)
        return found | ({LATEST: row.version} if (row := self._database.row(second)) else {})

    def add(
        self,
        connection: sa.Connection,
        fields: Mapping[str, Any],
        keep: files.Keep,
        reuse: bool,
        candidate: bool,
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
        last = _last_promotion(connection, name)
        if candidate and not last:
            raise ConflictError(f"model {name!r} has no version yet, and its first cannot be a candidate")
        connection.execute(models.update().where(models.c.name == name).values(last_version=number))
        insert = versions.insert().values(
            **fields, version=number, created_at=self._database.now, promotion=None if candidate else last + 1
        )
        version = Version(**connection.execute(insert.returning(versions)).one()._asdict())
        keep(connection, _owner(name, number))
        return version, True

    def promote(self, version: Version) -> Version:
        """Make it the latest, whether it is a candidate or an earlier version."""
        with self._database.writing() as connection:
            promoted = _promote(connection, version)
        settle(self._database)
        return promoted

    def set_alias(self, version: Version, alias: str) -> None:
        check_alias(alias)
        try:
            with self._database.writing() as connection:
                _lock(connection, version.model)
                row = {"model": version.model, "alias": alias}
                before = connection.scalar(sa.select(aliases.c.version).filter_by(**row))
                if before != version.version:
                    self._database.upsert(
                        connection, aliases, **row, version=version.version, previous=before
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
                connection.execute(
                    aliases.update().filter_by(model=name, previous=number).values(previous=None)
                )
            deleted = sorted(connection.scalars(doomed.returning(versions.c.version)))
            left = connection.scalar(
                sa.select(sa.func.max(versions.c.version)).where(versions.c.model == name)
            )
            if left and not _last_promotion(connection, name):
                raise ConflictError(
                    f"{name}@{number} is the only version of {name!r} that is not a candidate. Promote "
                    f"another first, such as {name}@{left}, or delete the whole model."
                )
            files.release(connection, *(_owner(name, each) for each in deleted))
        settle(self._database)
        return deleted


def _with_digest(name: str, digest: str) -> sa.Executable:
    query = versions.select().where(versions.c.model == name, versions.c.digest == digest)
    return query.order_by(versions.c.version.desc()).limit(1)


def _promoted(query: sa.Select[Any]) -> sa.Select[Any]:
    """The latest version first, then the one that was the latest before it, and so on."""
    return query.where(versions.c.promotion.is_not(None)).order_by(versions.c.promotion.desc())


def _last_promotion(connection: sa.Connection, name: str) -> int:
    return (
        connection.scalar(sa.select(sa.func.max(versions.c.promotion)).where(versions.c.model == name)) or 0
    )


def _promote(connection: sa.Connection, version: Version) -> Version:
    _lock(connection, version.model)
    update = versions.update().filter_by(model=version.model, version=version.version)
    update = update.values(promotion=_last_promotion(connection, version.model) + 1)
    if row := connection.execute(update.returning(versions)).first():
        return Version(**row._asdict())
    raise NotFoundError(f"{version} has just been deleted")


def _lock(connection: sa.Connection, name: str) -> int:
    """Changes to one model take turns. Returns its last version's number."""
    query = sa.select(models.c.last_version).where(models.c.name == name).with_for_update()
    return int(connection.execute(query).scalar_one())


def _owner(name: str, number: int) -> str:
    return f"version {name}@{number}"
