"""Weights by name, for an engine that does not keep them all in memory."""

import os
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeAlias

import safetensors

from tapwise_export.errors import BundleError
from tapwise_export.format.storage import Arrays

ReadWeights: TypeAlias = Callable[[Collection[str]], Arrays]


def from_memory(weights: Arrays) -> ReadWeights:
    return lambda names: {name: weights[name] for name in names}


class WeightFile:
    """It holds the file open, so a bundle may be moved, replaced or deleted while its model runs."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._first = self._stamp()

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def __call__(self, names: Collection[str]) -> Arrays:
        if not names:
            return {}
        if self._stamp() != self._first:
            raise BundleError(f"{self._path} was written to since the model was loaded. Load it again.")
        with safetensors.safe_open(f"/dev/fd/{self._descriptor}", framework="np") as file:
            return {name: file.get_tensor(name) for name in names}
