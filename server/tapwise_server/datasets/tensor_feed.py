"""A dataset of finished tensors: a column for each input, and one for each label."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import DTYPES
from tapwise_lowering.ir.graph import TensorSpec
from tapwise_lowering.ir.signature import check_names
from tapwise_server.datasets import columns
from tapwise_server.datasets.classes import AMBIGUITY
from tapwise_server.datasets.contents import Contents
from tapwise_server.datasets.feed import Progress, Reader
from tapwise_server.datasets.keys import LABEL


class Bound(NamedTuple):
    """A column's labels lie from 0 to `highest`, or are `ignored`."""

    column: str
    highest: int
    ignored: int


@dataclass
class TensorFeed:
    contents: Contents
    inputs: Sequence[TensorSpec]
    labels: Sequence[str]
    bounds: list[Bound] = field(default_factory=list)

    def __post_init__(self) -> None:
        found = self.contents.columns
        if missing := [spec.name for spec in self.inputs if spec.name not in found]:
            raise InputError(
                f"the dataset has no column for the model's input {missing[0]!r}; "
                f"it has {', '.join(map(repr, found))}"
            )
        check_names("label column", self.labels, found, complete=False)
        for name in self._names.values():
            if found[name]["dtype"] not in DTYPES or not found[name]["shape"]:
                raise InputError(f"column {name!r} is {_described(found[name])}; expected rows of numbers")
        if len(counts := {found[name]["shape"][0] for name in self._names.values()}) > 1 or 0 in counts:
            listing = ", ".join(f"{name!r} has {found[name]['shape'][0]}" for name in self._names.values())
            raise InputError(f"the columns need the same number of rows, and at least one: {listing}")
        for spec in self.inputs:
            if found[spec.name]["dtype"] != spec.dtype.name:
                raise InputError(
                    f"column {spec.name!r} is {_described(found[spec.name])}, "
                    f"and the model takes {spec.describe()}"
                )

    @property
    def _names(self) -> dict[str, str]:
        return {spec.name: spec.name for spec in self.inputs} | {LABEL + name: name for name in self.labels}

    def __len__(self) -> int:
        return int(self.contents.columns[self.inputs[0].name]["shape"][0])

    @property
    def row(self) -> Mapping[str, ShapeDtypeStruct]:
        found = {key: self.contents.columns[name] for key, name in self._names.items()}
        return {key: ShapeDtypeStruct(c["shape"][1:], DTYPES[c["dtype"]]) for key, c in found.items()}

    def check(self, path: Path, scratch: Path, rows: Sequence[int], tell: Progress) -> None:
        if not self.bounds:
            return
        with columns.opened(path, self.contents.format, [b.column for b in self.bounds], scratch) as found:
            for done, number in enumerate(rows, 1):
                for bound in self.bounds:
                    _check(found[bound.column].row(number), bound, number)
                tell(done, len(rows))

    @contextmanager
    def opened(self, path: Path, scratch: Path) -> Iterator[Reader]:
        names = self._names
        with columns.opened(path, self.contents.format, names.values(), scratch) as found:
            yield lambda number: {key: found[name].row(number) for key, name in names.items()}


def _described(column: Mapping[str, Any]) -> str:
    return f"{column['dtype']}{column['shape']}"


def _check(labels: NDArray[Any], bound: Bound, number: int) -> None:
    if labels.size == 0 or (labels.min() >= 0 and labels.max() <= bound.highest):
        return
    wide = labels.astype(np.float64).ravel()
    if len(wrong := wide[~((wide >= 0) & (wide <= bound.highest) | (wide == bound.ignored))]):
        where = f"row {number} of column {bound.column!r}"
        if wrong[0] == 255:
            advice = "Store foreground as 1, or give the loss `ignore_index: 255`."
            raise InputError(f"{where}: {AMBIGUITY} {advice}")
        raise InputError(f"{where} holds the label {wrong[0]:g}; expected 0 to {bound.highest}")
