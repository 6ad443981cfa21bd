"""torchvision's ops. A bundle that holds them runs without torchvision."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.kernels import regions
from tapwise_lowering.kernels.deformable import deform_conv
from tapwise_lowering.kernels.suppression import suppress
from tapwise_lowering.kernels.windows import Window
from tapwise_lowering.options import Options
from tapwise_lowering.rules.registry import rule

NMS = "torchvision.nms.default"


@rule("torchvision.roi_align.default")
def roi_align(
    x: Array, rois: Array, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Array:
    rois = lax.stop_gradient(rois)  # torchvision gives the boxes none
    return regions.roi_align(
        x, rois[:, 0], rois[:, 1:], (height, width), scale=scale, samples=samples, aligned=aligned
    )


@rule("torchvision.roi_pool.default")
def roi_pool(x: Array, rois: Array, scale: float, height: int, width: int) -> tuple[Array, Array]:
    return regions.roi_pool(x, rois[:, 0], rois[:, 1:], (height, width), scale)


@rule("torchvision.deform_conv2d.default", options=True)
def deform_conv2d(
    x: Array, weight: Array, offset: Array, mask: Array, bias: Array, *settings: int, options: Options
) -> Array:
    strides, pads, dilations = settings[:2], settings[2:4], settings[4:6]
    groups, offset_groups, has_mask = settings[6:]
    window = Window.of(weight.shape[2:], strides=strides, pads=pads * 2, dilations=dilations)
    given = (x, weight, offset, mask if has_mask else None, bias, window)
    return deform_conv(*given, groups=groups, offset_groups=offset_groups, options=options)


@rule(NMS)
def nms(boxes: Array, scores: Array, threshold: float) -> Array:
    """As long as `scores`, with -1 after the boxes that are kept. torchvision compares in float64."""
    limit = np.asarray(threshold, boxes.dtype)
    limit = np.nextafter(limit, np.asarray(-1, limit.dtype)) if float(limit) > threshold else limit
    return suppress(boxes, scores, jnp.ones(scores.shape, bool), limit, scores.shape[0])
