"""Inverses, linear systems, determinants and Cholesky factors. Where PyTorch raises: NaN or inf."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from tapwise_lowering.kernels import linear_systems as kernels
from tapwise_lowering.rules.registry import aten


def _first(failed: Array) -> Array:
    """LAPACK's `info`: the first place that failed, from 1, or else 0."""
    return jnp.pad(failed, [*[(0, 0)] * (failed.ndim - 1), (1, 0)]).argmax(-1).astype(np.int32)


def _factored(a: Array) -> tuple[Array, Array, Array, Array]:
    """LU, its pivots from 1, its diagonal, and the sign of its permutation."""
    lu, _, pivots = kernels.factor(a)
    swaps = (pivots != jnp.arange(a.shape[-1])).sum(-1)
    return lu, (pivots + 1).astype(np.int32), jnp.diagonal(lu, 0, -2, -1), (1 - swaps % 2 * 2).astype(a.dtype)


def _identity(a: Array) -> Array:
    return jnp.eye(a.shape[-1], dtype=a.dtype)


@aten("linalg_inv_ex")
def inverse(a: Array, *, check_errors: bool = False) -> tuple[Array, Array]:
    return kernels.solve(a, _identity(a)), _first(_factored(a)[2] == 0)


@aten("_linalg_solve_ex")
def solve(a: Array, b: Array, *, left: bool = True, check_errors: bool = False) -> tuple[Array, ...]:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        x = kernels.solve(a, b[..., None])[..., 0]
    else:
        x = kernels.solve(a, b) if left else kernels.solve(a.mT, b.mT).mT
    lu, pivots, diagonal, _ = _factored(a)
    return x, lu, pivots, _first(diagonal == 0)


@aten("_linalg_det")
def determinant(a: Array) -> tuple[Array, ...]:
    lu, pivots, diagonal, sign = _factored(a)
    return sign * diagonal.prod(-1), lu, pivots


@aten("_linalg_slogdet")
def log_determinant(a: Array) -> tuple[Array, ...]:
    lu, pivots, diagonal, sign = _factored(a)
    return sign * jnp.sign(diagonal).prod(-1), jnp.log(jnp.abs(diagonal)).sum(-1), lu, pivots


@aten("linalg_solve_triangular")
def solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    if left:
        return kernels.solve_triangular(a, b, upper=upper, unit=unitriangular)
    return kernels.solve_triangular(a.mT, b.mT, upper=not upper, unit=unitriangular).mT


@aten("triangular_solve")
def triangular_solve(
    b: Array, a: Array, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Array, Array]:
    x = kernels.solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unit=unitriangular)
    return x, jnp.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))


@aten("cholesky")
def cholesky(a: Array, upper: bool = False) -> Array:
    return kernels.cholesky(a.mT).mT if upper else kernels.cholesky(a)


@aten("linalg_cholesky_ex")
def cholesky_with_info(a: Array, *, upper: bool = False, check_errors: bool = False) -> tuple[Array, Array]:
    factor = cholesky(a, upper)
    return factor, _first(~(jnp.diagonal(factor, 0, -2, -1).real > 0))
