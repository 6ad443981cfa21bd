"""Rows in order, as batches that are read ahead. A batch depends on the seed and its step, and no more."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from tapwise_export.format.storage import Arrays
from tapwise_server.datasets.augmentation import Windows
from tapwise_server.datasets.feed import Feed, Progress, Reader
from tapwise_server.datasets.prefetching import prefetched

_ORDER, _AUGMENT, _SPLIT = range(3)
"""Keep the uses of one seed apart."""


class BatchOptions(Protocol):
    """The fields of a job that decide which rows make up each batch."""

    @property
    def batch_size(self) -> int: ...
    @property
    def accumulate(self) -> int: ...
    @property
    def shuffle(self) -> bool: ...
    @property
    def seed(self) -> int: ...


@dataclass(frozen=True)
class Part:
    """The rows of a dataset that train, or those that validate."""

    feed: Feed
    rows: NDArray[np.int64]
    windows: Windows | None

    @property
    def row(self) -> Mapping[str, ShapeDtypeStruct]:
        return self.feed.row if self.windows is None else self.windows.row(self.feed.row)

    def check(self, path: Path, scratch: Path, tell: Progress = lambda done, total: None) -> None:
        """Reads every label, so that a bad one is refused before anything is compiled."""
        self.feed.check(path, scratch, self.rows.tolist(), tell)

    def batch(self, rows: int) -> dict[str, ShapeDtypeStruct]:
        return {name: ShapeDtypeStruct((rows, *a.shape), a.dtype) for name, a in self.row.items()}


class BatchInfo(NamedTuple):
    """Which rows a batch has, and its place among the batches of its step."""

    step: int
    number: int
    is_last: bool
    epoch: int
    rows: NDArray[np.int64]
    share: float


def held_out(count: int, share: float, seed: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    order, kept = np.random.default_rng([_SPLIT, seed]).permutation(count), max(1, round(count * share))
    return np.sort(order[kept:]), np.sort(order[:kept])


def steps_an_epoch(rows: int, options: BatchOptions) -> int:
    return -(-rows // (options.batch_size * options.accumulate))


def batch_order(rows: NDArray[np.int64], options: BatchOptions, steps: range) -> Iterator[BatchInfo]:
    size, width, order = options.batch_size, options.batch_size * options.accumulate, rows
    for step in steps:
        epoch, place = divmod(step, steps_an_epoch(len(rows), options))
        if options.shuffle and (place == 0 or step == steps.start):
            order = np.random.default_rng([_ORDER, epoch, options.seed]).permutation(rows)
        own = order[place * width :][:width]
        for number, start in enumerate(range(0, len(own), size)):
            chosen = own[start : start + size]
            yield BatchInfo(step, number, start + size >= len(own), epoch, chosen, len(chosen) / len(own))


def for_training(
    part: Part,
    read: Reader,
    options: BatchOptions,
    steps: range,
    own_rows: Callable[[int], slice] = slice,
) -> Iterator[tuple[BatchInfo, Arrays]]:
    """`own_rows` gives this host's rows of a batch of that size. `BatchInfo` is of the whole batch."""
    like, windows = part.row, part.windows

    def row(number: int, epoch: int) -> Arrays:
        if windows is None:
            return read(number)
        return windows.random(read(number), np.random.default_rng([_AUGMENT, epoch, number, options.seed]))

    def batch(info: BatchInfo) -> tuple[BatchInfo, Arrays]:
        own = info.rows[own_rows(len(info.rows))].tolist()
        return info, _stacked((row(number, info.epoch) for number in own), len(own), like)

    return prefetched(batch, batch_order(part.rows, options, steps))


def for_validation(
    part: Part, read: Reader, size: int, filled_to: Callable[[int], int]
) -> Iterator[tuple[Arrays, int]]:
    """Each batch, and how many of its rows count."""
    like, whole = part.row, prefetched(read, part.rows.tolist())
    rows = (tile for row in whole for tile in (part.windows.tiles(row) if part.windows else [row]))
    while own := list(islice(rows, size)):
        filled: Sequence[Arrays] = own + own[:1] * (filled_to(len(own)) - len(own))
        yield _stacked(filled, len(filled), like), len(own)


def _stacked(rows: Iterable[Arrays], count: int, like: Mapping[str, ShapeDtypeStruct]) -> Arrays:
    batch = {name: np.empty((count, *a.shape), a.dtype) for name, a in like.items()}
    for number, row in enumerate(rows):
        for name, array in batch.items():
            array[number] = row[name]
    return batch
