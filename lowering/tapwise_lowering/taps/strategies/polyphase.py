"""Shifted slices, for a table in which every `stride` inputs give `phases` outputs.

Output `j · phases + p` reads the inputs `j · stride + first + t`. The weights may differ with `j`,
which covers the edges, float32's uneven coordinates and the slow drift of `align_corners`.
"""

import operator
from fractions import Fraction
from functools import lru_cache, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.taps.arrays import along, pad_axis, resized, weighted
from tapwise_lowering.taps.table import Floats, Table

MAX_PERIOD = 32
MAX_SHIFTS = 48


class Period(NamedTuple):
    phases: int
    stride: int
    first: int
    weight: Floats
    """[shift, period, phase]."""


@lru_cache(maxsize=128)
def period_of(table: Table) -> Period | None:
    """The period with the fewest shifts, if the table has one."""
    rows, columns, weights = table.entries()
    if not len(rows):
        return None
    ratio = Fraction(table.out_size, table.in_size)
    best: tuple[int, int, int, int] | None = None
    for limit in (1, 2, 4, 8):
        near = max(ratio, 1 / ratio).limit_denominator(limit)
        phases, stride = near.as_integer_ratio() if ratio >= 1 else near.as_integer_ratio()[::-1]
        shifts = columns - rows // phases * stride
        span = int(np.ptp(shifts)) + 1
        if max(phases, stride) <= MAX_PERIOD and span <= MAX_SHIFTS and (best is None or span < best[0]):
            best = (span, phases, stride, int(shifts.min()))
    if best is None:
        return None
    span, phases, stride, first = best
    weight = np.zeros((span, -(-table.out_size // phases), phases))
    weight[columns - rows // phases * stride - first, rows // phases, rows % phases] = weights
    return Period(phases, stride, first, weight)


def fits(table: Table) -> bool:
    return period_of(table) is not None


def apply(x: Array, table: Table, axis: int) -> Array:
    period = period_of(table)
    assert period is not None
    phases, stride, first, weight = period
    span, count, _ = weight.shape
    blocks = count + (span - 1) // stride
    padded = pad_axis(x, axis, -first, blocks * stride + first - table.in_size)
    padded = padded.reshape(resized(x.shape, axis, blocks, stride))

    def shifted(shift: int) -> Array:
        block, offset = divmod(shift, stride)
        part = lax.slice_in_dim(padded, block, block + count, axis=axis)
        return lax.slice_in_dim(part, offset, offset + 1, axis=axis + 1)

    terms = [(shifted(shift), along(w, x, axis)) for shift, w in enumerate(weight) if w.any()]
    if table.copies:
        y = reduce(lambda y, term: jnp.where(term[1] != 0, term[0], y), terms[1:], terms[0][0])
    else:
        y = reduce(operator.add, (weighted(values, w) for values, w in terms))
    y = jnp.broadcast_to(y, resized(x.shape, axis, count, phases))
    return lax.slice_in_dim(y.reshape(resized(x.shape, axis, count * phases)), 0, table.out_size, axis=axis)
