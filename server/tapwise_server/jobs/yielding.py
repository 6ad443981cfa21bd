"""A compile that nobody waits for stands still while its worker runs one that a request waits for."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from tapwise_server.jobs import routing
from tapwise_server.jobs.context import Context
from tapwise_server.store.database import Outage
from tapwise_server.store.tables import jobs

_LOOK_SECONDS = 0.2
_OWN = jobs.alias("own")
_URGENT_BESIDE = sa.select(jobs.c.id).where(
    _OWN.c.id == sa.bindparam("own"),
    ~_OWN.c.queue.endswith(routing.URGENT),
    jobs.c.worker == _OWN.c.worker,
    jobs.c.queue.endswith(routing.URGENT),
    jobs.c.state == "running",
    jobs.c.waiting.is_(None),  # or it may be waiting for the very executable that this job compiles
)


def give_way(context: Context) -> None:
    """Returns once no urgent job of the same worker can make progress. An urgent job itself never waits."""
    with suppress(*Outage):
        while context.store.database.row(_URGENT_BESIDE.params(own=context.attempt.job)):
            time.sleep(_LOOK_SECONDS)


@contextmanager
def giving_way(context: Context) -> Iterator[None]:
    """A timer interrupts the block, between two of Python's steps, to `give_way`.

    So the block must be on the main thread, and must not use the database.
    """

    def look(*_: object) -> None:
        give_way(context)
        if signal.getsignal(signal.SIGALRM) is look:
            signal.setitimer(signal.ITIMER_REAL, _LOOK_SECONDS)

    signal.signal(signal.SIGALRM, look)
    signal.siginterrupt(signal.SIGALRM, False)  # LLVM and XLA expect their system calls to go on
    try:
        look()
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
