"""One gather for each tap. It fits every table."""

from jax import Array

from tapwise_lowering.taps.arrays import along, take, total, weighted
from tapwise_lowering.taps.table import Table

MAX_UNROLLED = 48
"""Wider rows are reduced as an array axis, to bound compile time."""


def apply(x: Array, table: Table, axis: int) -> Array:
    if table.width > MAX_UNROLLED:
        return weighted(take(x, table.index, axis), along(table.weight, x, axis)).sum(axis + 1, x.dtype)
    taps = zip(table.index.T, table.weight.T, strict=True)
    return total(weighted(take(x, index, axis), along(w, x, axis)) for index, w in taps)
