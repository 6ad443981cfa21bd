"""Tap tables on the CPU, by generated loops that take the tables as arguments and release the GIL."""

import math
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.hardware.devices import Device
from tapwise_export.media.resampling import tables
from tapwise_export.media.resampling.device import DeviceResampler
from tapwise_export.media.resampling.resampler import Passes, Planes, Resampler, weights
from tapwise_lowering.codegen import host, machine
from tapwise_lowering.codegen.builder import Routine
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.codegen.resampling import ResizedArgmax, TapPass
from tapwise_lowering.kernels.taps.fixed_point import FRACTION_BITS
from tapwise_lowering.kernels.taps.table import Table

_LANES = (32, 8, 4, 3, 2, 1)
_NARROW, _PLANES = 4, 4
"""A pass with so few lanes takes so many planes together."""
_function = cache(machine.function)


@dataclass(frozen=True)
class HostResampler(Resampler):
    isa: InstructionSet

    def _apply(self, x: NDArray[Any], passes: Passes, in_bytes: bool) -> NDArray[Any]:
        for axis, table in passes:
            call, shape = _pass(self.isa, x.shape, x.itemsize, axis, table, in_bytes)
            call(x, y := np.empty(shape, np.uint8 if in_bytes else np.float32))
            x = y
        return x

    def _argmax(self, y: Planes, axes: Sequence[Table], dtype: Any) -> NDArray[Any]:
        *depth, rows, columns = axes
        x = np.ascontiguousarray(np.moveaxis(y, 0, -1), np.float32)
        ids = np.empty([*(table.out_size for table in axes[:-1]), columns.out_size + self.isa.lanes], dtype)
        cells = *self._cells(rows), *self._cells(columns)
        call = _bound(ResizedArgmax(self.isa, 8 * ids.itemsize), *x.shape[-2:], *cells, ids.shape[-1])
        for number, target in enumerate(ids if depth else [ids]):
            plane = x
            if depth:  # a volume's slice is mixed first, and is then a picture
                read, table = tables.rows(depth[0], slice(number, number + 1))
                plane = self._apply(x[read], [(0, table)], False)
            call(plane, target)
        return ids[..., : columns.out_size]

    def _cells(self, table: Table) -> tuple[NDArray[Any], int, NDArray[Any]]:
        """An axis as `ResizedArgmax` takes it."""
        ends = table.index[:, [0, -1]]
        starts = np.flatnonzero(np.diff(ends, axis=0, prepend=-1).any(1))
        cells = np.append(np.column_stack([starts, ends[starts]]), table.out_size).astype(np.int32)
        shares = np.pad(table.weight[:, -1] * (table.width > 1), (0, self.isa.lanes)).astype(np.float32)
        return cells, len(starts), shares


@lru_cache(maxsize=16)
def _pass(
    isa: InstructionSet, shape: tuple[int, ...], itemsize: int, axis: int, table: Table, in_bytes: bool
) -> tuple[Callable[..., None], tuple[int, ...]]:
    """A call from x to y, and the shape of y. A folder's photos mostly share their size, and so this."""
    planes, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    lanes = next(n for n in _LANES if n <= inner)
    together = _PLANES if lanes <= _NARROW and planes >= _PLANES else 1
    routine = TapPass(isa, 8 * itemsize, lanes, FRACTION_BITS * in_bytes, together)
    taps = table.index.astype(np.int32), weights(table, in_bytes)
    call = _bound(routine, *taps, planes, shape[axis], table.out_size, table.width, inner)
    return call, (*shape[:axis], table.out_size, *shape[axis + 1 :])


def _bound(routine: Routine, *last: NDArray[Any] | int) -> Callable[..., None]:
    """Takes the first arguments, which are contiguous arrays."""
    function, fixed = _function(routine), [*map(_argument, last)]
    return lambda *first: function(*[x.ctypes.data for x in first], *fixed)


def _argument(value: NDArray[Any] | int) -> Any:
    """Unlike an address, such a pointer keeps its array alive."""
    return np.ascontiguousarray(value).ctypes.data_as(c_void_p) if isinstance(value, np.ndarray) else value


HOST = HostResampler(_isa) if (_isa := host.kernels().isa) else DeviceResampler(None)
"""On a processor that no code is generated for, XLA runs the accelerator's programs."""


def resampler_for(device: Device) -> Resampler:
    return HOST if device.target.platform == "cpu" else DeviceResampler(device.handle)
