"""Resize and pad for JAX arrays, with the signatures and results of `torch.nn.functional`.

They work under jit, vmap, grad and jvp, and at symbolic sizes. They follow the caller's 64-bit
mode, and refuse a 64-bit input when it is off.
"""

import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import refuse_narrowing
from tapwise_lowering.ir.sizes import Size, is_symbolic, scaled
from tapwise_lowering.kernels import adaptive_max, resize, shuffle
from tapwise_lowering.kernels import grid as grids
from tapwise_lowering.kernels import pad as pads
from tapwise_lowering.kernels.taps.axis_map import Pass
from tapwise_lowering.kernels.taps.primitive import apply_taps
from tapwise_lowering.passes import standalone

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "grid_sample",
    "interpolate",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
]

standalone.register()

_FILTERS = {
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
    "lanczos": ("lanczos", 2),
}
"""Mode → its filter, and the number of axes that it resizes."""
_UNFILTERED = ("nearest", "nearest-exact", "area")


def _array(op: str, x: ArrayLike) -> Array:
    if isinstance(dtype := getattr(x, "dtype", None), np.dtype):
        refuse_narrowing(op, dtype)
    return jnp.asarray(x)


def _as_pytorch_sees(op: str, x: Array, channels_last: bool) -> resize.Operand:
    if not channels_last:
        return x
    if x.ndim < 3:
        raise InputError(f"{op}: channels_last needs an input [N, ..., C], got {list(x.shape)}")
    return jax.ShapeDtypeStruct((x.shape[0], x.shape[-1], *x.shape[1:-1]), x.dtype)


def _apply(x: Array, passes: Sequence[Pass], channels_last: bool) -> Array:
    return apply_taps(x, [Pass(axis - channels_last, axis_map) for axis, axis_map in passes])


def _size(op: str, name: str, value: Any) -> Size:
    try:
        return value if is_symbolic(value) else operator.index(value)
    except TypeError:
        raise InputError(f"{op}: {name} must hold integers, got {value!r}") from None


def _per_axis(op: str, name: str, value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value] * rank
    if len(values) != rank:
        raise InputError(f"{op}: {name} needs one value for each of {rank} spatial axes, got {value!r}")
    return values


