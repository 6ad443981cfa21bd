"""Grids, adaptive max pooling and pixel shuffles."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from tapwise_lowering.kernels import shuffle
from tapwise_lowering.kernels.adaptive_max import adaptive_max_pool
from tapwise_lowering.kernels.grid import MODES, PADDINGS, Sampling, affine_grid, grid_sample
from tapwise_lowering.rules.registry import aten

aten("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")(adaptive_max_pool)
aten("affine_grid_generator")(affine_grid)


@aten("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    return grid_sample(x, grid, Sampling(MODES[mode], PADDINGS[padding], align_corners))


@aten("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sampler_backward(
    grad: Array, x: Array, grid: Array, mode: int, padding: int, align_corners: bool, _: Sequence[bool]
) -> Any:
    return jax.vjp(lambda x, grid: grid_sampler(x, grid, mode, padding, align_corners), x, grid)[1](grad)


@aten("pixel_shuffle")
def pixel_shuffle(x: Array, factor: int) -> Array:
    return shuffle.shuffle(x, factor).apply(x)


@aten("pixel_unshuffle")
def pixel_unshuffle(x: Array, factor: int) -> Array:
    return shuffle.unshuffle(x, factor).apply(x)
