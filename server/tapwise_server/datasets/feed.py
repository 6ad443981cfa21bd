"""What the batches need from a dataset, whatever its format."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from jax import ShapeDtypeStruct

from tapwise_export.format.storage import Arrays

Reader = Callable[[int], Arrays]
"""A row's inputs and labels, whole. Several threads may call it at once."""
Progress = Callable[[int, int], None]
"""Takes the rows done, and their total."""


class Feed(Protocol):
    def __len__(self) -> int: ...

    @property
    def row(self) -> Mapping[str, ShapeDtypeStruct]:
        """A row before any crop: the inputs first, then what the losses read."""

    def check(self, path: Path, scratch: Path, rows: Sequence[int], tell: Progress) -> None:
        """Reads those rows' labels, and refuses one that does not fit its input or the model's classes."""

    def opened(self, path: Path, scratch: Path) -> AbstractContextManager[Reader]: ...
