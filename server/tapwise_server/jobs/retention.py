"""Removes old jobs, events and executables, as far as the settings ask. Any number of servers may do so."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import sqlalchemy as sa

from tapwise_export.compiler.report import Report
from tapwise_export.compiler.steps import TRAINING
from tapwise_lowering.ir.signature import shape_at
from tapwise_server.errors import DamagedError
from tapwise_server.jobs.records import ACTIVE
from tapwise_server.jobs.services import Services
from tapwise_server.store import checkpoints, outputs
from tapwise_server.store.tables import checkpoints as saved
from tapwise_server.store.tables import claims, events, jobs, shards, versions

DAY = 86400
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 3600
_AT_ONCE = 100
"""Jobs in one transaction, so that other writes get their turn."""
_HAS_PROGRESS = (jobs.c.state != "succeeded") & (
    sa.exists().where(saved.c.job == jobs.c.id)
    | sa.exists().where(shards.c.job == jobs.c.id, shards.c.digest.is_not(None))
)

log = logging.getLogger(__name__)


@contextmanager
def applied(services: Services) -> Iterator[None]:
    """From a thread, for the length of the block."""
    settings, stop = services.settings, threading.Event()
    kept = (settings.keep_jobs_days, settings.keep_events_days, settings.keep_executables_days)
    if not any(kept):
        yield
        return
    pause = min(max(min(filter(None, kept)) * DAY / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def repeat() -> None:
        while not stop.is_set():
            try:
                if any((removed := apply(services)).values()):
                    log.info("Retention removed what was too old", extra={"fields": removed})
            except Exception:  # whatever it was, the next round may fare better
                log.exception("Retention could not be applied")
            stop.wait(pause)

    (thread := threading.Thread(target=repeat, name="tapwise-retention")).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def apply(services: Services) -> dict[str, int]:
    """How many of each went."""
    settings, removed = services.settings, {}
    if days := settings.keep_jobs_days:
        removed["jobs"] = _remove_jobs(services, days * DAY)
    if days := settings.keep_events_days:
        removed["events"] = _remove_events(services, days * DAY)
    if days := settings.keep_executables_days:
        removed["executables"] = _remove_executables(services, days * DAY)
    return removed | {"files": services.store.files.collect()[0]}


def _ended(services: Services, seconds: float) -> sa.ColumnElement[bool]:
    return jobs.c.state.not_in(ACTIVE) & (jobs.c.finished_at < services.store.database.now - seconds)


def _remove_jobs(services: Services, seconds: float) -> int:
    """But for those that a version names as its origin, and those that could go on from where they were."""
    store, count = services.store, 0
    checkpoints.forget_unused(store)
    is_origin = sa.exists().where(versions.c.job == jobs.c.id)
    old = sa.select(jobs.c.id).where(_ended(services, seconds), ~is_origin, ~_HAS_PROGRESS).limit(_AT_ONCE)
    while True:
        with store.database.writing() as connection:
            # Locked, so that none is resumed meanwhile.
            ids = list(connection.scalars(old.with_for_update(of=jobs, skip_locked=True)))
            outputs.forget(connection, *ids)
            for column in (events.c.job, claims.c.job, jobs.c.id):
                connection.execute(column.table.delete().where(column.in_(ids)))
        count += len(ids)
        if len(ids) < _AT_ONCE:
            break
    uploads = services.uploads.ids()  # before the jobs are read: an upload and its job come together
    unfinished = sa.select(jobs.c.request).where(jobs.c.kind == "export", jobs.c.state != "succeeded")
    if unused := uploads - {row.request["upload"] for row in store.database.rows(unfinished)}:
        services.uploads.release(unused)
    services.job_queue.dispatcher.forget_finished()
    return count


def _remove_events(services: Services, seconds: float) -> int:
    """A job keeps its last event, which tells how it ended."""
    database, count = services.store.database, 0
    has_others = sa.exists().where(events.c.job == jobs.c.id, events.c.number < jobs.c.events)
    for job in database.rows(
        sa.select(jobs.c.id, jobs.c.events).where(_ended(services, seconds), has_others)
    ):
        with database.writing() as connection:
            earlier = events.delete().where(events.c.job == job.id, events.c.number < job.events)
            count += connection.execute(earlier).rowcount
    return count


def _remove_executables(services: Services, seconds: float) -> int:
    """But for those that a version loads before it is ready, and those of a job that is not done."""
    database, registry = services.store.database, services.store.registry
    unfinished = database.rows(sa.select(jobs.c.request).where(jobs.c.state.in_(ACTIVE) | _HAS_PROGRESS))
    in_use = {(row.request["model"], row.request.get("version")) for row in unfinished}
    of_graph = cache(registry.of_graph)

    def is_needed(graph: str, report: Report) -> bool:
        for version in of_graph(graph):
            if (version.model, version.version) in in_use:
                return True
            try:
                _, model, spec = services.bundles.outline(version)
            except DamagedError:  # what it needs cannot be known until it is mended
                return True
            declared = [version.sample_sizes, *version.shapes]
            declared += folder.shapes if (folder := registry.folder(version.model)) else []
            declared += [spec.sizes_for(spec.size)] if spec and spec.has_one_shape else []
            if report.direction != TRAINING and any(
                all(report.shapes.get(x.name) == list(shape_at(x, sizes)) for x in model.inputs)
                for sizes in declared
                if sizes.keys() >= set(model.axes)
            ):
                return True
        return False

    idle = services.executables.idle(seconds)
    return services.executables.forget_idle([r.key for graph, r in idle if not is_needed(graph, r)], seconds)
