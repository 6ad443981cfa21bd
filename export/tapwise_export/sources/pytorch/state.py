"""Refuses a model whose results depend on its earlier calls. A bundle keeps nothing between calls.

Many models write to themselves harmlessly: they cache a table, keep an attention map or count for a log.
So a write is not enough to refuse one. It is run, to see whether what it wrote reaches a result.
"""

import linecache
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from tapwise_export.errors import ExportError
from tapwise_export.format.storage import Arrays
from tapwise_export.reference.comparison import excess
from tapwise_export.sources.pytorch import fake_quantizers, reference
from tapwise_export.sources.pytorch.flat import Flat
from tapwise_export.sources.pytorch.snapshot import Change, Snapshot
from tapwise_export.sources.pytorch.tensors import to_numpy, to_torch
from tapwise_lowering.ir.dtypes import is_float

_ROUNDING = 1e-6
"""A cached value may be rounded otherwise than one that is computed in place."""
_FAR_AHEAD = 2**10 * 3 * 5**3 * 7
"""Calls. It is past any warm-up, and a multiple of the usual periods."""
_LONG_LIST = 128
_LISTED = 4
_NOT_THE_MODEL = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<")
_ADVICE = (
    "A bundle keeps nothing between calls. Make the state an input and an output, as in "
    "`def forward(self, x, state): ...; return y, new_state`, and hand it back with each call."
)


class Effects(NamedTuple):
    """What a call does beside giving its results."""

    writes: bool
    """Whether it writes to the model."""
    in_place: bool
    """Whether it writes into an array of the model's, and not only sets attributes."""
    changes_weights: bool
    remarks: list[str]


class Calls:
    """Calls a model as a user would, one call after another. Each method leaves the model as it was."""

    def __init__(self, flat: Flat, training: bool = False) -> None:
        """A training graph keeps its buffers from step to step, so there only other state counts."""
        self._flat, self._training = flat, training
        self._changed_inputs: dict[str, None] = {}

    def examine(self, sample: Arrays) -> Effects:
        start = Snapshot(self._flat.model)
        try:
            first, written = self._call(sample), start.changes()
            after_one = Snapshot(self._flat.model) if written else start
            differs = self._differs(sample, first)
            if (moving := after_one.changes()) and not differs:
                for change in moving:
                    _skip_ahead(change)
                differs = any(self._differs(sample, first) for _ in range(2))
            if differs:
                raise self._refusal(sample, start, written or moving)
        finally:
            start.restore()
        in_place = _is_in_place(written)
        if written:
            in_place |= self.check_after(sample, {name: _other_values(x) for name, x in sample.items()})
        remarks = [
            f"the model changes its input {name!r} in place, and a bundle never writes to an input: "
            "return the new value if the caller needs it"
            for name in self._changed_inputs
        ]
        if moving:
            remarks.append(
                f"each call changes {', '.join(_names(moving))}, which the bundle does not keep; "
                "no result was found to depend on that"
            )
        in_weights = any(isinstance(change.value, torch.nn.Parameter) for change in written)
        return Effects(bool(written), in_place, in_weights, remarks)

    def check_after(self, earlier: Arrays, inputs: Arrays) -> bool:
        """The results for `inputs` must be the same, whether or not a call with `earlier` came first.

        Returns whether the call with `inputs` writes into an array of the model's.
        """
        start = Snapshot(self._flat.model)
        try:
            try:
                alone = self._call(inputs)
            except ExportError:  # these inputs are our own invention
                return False
            in_place = _is_in_place(start.changes())
            start.restore()
            self._call(earlier)
            written = start.changes()
            if self._differs(inputs, alone):
                raise self._refusal(earlier, start, written)
            return in_place
        finally:
            start.restore()

    def _call(self, inputs: Arrays) -> Arrays:
        if self._training:
            return reference.run(self._flat, inputs)[0]
        tensors = {name: to_torch(array) for name, array in inputs.items()}
        outputs = reference.call_in_place(self._flat, [*tensors.values()])
        self._changed_inputs |= {n: None for n, x in tensors.items() if excess(to_numpy(x), inputs[n], 0)}
        return outputs

    def _differs(self, inputs: Arrays, expected: Arrays) -> bool:
        try:
            actual = self._call(inputs)
        except ExportError:
            return True
        return actual.keys() != expected.keys() or any(
            excess(actual[name], y, _ROUNDING) for name, y in expected.items()
        )

    def _refusal(self, inputs: Arrays, start: Snapshot, changes: Sequence[Change]) -> ExportError:
        if advice := fake_quantizers.still_observing(self._flat.model):
            return ExportError(advice)
        if not changes:
            return ExportError(
                "the model gives other results when it is called again with the same inputs, though nothing "
                "in it changes: look for a global, a class attribute, a clock or Python's random numbers. "
                + _ADVICE
            )
        by_name, listing = {change.name: change for change in changes}, ""
        for name in _names(changes):
            start.restore()
            line = _line_that(by_name[name], lambda: self._call(inputs)) if name in by_name else ""
            listing += f"\n  {name}{line}"
        return ExportError(
            f"the model's results depend on its earlier calls, which change:{listing}\n{_ADVICE}"
        )


def _is_in_place(changes: Sequence[Change]) -> bool:
    return any(isinstance(change.place.holder, torch.Tensor | np.ndarray) for change in changes)


def _other_values(array: np.ndarray) -> np.ndarray:
    """Rolling keeps ids and masks valid."""
    if not is_float(array.dtype):
        return np.roll(array, 1)
    return np.asarray(0.5 * array + 0.25 * np.random.default_rng(0).random(array.shape)).astype(array.dtype)


def _skip_ahead(change: Change) -> None:
    """As if very many calls had passed, since state may take that long to show."""
    value, holder = change.value, change.place.holder
    if isinstance(value, torch.Tensor | np.ndarray):
        with suppress(RuntimeError, TypeError):  # it may be a view that cannot be written, or hold objects
            torch.as_tensor(value).data.copy_(torch.tensor(_FAR_AHEAD - 1))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        is_falling = isinstance(change.before, int | float) and value < change.before
        holder[change.key] = type(value)(-_FAR_AHEAD if is_falling else _FAR_AHEAD - 1)
    elif value is holder and isinstance(value, list) and len(value) > len(change.before):
        value.extend(value[-1:] * _LONG_LIST)


def _names(changes: Sequence[Change]) -> list[str]:
    names = list(dict.fromkeys(change.name for change in changes))
    return names[:_LISTED] + [f"{len(names) - _LISTED} more"] * (len(names) > _LISTED)


def _line_that(change: Change, call: Callable[[], object]) -> str:
    """Follows a call through the user's own lines, up to the one that makes the change."""
    last, found = "", ""

    def is_own(frame: FrameType) -> bool:
        return not frame.f_code.co_filename.startswith(_NOT_THE_MODEL)

    def follow(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last, found
        if found or not is_own(frame):
            return None
        if change.has_happened():
            found = last
        here = frame.f_back if event == "return" else frame
        while here is not None and not is_own(here):
            here = here.f_back
        if here is not None:
            file, number = here.f_code.co_filename, here.f_lineno
            last = f", at {Path(file).name}:{number}: {linecache.getline(file, number).strip()}"
        return follow

    other = sys.gettrace()
    sys.settrace(follow)
    try:
        call()
    finally:
        sys.settrace(other)
    return found
