"""Answers from the database that every request needs, kept so that no request has to wait for it."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from tapwise_server.store import revision
from tapwise_server.store.database import Database, Outage

T = TypeVar("T")
_IDLE_SECONDS = 60
_FORGET_SECONDS = 5
"""In case a process died between a change and its revision."""
_PATIENCE_SECONDS = 1
"""Then a database that does not answer counts as away, and the last answer holds."""

log = logging.getLogger(__name__)


class Lookups:
    def __init__(self, database: Database) -> None:
        self._database, self._threads = database, ThreadPoolExecutor(4, "tapwise-lookup")
        self._current: dict[Hashable, Any] = {}
        self._last: dict[Hashable, Any] = {}
        self._asking: dict[Hashable, tuple[float, asyncio.Future[Any]]] = {}
        self._valid_until = self._used_at = self._away_until = 0.0
        self._wanted, self._closed = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="tapwise-revision", daemon=True)
        self._watcher.start()

    async def get(self, key: Hashable, load: Callable[[], T]) -> T:
        """On the event loop only."""
        found: T
        self._used_at = now = time.monotonic()
        if now < self._valid_until and key in (current := self._current):
            found = current[key]
            return found
        self._wanted.set()
        if now > self._away_until or key not in self._last:
            asked = self._ask(key, load, now)
            await asyncio.wait([asked], timeout=_PATIENCE_SECONDS if key in self._last else None)
            if key not in self._last or (asked.done() and not isinstance(asked.exception(), Outage)):
                found = await asyncio.shield(asked)
                return found
            if now > self._away_until:
                log.warning("The database is away, so names and tokens mean what they last did")
            self._away_until = time.monotonic() + _PATIENCE_SECONDS
        found = self._last[key]
        return found

    def close(self) -> None:
        self._closed.set()
        self._wanted.set()
        self._watcher.join()
        self._threads.shutdown(cancel_futures=True)

    def _ask(self, key: Hashable, load: Callable[[], Any], now: float) -> asyncio.Future[Any]:
        if key not in self._asking or now - self._asking[key][0] > revision.SECONDS:
            current = self._current  # before the query: if the revision moves meanwhile, this is dropped
            asked = asyncio.get_running_loop().run_in_executor(self._threads, load)
            asked.add_done_callback(partial(self._keep, key, current))
            self._asking[key] = now, asked
        return self._asking[key][1]

    def _keep(self, key: Hashable, current: dict[Hashable, Any], asked: asyncio.Future[Any]) -> None:
        if key in self._asking and self._asking[key][1] is asked:
            del self._asking[key]
        if asked.cancelled():
            return
        if (error := asked.exception()) is None:
            current[key] = self._last[key] = asked.result()
        elif not isinstance(error, Outage):
            self._last.pop(key, None)

    def _watch(self) -> None:
        seen, since = None, 0.0
        while self._wanted.wait() and not self._closed.is_set():
            started = time.monotonic()
            try:
                current = revision.current(self._database)
            except Outage:
                self._closed.wait(_PATIENCE_SECONDS)
                continue
            if current != seen or started - since > _FORGET_SECONDS:
                seen, since, self._current = current, started, {}
            self._valid_until = started + revision.SECONDS
            if started - self._used_at > _IDLE_SECONDS:
                self._wanted.clear()
            if self._closed.wait(revision.SECONDS / 2):
                return
