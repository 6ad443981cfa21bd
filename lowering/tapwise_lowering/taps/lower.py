"""Turns the passes of one resize or pad into plain JAX, for one platform."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.dtypes import FLOAT32, accumulator
from tapwise_lowering.sizes import is_symbolic
from tapwise_lowering.taps import chooser, symbolic
from tapwise_lowering.taps.algebra import Size
from tapwise_lowering.taps.arrays import add_runs
from tapwise_lowering.taps.axis_map import Pass
from tapwise_lowering.taps.fixed_point import FRACTION_BITS, FixedPoint
from tapwise_lowering.taps.strategies import STRATEGIES
from tapwise_lowering.taps.table import table_of

_TYPICAL_SIZE = 8
"""What the chooser takes a symbolic batch or channel count to be."""


def result_shape(shape: Sequence[Size], passes: Sequence[Pass], transposed: bool) -> tuple[Size, ...]:
    result = list(shape)
    for axis, axis_map in passes:
        result[axis] = axis_map.in_size if transposed else axis_map.out_size
    return tuple(result)


def lower(x: Array, *, passes: Sequence[Pass], transposed: bool, platform: str) -> Array:
    shape = result_shape(x.shape, passes, transposed)
    if 0 in shape or 0 in x.shape:
        return jnp.zeros(shape, x.dtype)
    passes = [Pass(axis % x.ndim, axis_map) for axis, axis_map in passes]
    if isinstance(passes[0].map, FixedPoint):
        for one in passes:
            x = _fixed_point(x, one, platform)
        return x
    copies = not transposed and all(axis_map.copies for _, axis_map in passes)
    y = x if copies else x.astype(accumulator(x.dtype))
    tables = [(axis, table_of(axis_map, transposed)) for axis, axis_map in passes if axis_map.is_concrete]
    tables = [(axis, table) for axis, table in tables if not table.is_identity]
    y = run(y, chooser.plan(_typical(y.shape), y.dtype, tables, platform))
    for axis, axis_map in passes:
        if not axis_map.is_concrete:
            y = symbolic.apply(y, axis_map, axis, transposed)
    return y.astype(x.dtype)


def run(x: Array, steps: Sequence[chooser.Step]) -> Array:
    for number, (axis, table, strategy) in enumerate(steps):
        if number:
            # Fused into the next pass, each value would be computed again for every tap that reads it.
            x = lax.optimization_barrier(x)
        x = add_runs(STRATEGIES[strategy].apply(x, table, axis), x, table.runs, axis)
    return x


def _typical(shape: Sequence[Size]) -> tuple[int, ...]:
    return tuple(_TYPICAL_SIZE if is_symbolic(size) else size for size in shape)


def _fixed_point(x: Array, one: Pass, platform: str) -> Array:
    axis, axis_map = one
    unit = 1 << FRACTION_BITS
    if not axis_map.is_concrete:
        total = symbolic.apply(x.astype(np.int32), axis_map, axis, False, unit)
    else:
        table = table_of(axis_map)
        if table.is_identity:
            return x
        if not (table.weight * 2**15 % 1).any():
            # 9 whole bits and 15 of fraction: float32 holds every partial sum exactly.
            y = run(x.astype(FLOAT32), chooser.plan(_typical(x.shape), FLOAT32, [(axis, table)], platform))
            return lax.optimization_barrier(jnp.clip(jnp.floor(y + 0.5), 0, 255).astype(x.dtype))  # type: ignore[no-any-return]
        wide, table = x.astype(np.int32), replace(table, weight=table.weight * unit)
        total = run(wide, chooser.plan(_typical(x.shape), wide.dtype, [(axis, table)], platform))
    return lax.optimization_barrier(jnp.clip((total + unit // 2) >> FRACTION_BITS, 0, 255).astype(x.dtype))  # type: ignore[no-any-return]
