"""Many files through three stages that overlap: read, compute in batches, and write."""

import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

from tapwise_lowering.codegen.cores import core_count

T = TypeVar("T")
MAX_ROWS = 32
FEWEST_FILES = 8
"""Fewer are not batched, since a new batch size costs a compile."""
_THREADS = min(16, max(2, core_count()))
_AHEAD_BYTES = 1 << 30
_LIGHT_BYTES, _QUICK_SECONDS = 2 << 20, 2e-3
"""Such an item's work is mostly Python's, so threads would only take the lock from each other."""
_PATIENCE, _LONG_SECONDS = 12, 0.05
"""A stage goes to threads for good once its slow items outnumber its quick ones by so many. A long one counts
as several. A busy machine's pauses make only a few items slow.
"""


@dataclass(frozen=True)
class Stages(Generic[T]):
    read: Callable[[T], Any]
    compute: Callable[[T, Any, Callable[[int, int], None]], Any]
    """For one item alone. Its last argument is told of each tile."""
    write: Callable[[T, Any], Any]
    weigh: Callable[[Any], int] = lambda read: _AHEAD_BYTES
    """The bytes that an item takes on its way. They decide how many are in hand at once."""
    rows: int = 1
    key: Callable[[T, Any], Hashable | None] = lambda item, read: None
    """Items of one key are computed together, `rows` at a time. None is for one that goes alone."""
    compute_all: Callable[[Sequence[T], Sequence[Any]], Sequence[Any] | None] = lambda items, reads: None
    """None sends them through `compute` one by one."""


class _Stage:
    """Calls a function on threads. Light items stay on the caller's, for as long as they prove quick."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._slow = function, 0.0
        self.threads = ThreadPoolExecutor(_THREADS, name)

    def uses_threads(self, is_light: bool) -> bool:
        return not is_light or self._slow > _PATIENCE

    def start(self, is_light: bool, *arguments: Any) -> Future[Any]:
        if self.uses_threads(is_light):
            return self.threads.submit(self._function, *arguments)
        done, began = Future[Any](), time.perf_counter()
        try:
            done.set_result(self._function(*arguments))
        except Exception as error:
            done.set_exception(error)
        took = time.perf_counter() - began
        change = -1 if took <= _QUICK_SECONDS else min(max(1, took / _LONG_SECONDS), _PATIENCE / 2)
        self._slow = max(0, self._slow + change)
        return done


def outcomes(
    items: Iterable[T], stages: Stages[T], within: Callable[[int, int], None] = lambda done, total: None
) -> Generator[tuple[T, Any], None, None]:
    """Each item with what `write` gave, or with the exception of a stage. They may come in another order."""
    readers, writers = _Stage(stages.read, "tapwise-read"), _Stage(stages.write, "tapwise-write")
    model = ThreadPoolExecutor(1, "tapwise-compute")
    waiting, ahead, is_light = iter(items), 1, False
    reading: deque[tuple[T, Future[Any]]] = deque()
    writing: deque[tuple[T, Future[Any]]] = deque()
    batches: dict[Hashable, list[tuple[T, Any]]] = {}
    running: list[tuple[Sequence[tuple[T, Any]], Future[Any]]] = []

    def finish(batch: Sequence[tuple[T, Any]], together: Sequence[Any] | None) -> Iterator[tuple[T, Any]]:
        for row, (item, read) in enumerate(batch):
            try:
                result = together[row] if together else stages.compute(item, read, within)
            except Exception as error:
                yield item, error
            else:
                writing.append((item, writers.start(is_light, item, result)))

    def compute(following: Sequence[tuple[T, Any]] = ()) -> Iterator[tuple[T, Any]]:
        """Finishes the batch in hand while the following one runs. The model never has two calls at once."""
        batch, future = running.pop() if running else ((), None)
        if not (together := future and future.result()):
            yield from finish(batch, None)
        if following:
            running.append((following, model.submit(stages.compute_all, *zip(*following, strict=True))))
        if together:
            yield from finish(batch, together)

    def written(left: int) -> Iterator[tuple[T, Any]]:
        while writing and (len(writing) > left or writing[0][1].done()):
            item, future = writing.popleft()
            yield item, future.exception() or future.result()

    try:
        while True:
            more = islice(waiting, max(0, ahead * readers.uses_threads(is_light) + 1 - len(reading)))
            reading.extend((item, readers.start(is_light, item)) for item in more)
            if not reading:
                break
            item, future = reading.popleft()
            if error := future.exception():
                yield item, error
                continue
            weight = max(1, stages.weigh(read := future.result()))
            ahead = max(1, min(_AHEAD_BYTES // weight, 2 * stages.rows + _THREADS))
            is_light = stages.rows > 1 and weight <= _LIGHT_BYTES
            if stages.rows == 1 or (key := stages.key(item, read)) is None:
                yield from compute()
                yield from finish([(item, read)], None)
            else:
                batches.setdefault(key, []).append((item, read))
                if len(batches[key]) >= stages.rows:
                    yield from compute(batches.pop(key))
                elif sum(map(len, batches.values())) > 2 * stages.rows:  # of so many shapes that none fills
                    yield from compute(batches.pop(next(iter(batches))))
            del read, future
            yield from written(ahead)
        while batches or running:
            yield from compute(batches.pop(next(iter(batches))) if batches else ())
            yield from written(ahead)
        yield from written(0)
    finally:
        for threads in (readers.threads, model, writers.threads):
            threads.shutdown(cancel_futures=True)
