"""The platform that a trace is for, if it is for one. Portable files are for none, and keep plain ops."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_platform: ContextVar[str | None] = ContextVar("platform", default=None)
platform = _platform.get


@contextmanager
def tuned_for(name: str | None) -> Iterator[None]:
    token = _platform.set(name)
    try:
        yield
    finally:
        _platform.reset(token)
