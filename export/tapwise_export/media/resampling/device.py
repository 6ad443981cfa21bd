"""Tap tables on an accelerator: a photo's bytes go up, and class ids come down.

Arrays and tables are padded to powers of two, so that a few executables serve every size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from tapwise_export.errors import device_memory_for
from tapwise_export.media.resampling.resampler import Passes, Planes, Resampler, weights
from tapwise_lowering import boundary
from tapwise_lowering.kernels.taps.arrays import along, resized, take
from tapwise_lowering.kernels.taps.fixed_point import FRACTION_BITS
from tapwise_lowering.kernels.taps.table import Table

_Taps = tuple[Any, Any, Any]
"""A padded table's index and weight, and how many of its taps are in use."""
_LEAST_TAPS = 64


@dataclass(frozen=True)
class DeviceResampler(Resampler):
    handle: Any

    def _apply(self, x: NDArray[Any], passes: Passes, in_bytes: bool) -> NDArray[Any]:
        counts = dict(enumerate(x.shape)) | {axis: table.out_size for axis, table in passes}
        taps = [_taps(table, in_bytes) for _, table in passes]
        program = partial(_resample, axes=tuple(axis for axis, _ in passes))
        return self._run(program, _padded(x, range(x.ndim)), taps)[tuple(map(slice, counts.values()))]

    def _argmax(self, y: Planes, axes: Sequence[Table], dtype: Any) -> NDArray[Any]:
        taps = [_taps(table, False) for table in axes]
        ids = self._run(partial(_largest, dtype=dtype), _padded(y, range(1, y.ndim)), taps)
        return ids[tuple(slice(table.out_size) for table in axes)]

    def _run(self, program: Any, *arguments: Any) -> NDArray[Any]:
        with device_memory_for("resizing a file"):
            return np.asarray(boundary.call(program, *boundary.device_put(arguments, self.handle)))


def _padded(x: NDArray[Any], axes: Sequence[int]) -> NDArray[Any]:
    margins = [
        (0, (1 << (side - 1).bit_length()) - side if a in axes else 0) for a, side in enumerate(x.shape)
    ]
    return np.pad(x, margins)


def _taps(table: Table, in_bytes: bool) -> _Taps:
    spare = [(0, 0), (0, max(0, _LEAST_TAPS - table.width))]
    index, weight = (_padded(np.pad(a, spare), (0, 1)) for a in (table.index, weights(table, in_bytes)))
    return index.T.astype(np.int32), weight.T, np.int32(table.width)


def _one_pass(x: Array, axis: int, taps: _Taps) -> Array:
    index, weight, count = taps
    in_bytes = weight.dtype == jnp.int32

    def add(tap: Array, total: Array) -> Array:
        term: Array = take(x, index[tap], axis).astype(weight.dtype) * along(weight[tap], x, axis)
        return total + term

    start = jnp.full(resized(x.shape, axis, index.shape[1]), in_bytes << (FRACTION_BITS - 1), weight.dtype)
    total: Array = lax.fori_loop(np.int32(0), count, add, start)
    return (total >> FRACTION_BITS).clip(0, 255).astype(jnp.uint8) if in_bytes else total


@partial(jax.jit, static_argnames="axes")
def _resample(x: Array, taps: list[_Taps], axes: tuple[int, ...]) -> Array:
    for axis, own in zip(axes, taps, strict=True):
        x = _one_pass(x, axis, own)
    return x


@partial(jax.jit, static_argnames="dtype")
def _largest(y: Array, taps: list[_Taps], dtype: Any) -> Array:
    """One class at a time, so that only two planes of the result's size are held."""

    def compare(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (best, ids), plane = state, y[number]
        for axis, (index, weight, _) in reversed(list(enumerate(taps))):
            below, above = (take(plane, index[k], axis) * along(weight[k], plane, axis) for k in (0, 1))
            plane = below + above
        return jnp.maximum(best, plane), jnp.where(plane > best, number.astype(dtype), ids)

    shape = [index.shape[1] for index, _, _ in taps]
    ids: Array = lax.fori_loop(
        0, len(y), compare, (jnp.full(shape, -np.inf, y.dtype), jnp.zeros(shape, dtype))
    )[1]
    return ids
