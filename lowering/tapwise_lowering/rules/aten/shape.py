"""Ops that move or pick elements without arithmetic."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from tapwise_lowering.ir.dtypes import result_type
from tapwise_lowering.ir.sizes import Size, is_symbolic
from tapwise_lowering.kernels.pointwise import WithOrigin, array_of, with_parts
from tapwise_lowering.rules.registry import aten

_OPEN_END = 2**62
"""PyTorch writes a missing end of a slice as the largest int64."""

aten("clone", "alias", "lift_fresh_copy", "lift_fresh")(lambda x: x)
aten("detach")(lax.stop_gradient)
aten("sym_size.int")(lambda x, dim: x.shape[dim])
aten("sym_numel")(lambda x: math.prod(x.shape))
aten("view", "_unsafe_view", "view_copy")(jnp.reshape)
aten("permute", "permute_copy")(jnp.transpose)
aten("unsqueeze")(jnp.expand_dims)
aten("flip")(lambda x, dims: jnp.flip(x, dims) if x.ndim else x)
aten("roll")(lambda x, shifts, dims=(): jnp.roll(x, shifts, dims or None) if x.ndim else x)


@aten("repeat")
def repeat(x: Array, counts: Sequence[Size]) -> Array:
    """As a broadcast, which the passes see through."""
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    pairs = list(zip(counts, x.shape, strict=True))
    spread = lax.broadcast_in_dim(x, [*itertools.chain(*pairs)], range(1, 2 * x.ndim, 2))
    return spread.reshape([count * size for count, size in pairs])


@aten("squeeze.dims", "squeeze.dim")
def squeeze(x: Array, dims: int | Sequence[int]) -> Array:
    listed = [dims] if isinstance(dims, int) else dims
    return x.squeeze([dim for dim in listed if x.ndim and x.shape[dim] == 1])


@aten("expand")
def expand(x: Array, size: Sequence[Size], *, implicit: bool = False) -> Array:
    own = (*[1] * (len(size) - x.ndim), *x.shape)
    return jnp.broadcast_to(
        x, [kept if wanted == -1 else wanted for wanted, kept in zip(size, own, strict=True)]
    )


@aten("cat", origins=True)
def cat(tensors: Sequence[WithOrigin], dim: int = 0) -> WithOrigin:
    dtype = result_type(*map(array_of, tensors))
    parts = [x for x in tensors if array_of(x).shape != (0,)] or tensors  # such a tensor joins any shape
    return with_parts(jnp.concatenate([array_of(x).astype(dtype) for x in parts], dim), parts, dim)


def _bounds(size: Size, start: Size | None, end: Size | None) -> tuple[Size, Size]:
    def place(position: Size) -> Size:
        if not is_symbolic(position) and position >= _OPEN_END:
            return size
        return jax.core.min_dim(position, size) if position >= 0 else jax.core.max_dim(position + size, 0)

    first = place(0 if start is None else start)
    return first, jax.core.max_dim(first, place(size if end is None else end))


@aten("slice.Tensor")
def slice_(
    x: Array, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Array:
    return lax.slice_in_dim(x, *_bounds(x.shape[dim], start, end), step, dim % x.ndim)


@aten("slice_scatter")
def slice_scatter(
    x: Array, source: Array, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Array:
    first, stop = _bounds(x.shape[dim], start, end)
    if source.shape == x.shape:
        return source.astype(x.dtype)
    if step == 1:
        return lax.dynamic_update_slice_in_dim(x, source.astype(x.dtype), first, dim % x.ndim)
    return x.at[(*[slice(None)] * (dim % x.ndim), slice(first, stop, step))].set(source.astype(x.dtype))


@aten("narrow_copy")
def narrow(x: Array, dim: int, start: Size, length: Size) -> Array:
    first = start if start >= 0 else start + x.shape[dim]
    return slice_(x, dim, first, first + length)


@aten("unbind_copy.int")
def unbind(x: Array, dim: int = 0) -> tuple[Array, ...]:
    return jnp.unstack(x, axis=dim)


@aten("select.int")
def select(x: Array, dim: int, index: Size) -> Array:
    if isinstance(index, jax.Array):  # from `item()`
        return jnp.take(x, index, dim, mode="fill")
    first = index if index >= 0 else index + x.shape[dim]
    return slice_(x, dim, first, first + 1).squeeze(dim)


@aten("select_scatter")
def select_scatter(x: Array, source: Array, dim: int, index: Size) -> Array:
    return slice_scatter(x, jnp.expand_dims(source, dim), dim, index)


@aten("split_with_sizes")
def split_with_sizes(x: Array, sizes: Sequence[Size], dim: int = 0) -> list[Array]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [lax.slice_in_dim(x, start, stop, axis=dim % x.ndim) for start, stop in edges]
