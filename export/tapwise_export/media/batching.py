"""Many files through three stages that overlap: read on threads, compute in batches, and write on threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

T = TypeVar("T")
MAX_ROWS = 32
FEWEST_FILES = 8
"""Fewer are not batched, since a new batch size costs a compile."""
_THREADS = min(16, max(2, os.cpu_count() or 1))
_AHEAD_BYTES = 1 << 30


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


def outcomes(
    items: Iterable[T], stages: Stages[T], within: Callable[[int, int], None] = lambda done, total: None
) -> Generator[tuple[T, Any], None, None]:
    """Each item with what `write` gave, or with the exception of a stage. They may come in another order."""
    readers, writers = (
        ThreadPoolExecutor(_THREADS, "tapwise-read"),
        ThreadPoolExecutor(_THREADS, "tapwise-write"),
    )
    waiting, ahead = iter(items), 1
    reading: deque[tuple[T, Future[Any]]] = deque()
    writing: deque[tuple[T, Future[Any]]] = deque()
    batches: dict[Hashable, list[tuple[T, Any]]] = {}

    def compute(batch: Sequence[tuple[T, Any]], is_alone: bool = False) -> Iterator[tuple[T, Any]]:
        together = None if is_alone else stages.compute_all(*zip(*batch, strict=True))
        for row, (item, read) in enumerate(batch):
            try:
                result = together[row] if together else stages.compute(item, read, within)
            except Exception as error:
                yield item, error
            else:
                writing.append((item, writers.submit(stages.write, item, result)))

    def written(left: int) -> Iterator[tuple[T, Any]]:
        while writing and (len(writing) > left or writing[0][1].done()):
            item, future = writing.popleft()
            yield item, future.exception() or future.result()

    try:
        while True:
            more = islice(waiting, max(0, ahead + 1 - len(reading)))
            reading.extend((item, readers.submit(stages.read, item)) for item in more)
            if not reading:
                break
            item, future = reading.popleft()
            if error := future.exception():
                yield item, error
                continue
            weight = max(1, stages.weigh(read := future.result()))
            ahead = max(1, min(_AHEAD_BYTES // weight, 2 * stages.rows + _THREADS))
            if stages.rows == 1 or (key := stages.key(item, read)) is None:
                yield from compute([(item, read)], is_alone=True)
            else:
                batches.setdefault(key, []).append((item, read))
                if len(batches[key]) >= stages.rows:
                    yield from compute(batches.pop(key))
                elif sum(map(len, batches.values())) > 2 * stages.rows:  # of so many shapes that none fills
                    yield from compute(batches.pop(next(iter(batches))))
            del read, future
            yield from written(ahead)
        while batches:
            yield from compute(batches.pop(next(iter(batches))))
            yield from written(ahead)
        yield from written(0)
    finally:
        for threads in (readers, writers):
            threads.shutdown(cancel_futures=True)
