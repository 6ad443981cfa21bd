"""A server's way out: it takes no new request, and those in hand get a while to finish."""

import threading
import time


class Shutdown:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._over_at = seconds, float("inf")
        self.begun = threading.Event()

    def begin(self) -> None:
        self._over_at = min(self._over_at, time.monotonic() + self._seconds)
        self.begun.set()

    def end(self) -> None:
        self._over_at = 0
        self.begun.set()

    @property
    def is_over(self) -> bool:
        return time.monotonic() > self._over_at
