"""Convolutions as matrix products, where XLA's own are slow."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def by_patches(x: Array, weight: Array, precision: lax.Precision) -> Array:
    """For windows that tile the input, as a vision transformer's do.

    A convolution's backward pass would spread the gradient out with zeros: 256 times the work for 16 × 16.
    """
    (batch, channels, *sizes), window = x.shape, weight.shape[2:]
    tiles = [(size // k, k) for size, k in zip(sizes, window, strict=True)]
    crops = [(0, count * k - size, 0) for (count, k), size in zip(tiles, sizes, strict=True)]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *crops])
    x = x.reshape(batch, channels, *(size for tile in tiles for size in tile))
    inside = [1, *range(3, x.ndim, 2)], [*range(1, weight.ndim)]
    return jnp.moveaxis(jnp.tensordot(x, weight, inside, precision=precision), -1, 1)


def by_products(
    x: Array,
    weight: Array,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    *,
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    lhs_dilation: Sequence[int] | None = None,
) -> Array:
    """One product for each place in the filter. On a CPU, XLA runs a float64 convolution as plain loops.

    It takes the arguments of `lax.conv_general_dilated`, with channels first.
    """
    (outputs, channels, *window), groups = weight.shape, feature_group_count
    spread = [(*pad, step - 1) for pad, step in zip(padding, lhs_dilation or [1] * len(window), strict=True)]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *spread])
    x = jnp.moveaxis(x.reshape(x.shape[0], groups, channels, *x.shape[2:]), (1, 2), (0, -1))
    reach = [size - d * (k - 1) for size, d, k in zip(x.shape[2:-1], rhs_dilation, window, strict=True)]
    starts = np.array([*np.ndindex(*window)]) * rhs_dilation
    filters = weight.reshape(groups, outputs // groups, channels, len(starts)).transpose(3, 0, 2, 1)

    def term(start: Array, matrix: Array) -> Array:
        under = lax.dynamic_slice(x, (0, 0, *start, 0), (*x.shape[:2], *reach, channels))
        under = lax.slice(under, [0] * x.ndim, under.shape, (1, 1, *window_strides, 1))
        return jnp.einsum("g...c,gco->g...o", under, matrix, precision=lax.Precision.HIGHEST)

    if len(starts) == 1:
        y = term(starts[0], filters[0])
    else:
        # The backward pass slices again, or it would keep a copy of the input for each place.
        add = jax.checkpoint(lambda total, tap: (total + term(*tap), None), prevent_cse=False)
        y = lax.scan(add, jnp.zeros_like(term(starts[0], filters[0])), (starts, filters))[0]
    y = jnp.moveaxis(y, (0, -1), (1, 2))
    return y.reshape(y.shape[0], outputs, *y.shape[3:])
