"""Bytes that requests wait their turn for."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class MemoryBudget:
    """On the event loop only. First come, first served, so that small claims cannot starve a large one."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        """A claim that is over the limit waits until it is alone."""
        async with self._turn:
            while self.held and self.held + size > self.limit:
                self._freed.clear()
                await self._freed.wait()
            self.held += size
        try:
            yield
        finally:
            self.held -= size
            self._freed.set()
