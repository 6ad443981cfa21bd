"""Lets export's checks overlap: XLA compiles and runs on a thread while the caller's own goes on tracing.

The source is only ever touched on the caller's thread, and by one task at a time. It has modes, random
state and thread-local settings, so tasks are greenlets, which take turns only where they wait or give way.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")

_thread = ThreadPoolExecutor(1, "tapwise-check")
"""One, so that only one program's memory is held at a time. XLA uses every core for each."""
_unfinished = set[Future[Any]]()


class _Task(greenlet):
    awaited: Sequence[Future[Any]] = ()

    @property
    def is_ready(self) -> bool:
        return not self.awaited or any(future.done() for future in self.awaited)


def _await_any(futures: Sequence[Future[Any]]) -> None:
    task = getcurrent()
    if isinstance(task, _Task) and task.parent is not None:
        task.awaited = futures
        task.parent.switch()
    elif futures:
        wait(futures, return_when=FIRST_COMPLETED)


@contextmanager
def started(function: Callable[..., T], *arguments: Any) -> Iterator[Callable[[], T]]:
    """Starts a call on the thread, and gives what waits for its result. The call ends with the block."""
    _unfinished.add(future := _thread.submit(copy_context().run, function, *arguments))
    future.add_done_callback(_unfinished.discard)

    def result() -> T:
        if not future.done():
            _await_any([future])
        return future.result()

    try:
        yield result
    finally:
        if not future.cancel():
            wait([future])


def is_busy() -> bool:
    return bool(_unfinished)


def give_way() -> None:
    """Before long work: an earlier task whose result has come goes on first, and so keeps the thread busy."""
    _await_any(())


def settle() -> None:
    """Waits for all that has been started, and lets no other task start more meanwhile."""
    _thread.submit(lambda: None).result()


def together(*functions: Callable[[], Any]) -> list[Any]:
    """The result of each. While one waits, the first that can goes on. A failure ends them all."""
    tasks, results = [_Task(function) for function in functions], {}
    for task in tasks:
        task.gr_context = copy_context()
    try:
        while unfinished := [task for task in tasks if not task.dead]:
            if (ready := next((task for task in unfinished if task.is_ready), None)) is not None:
                results[ready] = ready.switch()
                give_way()
            else:
                _await_any([future for task in unfinished for future in task.awaited])
    finally:
        for task in reversed(tasks):
            if not task.dead:
                task.throw()
    return [results[task] for task in tasks]
