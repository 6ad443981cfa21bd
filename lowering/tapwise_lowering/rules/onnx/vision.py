"""Regions, deformable convolution and non-maximum suppression."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tapwise_lowering.errors import InputError
from tapwise_lowering.kernels import regions
from tapwise_lowering.kernels.deformable import deform_conv
from tapwise_lowering.kernels.suppression import suppress
from tapwise_lowering.kernels.windows import Window
from tapwise_lowering.options import Options
from tapwise_lowering.rules.onnx.known import Known, choice, single
from tapwise_lowering.rules.onnx.registry import onnx

NMS = "onnx.NonMaxSuppression"


@onnx("RoiAlign")
def roi_align(
    x: Array,
    boxes: Array,
    pictures: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    choice("mode", mode, ("avg", "max"))
    choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel")
    )
    return regions.roi_align(
        x,
        pictures,
        boxes,
        (output_height, output_width),
        scale=spatial_scale,
        samples=sampling_ratio,
        aligned=coordinate_transformation_mode == "half_pixel",
        maximum=mode == "max",
    )


@onnx("RoiAlign", before=16)
def unaligned_roi_align(x: Array, boxes: Array, pictures: Array, **how: Any) -> Array:
    return roi_align(x, boxes, pictures, coordinate_transformation_mode="output_half_pixel", **how)


@onnx("MaxRoiPool")
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Array:
    return regions.roi_pool(x, rois[:, 0], rois[:, 1:], pooled_shape, spatial_scale)[0]


@onnx("DeformConv", options=True)
def deformable_conv(
    x: Array,
    weight: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    options: Options,
    **geometry: Any,
) -> Array:
    window = Window.of(kernel_shape or weight.shape[2:], **geometry)
    return deform_conv(
        x, weight, offset, mask, bias, window, groups=group, offset_groups=offset_group, options=options
    )


@onnx("NonMaxSuppression", constants=[2])
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Known | None = None,
    overlap: Array | None = None,
    least_score: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    """Room for the `most` of each class of each picture, with rows of -1 after the boxes that are kept."""
    if scores.ndim != 3 or boxes.shape[2:] != (4,):
        raise InputError(
            "expected boxes [batch, n, 4] and scores [batch, classes, n], "
            f"got {list(boxes.shape)} and {list(scores.shape)}"
        )
    limit = 0 if most is None else max(single(most), 0)
    # Exporters say "no limit" with the largest integer, which a symbolic size cannot be compared with.
    length = scores.shape[2] if limit >= np.iinfo(np.int32).max else jax.core.min_dim(limit, scores.shape[2])
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        corners = jnp.concatenate([first - second / 2, first + second / 2], -1)
    else:
        corners = jnp.concatenate([jnp.minimum(first, second), jnp.maximum(first, second)], -1)
    candidates = jnp.ones(scores.shape, bool) if least_score is None else scores > least_score.reshape(())
    threshold = 0.0 if overlap is None else overlap.reshape(())

    def of_class(corners: Array, scores: Array, candidates: Array) -> Array:
        return suppress(corners, scores, candidates, threshold, length)

    kept = jax.vmap(jax.vmap(of_class, (None, 0, 0)))(corners, scores, candidates)
    owners = (jax.lax.broadcasted_iota(np.int64, kept.shape, axis) for axis in (0, 1))
    rows, is_kept = jnp.stack([*owners, kept], -1).reshape(kept.size, 3), kept.ravel() >= 0
    places = jnp.where(is_kept, jnp.cumsum(is_kept) - 1, kept.size)
    return jnp.full_like(rows, -1).at[places].set(rows, mode="drop")
