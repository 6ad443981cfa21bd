"""Ends the requests that may not go on: those whose body has stalled, and those whose token was revoked."""

import asyncio
import logging
import time
from dataclasses import dataclass

from tapwise_server.api.access import Access
from tapwise_server.api.transport.exchange import Budget, Exchange
from tapwise_server.errors import ForbiddenError, StalledError, UnauthorizedError
from tapwise_server.store.database import Outage

MIN_BYTES_A_SECOND = 1024
"""A body that trickles in more slowly counts as stalled."""
CROWDED_SECONDS = 2
"""A stalled body's time, while others are refused for want of the room that it holds."""
_TICK_SECONDS = 0.25

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Watched:
    exchange: Exchange
    is_revocable: bool
    """A change that has begun is seen through, since it may be the very one that revokes its token."""
    received: int = 0
    stalled: float = 0
    """Seconds of waiting for the body that its bytes have not made up for."""
    error: Exception | None = None
    """Why its task was cancelled."""


class Watchdog:
    """On the event loop only. One task watches all requests, since a timer for each would slow them."""

    def __init__(self, access: Access, budget: Budget, idle_seconds: float) -> None:
        self._access, self._budget, self._idle_seconds = access, budget, idle_seconds
        self._watched: dict[Exchange, Watched] = {}
        self._task: asyncio.Task[None] | None = None

    def watch(self, exchange: Exchange, is_revocable: bool) -> Watched:
        watched = self._watched[exchange] = Watched(exchange, is_revocable)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())
        return watched

    def forget(self, exchange: Exchange) -> None:
        self._watched.pop(exchange, None)

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if not self._watched:
                return
            await self._look()

    async def _look(self) -> None:
        for watched in list(self._watched.values()):
            try:
                self._check_body(watched)
                if watched.is_revocable or watched.exchange.is_receiving:
                    await self._access.check(watched.exchange)
            except (StalledError, UnauthorizedError, ForbiddenError) as error:
                if self._watched.pop(watched.exchange, None) and watched.exchange.task:
                    watched.error = error.with_traceback(None)
                    watched.exchange.task.cancel()
            except Outage:
                log.debug("Tokens cannot be read for now")

    def _check_body(self, watched: Watched) -> None:
        exchange = watched.exchange
        earned = (exchange.received - watched.received) / MIN_BYTES_A_SECOND
        watched.received = exchange.received
        watched.stalled = max(0, watched.stalled + _TICK_SECONDS * exchange.is_receiving - earned)
        if not exchange.is_receiving:
            return
        if watched.stalled > self._idle_seconds:
            raise StalledError(
                f"the request's body stalled for {self._idle_seconds:g} s, after {exchange.received} bytes; "
                "--idle-seconds sets the limit"
            )
        is_crowded = time.monotonic() - self._budget.refused_at < CROWDED_SECONDS
        if is_crowded and exchange.held and watched.stalled > CROWDED_SECONDS:
            raise StalledError(
                f"the request's body stalled after {exchange.received} bytes, and others need its room"
            )
