"""A product with the table as a dense matrix."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.taps.strategies import gather
from tapwise_lowering.taps.table import Table

MAX_ENTRIES = 1 << 19
"""Beyond this the matrix is not built, so that memory grows with in + out and not with in × out."""


def fits(table: Table) -> bool:
    return not table.copies and table.in_size * table.out_size <= MAX_ENTRIES


def apply(x: Array, table: Table, axis: int) -> Array:
    dense = np.zeros((table.in_size, table.out_size), x.dtype)
    rows, columns, weights = table.entries()
    dense[columns, rows] = weights
    product = lax.dot_general(x, dense, (((axis,), (0,)), ((), ())), precision=lax.Precision.HIGHEST)
    y = jnp.moveaxis(product, -1, axis)
    # The zeros of the matrix spread a NaN or inf over its whole row, so one column tells of any.
    spoiled = ~jnp.isfinite(product[..., 0]).all()
    # A loop of no turn or one, since a conditional would copy the result that it passes through.
    redone: tuple[Array, Array] = lax.while_loop(
        lambda state: state[0], lambda _: (jnp.array(False), gather.apply(x, table, axis)), (spoiled, y)
    )
    return redone[1]
