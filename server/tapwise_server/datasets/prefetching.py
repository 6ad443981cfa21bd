"""Work on a few threads, ahead of whoever takes its results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from tapwise_lowering.codegen.cores import core_count

T = TypeVar("T")
U = TypeVar("U")
THREADS = min(8, core_count())


def prefetched(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    threads, waiting = ThreadPoolExecutor(THREADS, "tapwise-data"), iter(items)
    try:
        started = deque(threads.submit(work, item) for item in islice(waiting, THREADS))
        while started:
            started.extend(threads.submit(work, item) for item in islice(waiting, 1))
            yield started.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