def _check_mode(mode: str, rank: int, align_corners: bool | None, antialias: bool) -> None:
    if mode not in (*_UNFILTERED, *_FILTERS):
        raise InputError(
            f"interpolate: mode must be one of {', '.join([*_UNFILTERED, *_FILTERS])}; got {mode!r}"
        )
    if mode in _UNFILTERED and align_corners is not None:
        raise InputError(f"interpolate: align_corners cannot be set with mode {mode!r}")
    if mode in _FILTERS and _FILTERS[mode][1] != rank:
        raise InputError(
            f"interpolate: mode {mode!r} needs a {_FILTERS[mode][1] + 2}-d input, got {rank + 2}-d"
        )
    if antialias and (mode not in _FILTERS or rank != 2):
        raise InputError(f"interpolate: antialias needs mode bilinear, bicubic or lanczos, got {mode!r}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise InputError("interpolate: mode 'lanczos' needs antialias=True, and refuses align_corners=True")


def interpolate(
    input: ArrayLike,
    size: Size | Sequence[Size] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    channels_last: bool = False,
) -> Array:
    """Resize the spatial axes of [N, C, (D,) (H,) W] to `size`, or by `scale_factor`.

    With `channels_last`, the input and the result are [N, (D,) (H,) W, C].
    """
    array = _array("interpolate", input)
    x = _as_pytorch_sees("interpolate", array, channels_last)
    in_sizes, rank = x.shape[2:], len(x.shape) - 2
    if not 1 <= rank <= 3 or x.shape[1] == 0:
        raise InputError(
            f"interpolate: the input must be [N, C, (D,) (H,) W] with C > 0, got {list(x.shape)}"
        )
    _check_mode(mode, rank, align_corners, antialias)
    if (size is None) == (scale_factor is None):
        raise InputError("interpolate: give exactly one of size and scale_factor")
    scales: list[float | None] = [None] * rank
    if size is not None:
        if recompute_scale_factor:
            raise InputError("interpolate: recompute_scale_factor has no meaning with size")
        out_sizes = [_size("interpolate", "size", s) for s in _per_axis("interpolate", "size", size, rank)]
    else:
        factors = _per_axis("interpolate", "scale_factor", scale_factor, rank)
        if not all(isinstance(factor, Real) and 0 < float(factor) < math.inf for factor in factors):
            raise InputError(f"interpolate: scale_factor must hold numbers above 0, got {scale_factor!r}")
        out_sizes = [scaled(s, float(factor)) for s, factor in zip(in_sizes, factors, strict=True)]
        if not recompute_scale_factor:
            scales = [float(factor) for factor in factors]
    if mode == "area":
        return _apply(array, resize.area_passes(x, out_sizes), channels_last)
    kind = _FILTERS[mode][0] if mode in _FILTERS else mode
    passes = resize.resize_passes(
        x.dtype, in_sizes, out_sizes, scales, kind, align_corners=bool(align_corners), antialias=antialias
    )
    return _apply(array, passes, channels_last)


def pad(
    input: ArrayLike,
    pad: Sequence[Size],
    mode: str = "constant",
    value: float | None = None,
    *,
    channels_last: bool = False,
) -> Array:
    """Pad the last axes: `pad` is (before, after) for the last, then for the one before it.

    With `channels_last`, the input is [N, ..., C] and the amounts start at the axis before C.
    """
    if not isinstance(pad, Sequence):
        raise InputError(f"pad: pad must be a sequence of integers, got {pad!r}")
    array, amounts = _array("pad", input), [_size("pad", "pad", amount) for amount in pad]
    x = _as_pytorch_sees("pad", array, channels_last)
    if channels_last and len(amounts) > 2 * (array.ndim - 2):
        raise InputError(f"pad: with channels_last, pad covers the spatial axes only, got {amounts}")
    if mode == "constant":
        return pads.pad(array, [0, 0, *amounts] if channels_last else amounts, mode, value)
    return _apply(array, pads.pad_passes(x, amounts, mode, value), channels_last)


def _pooled(op: str, input: ArrayLike, output_size: Any, rank: int) -> tuple[Array, list[Size]]:
    x = _array(op, input)
    if x.ndim <= rank:
        raise InputError(f"{op}: a {rank}-d pool needs {rank + 1} or {rank + 2} axes, got {list(x.shape)}")
    wanted = zip(_per_axis(op, "output_size", output_size, rank), x.shape[-rank:], strict=True)
    return x, [kept if size is None else _size(op, "output_size", size) for size, kept in wanted]


def _adaptive_avg(input: ArrayLike, output_size: Any, rank: int) -> Array:
    x, sizes = _pooled("adaptive_avg_pool", input, output_size, rank)
    return apply_taps(x, resize.area_passes(x, sizes))


def _adaptive_max(input: ArrayLike, output_size: Any, rank: int, return_indices: bool) -> Any:
    result = adaptive_max.adaptive_max_pool(*_pooled("adaptive_max_pool", input, output_size, rank))
    return result if return_indices else result[0]


def adaptive_avg_pool1d(input: ArrayLike, output_size: Any) -> Array:
    return _adaptive_avg(input, output_size, 1)


def adaptive_avg_pool2d(input: ArrayLike, output_size: Any) -> Array:
    return _adaptive_avg(input, output_size, 2)


def adaptive_avg_pool3d(input: ArrayLike, output_size: Any) -> Array:
    return _adaptive_avg(input, output_size, 3)


def adaptive_max_pool1d(input: ArrayLike, output_size: Any, return_indices: bool = False) -> Any:
    return _adaptive_max(input, output_size, 1, return_indices)


def adaptive_max_pool2d(input: ArrayLike, output_size: Any, return_indices: bool = False) -> Any:
    return _adaptive_max(input, output_size, 2, return_indices)


def adaptive_max_pool3d(input: ArrayLike, output_size: Any, return_indices: bool = False) -> Any:
    return _adaptive_max(input, output_size, 3, return_indices)


def pixel_shuffle(input: ArrayLike, upscale_factor: int) -> Array:
    x = _array("pixel_shuffle", input)
    return shuffle.shuffle(x, upscale_factor).apply(x)


def pixel_unshuffle(input: ArrayLike, downscale_factor: int) -> Array:
    x = _array("pixel_unshuffle", input)
    return shuffle.unshuffle(x, downscale_factor).apply(x)


def grid_sample(
    input: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Array:
    """Read [N, C, (D,) H, W] at the points of `grid`, whose last axis is (x, y[, z]) from -1 to 1."""
    how = grids.Sampling(mode, padding_mode, bool(align_corners))
    return grids.grid_sample(_array("grid_sample", input), _array("grid_sample", grid), how)


def affine_grid(theta: ArrayLike, size: Sequence[Size], align_corners: bool | None = None) -> Array:
    sizes = [_size("affine_grid", "size", s) for s in size]
    return grids.affine_grid(_array("affine_grid", theta), sizes, bool(align_corners))
