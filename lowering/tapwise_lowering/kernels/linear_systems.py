"""Small dense systems, by elimination in plain ops.

JAX's own call LAPACK or cuSOLVER, which a portable StableHLO file cannot.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def _row(a: Array, k: Array) -> Array:
    return lax.dynamic_slice_in_dim(a, k, 1, a.ndim - 2)


def _column(a: Array, k: Array) -> Array:
    return lax.dynamic_slice_in_dim(a, k, 1, a.ndim - 1)


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _broadcast(a: Array, b: Array) -> tuple[Array, Array]:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return jnp.broadcast_to(a, (*batch, *a.shape[-2:])), jnp.broadcast_to(b, (*batch, *b.shape[-2:]))


def factor(a: Array) -> tuple[Array, Array, Array]:
    """LU with row pivoting: both triangles in one matrix, the order of a's rows, and the pivots from 0."""
    size = a.shape[-1]
    rows, columns = jnp.arange(size)[:, None], jnp.arange(size)
    order = jnp.broadcast_to(rows, (*a.shape[:-1], 1))
    if size == 0:
        return a, order, order[..., 0]

    def eliminate(state: Any, k: Array) -> tuple[Any, Array]:
        pivot = jnp.where(rows >= k, jnp.abs(_column(state[0], k)), -1).argmax(-2, keepdims=True)
        swap = jnp.where(rows == k, pivot, jnp.where(rows == pivot, k, rows))
        a, order = (jnp.take_along_axis(x, swap, -2) for x in state)
        head = _column(_row(a, k), k)
        ratios = jnp.where(rows > k, _column(a, k) / jnp.where(head == 0, 1, head), 0)
        a = a - ratios * jnp.where(columns > k, _row(a, k), 0)
        return (jnp.where((rows > k) & (columns == k), ratios, a), order), pivot[..., 0, 0]

    (a, order), pivots = lax.scan(eliminate, (a, order), columns)
    return a, order, jnp.moveaxis(pivots, 0, -1)


def _substitute(a: Array, b: Array, upper: bool, unit: bool) -> Array:
    rows = jnp.arange(a.shape[-1])[:, None]

    def settle(x: Array, k: Array) -> tuple[Array, None]:
        known = _row(x, k) if unit else _row(x, k) / _column(_row(a, k), k)
        pending = rows < k if upper else rows > k
        return jnp.where(rows == k, known, jnp.where(pending, x - _column(a, k) * known, x)), None

    return lax.scan(settle, b, rows[:, 0], reverse=upper)[0]


def solve_triangular(a: Array, b: Array, *, upper: bool, unit: bool = False) -> Array:
    a, b = _broadcast(a, b)
    if 0 in b.shape:
        return b
    used = jnp.triu(a, int(unit)) if upper else jnp.tril(a, -int(unit))
    x: Array = lax.custom_linear_solve(
        lambda x: _product(used, x) + (x if unit else 0),
        b,
        lambda _, b: _substitute(a, b, upper, unit),
        lambda _, b: _substitute(a.mT, b, not upper, unit),
    )
    return x


def solve(a: Array, b: Array) -> Array:
    """x of a @ x = b. A singular matrix gives inf or NaN."""
    a, b = _broadcast(a, b)
    if 0 in b.shape:
        return b
    lu, order, _ = factor(lax.stop_gradient(a))

    def plain(_: Any, b: Array) -> Array:
        return _substitute(lu, _substitute(lu, jnp.take_along_axis(b, order, -2), False, True), True, False)

    def transposed(_: Any, b: Array) -> Array:
        x = _substitute(lu.mT, _substitute(lu.mT, b, False, False), True, True)
        return jnp.take_along_axis(x, jnp.argsort(order, -2), -2)

    x: Array = lax.custom_linear_solve(lambda x: _product(a, x), b, plain, transposed)
    return x


def cholesky(a: Array) -> Array:
    """The lower factor, from the lower triangle. NaN if the matrix is not positive definite."""
    if 0 in a.shape:
        return a
    rows = jnp.arange(a.shape[-1])[:, None]

    def peel(rest: Array, k: Array) -> tuple[Array, Array]:
        column = jnp.where(rows >= k, _column(rest, k), 0) * lax.rsqrt(_column(_row(rest, k), k))
        return rest - column * column.mT.conj(), column[..., 0]

    # The lower triangle's values with a symmetric gradient, as PyTorch has it.
    mean = (a + a.mT.conj()) / 2
    return jnp.moveaxis(
        lax.scan(peel, lax.stop_gradient(a) + (mean - lax.stop_gradient(mean)), rows[:, 0])[1], 0, -1
    )
