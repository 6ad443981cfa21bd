"""Ops that read a shape, or rearrange values without computing any."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.errors import InputError, NotSymbolicError
from tapwise_lowering.ir.expressions import Expr, evaluate, render
from tapwise_lowering.ir.sizes import Size, is_symbolic
from tapwise_lowering.kernels.pointwise import array_of, with_parts
from tapwise_lowering.kernels.shuffle import shuffle, unshuffle
from tapwise_lowering.rules.aten.shape import repeat
from tapwise_lowering.rules.onnx.known import (
    Ints,
    Known,
    Tensor,
    axes_in,
    axis_in,
    choice,
    listed,
    numbers,
    numpy_for,
    of_sizes,
    same,
    traced,
)
from tapwise_lowering.rules.onnx.registry import Folds, onnx
from tapwise_lowering.rules.registry import rule

_OPEN_END = 2**31 - 1
"""Exporters write this, or more, for a slice that runs to the end."""


@rule("onnx.output")
def output(
    x: Any, *, shape: Sequence[Expr] | None = None, axes: Sequence[tuple[str, Array, int]] = ()
) -> Any:
    """A result of the model. A `shape` that export could not prove for all sizes is checked at each."""
    if shape is not None:
        sizes = {name: array.shape[axis] for name, array, axis in axes}
        if x.shape != tuple(evaluate(size, sizes) for size in shape):
            raise InputError(
                f"at {sizes} the output is {list(x.shape)}, not the [{', '.join(map(render, shape))}] "
                "that the bundle declares. Export the model again with a sample of these sizes"
            )
    return traced(x)


@onnx("Identity", plain=True)
def identity(x: Any) -> Any:
    return x


@onnx("Shape", likes=[0], plain=True)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Known:
    return of_sizes(x.shape[start:end])


@onnx("Size", likes=[0], plain=True)
def size_of(x: Tensor) -> Known:
    return of_sizes(math.prod(x.shape))


def _shape_for(x: Tensor, sizes: Sequence[Size]) -> Sequence[Size]:
    if isinstance(x, np.ndarray) and any(map(is_symbolic, sizes)):
        raise NotSymbolicError("the model computes a shape from a tensor of dynamic size")
    return sizes


@onnx("Reshape", constants=[1], folds=Folds.SIZES)
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    sizes = [x.shape[at] if size == 0 and not allowzero else size for at, size in enumerate(listed(shape))]
    return x.reshape(_shape_for(x, sizes))


@onnx("Flatten", folds=Folds.SIZES)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    at = axis if axis == x.ndim else axis_in(x.ndim, axis)
    return x.reshape(math.prod(x.shape[:at]), math.prod(x.shape[at:]))


@onnx("Squeeze", constants=[1], folds=Folds.SIZES)
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    chosen = [at for at, size in enumerate(x.shape) if same(size, 1)] if axes is None else axes
    return x.squeeze(tuple(axes_in(x.ndim, chosen)))


@onnx("Unsqueeze", constants=[1], folds=Folds.SIZES)
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return numpy_for(x).expand_dims(x, tuple(numbers(axes)))


@onnx("Transpose", folds=Folds.SIZES)
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return numpy_for(x).transpose(x, perm)


@onnx("Concat", folds=Folds.SIZES, origins=True)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return with_parts(numpy_for(parts[0]).concatenate([*map(array_of, parts)], axis), parts, axis)


@onnx("Expand", constants=[1], folds=Folds.SIZES)
def expand(x: Tensor, shape: Ints) -> Tensor:
    return numpy_for(x).broadcast_to(x, _shape_for(x, lax.broadcast_shapes(x.shape, tuple(listed(shape)))))


@onnx("Tile", constants=[1])
def tile(x: Array, repeats: Ints) -> Array:
    counts = listed(repeats)
    if len(counts) != x.ndim:
        raise InputError(f"repeats needs one count for each of {x.ndim} axes, got {counts}")
    return repeat(x, counts)


def part(x: Tensor, axis: int, start: Size, stop: Size, step: int = 1) -> Tensor:
    if isinstance(x, np.ndarray):
        first, last = _shape_for(x, (start, stop))
        return x[(slice(None),) * axis + (slice(first, last, step),)]
    return lax.slice_in_dim(x, start, stop, step, axis)


def _clamped(position: Size, size: Size, low: int, high: Size) -> Size:
    if is_symbolic(size) and not is_symbolic(position) and abs(position) >= _OPEN_END:
        return high if position > 0 else low
    return jax.core.min_dim(jax.core.max_dim(position if position >= 0 else position + size, low), high)


@onnx("Slice", constants=[1, 2, 3, 4], folds=Folds.SIZES)
def slice_(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    count = len(listed(starts))
    chosen = axes_in(x.ndim, range(count) if axes is None else axes)
    strides = numbers(steps) or [1] * count
    for axis, start, end, step in zip(chosen, listed(starts), listed(ends), strides, strict=True):
        size = x.shape[axis]
        if step == 0:
            raise InputError("a slice's step must not be 0")
        if step > 0:
            first, stop = _clamped(start, size, 0, size), _clamped(end, size, 0, size)
        else:  # the same places, counted from the other end
            first, stop = (
                size - 1 - _clamped(at, size, low, size - 1) for at, low in ((start, 0), (end, -1))
            )
            x = numpy_for(x).flip(x, axis)
        x = part(x, axis, first, jax.core.max_dim(first, stop), min(abs(step), _OPEN_END))
    return x


def pieces(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    if sum(lengths) != x.shape[axis] or any(length < 0 for length in lengths):
        raise InputError(f"an axis of size {x.shape[axis]} cannot be split into {list(lengths)}")
    return [part(x, axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


@onnx("Split", constants=[1], folds=Folds.SIZES)
def split(
    x: Tensor, split: Ints | None = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    axis, lengths = axis_in(x.ndim, axis), listed(split)
    if not lengths:
        size = x.shape[axis]
        each = size // outputs if num_outputs is None else (size + outputs - 1) // outputs
        lengths = [each] * (outputs - 1) + [each if num_outputs is None else size - each * (outputs - 1)]
    if len(lengths) != outputs:
        raise InputError(f"split gives {len(lengths)} parts, but the node has {outputs} outputs")
    return tuple(pieces(x, axis, lengths))


def _swap_channels(x: Array, outer: int, inner: int) -> Array:
    batch, _, *plane = x.shape
    return x.reshape(batch, outer, inner, *plane).swapaxes(1, 2).reshape(x.shape)


@onnx("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    choice("mode", mode, ("DCR", "CRD"))
    plan = shuffle(x, blocksize)
    return plan.apply(x if mode == "CRD" else _swap_channels(x, blocksize**2, plan.result[1]))


@onnx("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    choice("mode", mode, ("DCR", "CRD"))
    y = unshuffle(x, blocksize).apply(x)
    return y if mode == "CRD" else _swap_channels(y, x.shape[1], blocksize**2)


@onnx("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    row, column = (lax.broadcasted_iota(np.int64, x.shape[-2:], axis) for axis in (0, 1))
    diagonal = 0 if k is None else k.reshape(())
    return jnp.where(
        column - row >= diagonal if upper else column - row <= diagonal, x, np.zeros((), x.dtype)
    )
