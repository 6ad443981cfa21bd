"""ONNX for ops that PyTorch's exporter lacks, or writes in a way that ONNX Runtime cannot load."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset18, opset19

op: Any = opset18

_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "tanh": (0,), "relu": (0,)}
"""Which of PyTorch's gates stands at each of ONNX's places."""


def _ints(*values: int) -> Any:
    return op.Constant(value=ir.tensor(np.array(values, np.int64)))


def _recurrent(*args: Any) -> tuple[Any, Any, Any]:
    kind, x, hidden, cell, input_weight, hidden_weight, input_bias, hidden_bias, reverse = args
    size = hidden_weight.shape[1]
    rows = _ints(*(gate * size + row for gate in _GATES[kind] for row in range(size)))

    def reorder(weight: Any) -> Any:  # in the graph, so that the file's weights stay as they are named
        return op.Unsqueeze(op.Gather(weight, rows), [0])

    # ONNX Runtime ends its whole process on an empty batch, so that gets one row, which is dropped again.
    batch = op.Shape(x, start=1, end=2)
    pads = op.Concat(_ints(0), op.Sub(op.Max(batch, _ints(1)), batch), axis=0)

    def fill(array: Any) -> Any:
        return op.Pad(array, pads, None, [1])

    bias = None if input_bias is None else op.Concat(reorder(input_bias), reorder(hidden_bias), axis=1)
    states = [fill(op.Unsqueeze(state, [0])) for state in (hidden, cell) if state is not None]
    operands = (fill(x), reorder(input_weight), reorder(hidden_weight), bias, None, *states)
    options = {"hidden_size": size, "direction": "reverse" if reverse else "forward"}
    if kind == "lstm":
        y, *last = op.LSTM(*operands, **options)
    elif kind == "gru":
        y, *last = op.GRU(*operands, linear_before_reset=1, **options)
    else:
        y, *last = op.RNN(*operands, activations=[kind.capitalize()], **options)
    last = [op.Slice(op.Squeeze(state, [0]), [0], batch, [0]) for state in last]
    return (
        op.Slice(op.Squeeze(y, [1]), [0], batch, [1]),
        last[0],
        op.Identity(hidden) if cell is None else last[1],
    )


def _embedding_bag(*args: Any) -> tuple[Any, ...]:
    """One scatter, where the exporter has a loop over the bags."""
    defaults: list[Any] = [None, None, None, False, 0, False, None, False, None]
    weight, indices, offsets, _, mode, _, scales, has_end, padding = [*args, *defaults[len(args) :]]
    indices, offsets = (op.Cast(x, to=ir.DataType.INT64) for x in (indices, offsets))
    length, count = op.Shape(indices), op.Sub(op.Shape(offsets), _ints(int(has_end)))

    def fill(value: float, like: Any, *shape: Any) -> Any:
        return op.Expand(
            op.Constant(value=ir.tensor(np.array(value, like.dtype.numpy()))), op.Concat(*shape, axis=0)
        )

    starts = op.ScatterElements(
        op.Expand(_ints(0), op.Add(length, _ints(1))),
        offsets,
        op.Expand(_ints(1), op.Shape(offsets)),
        reduction="add",
    )
    bags = op.Sub(op.Slice(op.CumSum(starts, op.Squeeze(_ints(0))), _ints(0), length), _ints(1))
    if padding is not None:  # into one more bag, which is dropped
        bags = op.Where(op.Equal(indices, _ints(padding % weight.shape[0])), count, bags)
    rows, places, slots = op.Gather(weight, indices), op.Unsqueeze(bags, [1]), op.Add(count, _ints(1))
    if scales is not None:
        rows = op.Mul(rows, op.Unsqueeze(scales, [1]))
    start = fill(-np.inf if mode == 2 else 0, weight, slots, op.Shape(weight, start=1))
    pooled = op.ScatterElements(
        start, op.Expand(places, op.Shape(rows)), rows, reduction="max" if mode == 2 else "add"
    )
    zero, one = fill(0, weight, slots, _ints(1)), fill(1, weight, length, _ints(1))
    sizes = op.ScatterElements(zero, places, one, reduction="add")
    pooled = op.Where(op.Greater(sizes, zero), op.Div(pooled, sizes) if mode == 1 else pooled, zero)
    # The other results serve only PyTorch's own backward pass.
    return op.Slice(pooled, _ints(0), count, _ints(0)), *(op.Identity(offsets) for _ in range(3))


def _conv3d(*args: Any) -> Any:
    """The exporter makes up a bias of the wrong shape where there is none."""
    defaults: list[Any] = [None, None, None, [1], [0], [1], 1]
    x, weight, bias, *geometry, groups = [*args, *defaults[len(args) :]]
    strides, pads, dilations = ([*values] * (3 // len(values)) for values in geometry)
    batched = len(x.shape) == 5
    y = op.Conv(
        x if batched else op.Unsqueeze(x, [0]),
        weight,
        bias,
        strides=strides,
        pads=pads * 2,
        dilations=dilations,
        group=groups,
    )
    return y if batched else op.Squeeze(y, [0])


def _roll(x: Any, shifts: Any, dims: Any = ()) -> Any:
    """The exporter takes no shift that depends on a dynamic size."""
    if dims and len(x.shape):
        return _rolled(x, shifts, dims)
    return op.Reshape(_rolled(op.Reshape(x, [-1]), shifts, [0]), op.Shape(x), allowzero=True)


def _rolled(x: Any, shifts: Any, dims: Any) -> Any:
    for shift, axis in zip(shifts, dims, strict=True):
        size = op.Gather(op.Shape(x), [axis])
        back = _ints(-shift) if isinstance(shift, int) else op.Neg(op.Reshape(shift, [1]))
        cut = op.Mod(back, op.Max(size, _ints(1)))
        x = op.Concat(op.Slice(x, cut, size, [axis]), op.Slice(x, [0], cut, [axis]), axis=axis)
    return x


def _lengths(differences: Any, order: float) -> Any:
    """The norm of the last axis."""
    axis, sizes = _ints(-1), op.Abs(differences)
    if order == 2:
        return op.ReduceL2(differences, axis, keepdims=0)
    if order == np.inf:
        return op.ReduceMax(sizes, axis, keepdims=0)
    if order == 0:
        return op.ReduceSum(op.Sign(sizes), axis, keepdims=0)
    sums = op.ReduceSum(op.Pow(sizes, op.CastLike(float(order), sizes)), axis, keepdims=0)
    return op.Pow(sums, op.CastLike(1 / order, sums))


def _cdist(*args: Any) -> Any:
    a, b, order, *_ = args
    return _lengths(op.Sub(op.Unsqueeze(a, [-2]), op.Unsqueeze(b, [-3])), order)


def _pdist(*args: Any) -> Any:
    x, order = args[0], args[1] if len(args) > 1 else 2
    first, second = (op.Gather(x, _ints(*rows)) for rows in np.triu_indices(int(x.shape[0]), 1))
    return _lengths(op.Sub(first, second), order)


def _fake_quantize(x: Any, scale: Any, zero: Any, axis: int | None, low: int, high: int) -> Any:
    """A QuantizeLinear and DequantizeLinear pair, which runtimes turn into integer kernels, if one fits."""
    scale, zero = (
        v if isinstance(v, ir.Value) else op.Constant(value=ir.tensor(np.array(v))) for v in (scale, zero)
    )
    has_whole_zero = zero.dtype is None or zero.dtype.is_integer()
    scale, zero = (op.Cast(v, to=ir.DataType.FLOAT) for v in (scale, zero))
    if axis is None:
        scale, zero = step, offset = [op.Reshape(v, _ints()) for v in (scale, zero)]
    else:
        shape = _ints(-1, *[1] * (len(x.shape) - 1 - axis % len(x.shape)))
        step, offset = op.Reshape(scale, shape), op.Reshape(zero, shape)
    y = x if x.dtype == ir.DataType.FLOAT else op.Cast(x, to=ir.DataType.FLOAT)
    limits = np.iinfo(np.int8 if low < 0 else np.uint8)
    if (low, high) != (limits.min, limits.max) or not has_whole_zero:
        y = op.Max(y, op.Mul(op.Sub(float(low), offset), step))
        y = op.Min(y, op.Mul(op.Sub(float(high), offset), step))
    if has_whole_zero and limits.min <= low and high <= limits.max:
        zero = op.Cast(zero, to=ir.DataType.from_numpy(limits.dtype))
        y = op.DequantizeLinear(op.QuantizeLinear(y, scale, zero, axis=axis), scale, zero, axis=axis)
    elif has_whole_zero:
        y = op.Mul(op.Round(op.Div(y, step)), step)
    else:
        y = op.Mul(op.Sub(op.Round(op.Add(op.Div(y, step), offset)), offset), step)
    return y if x.dtype == ir.DataType.FLOAT else op.Cast(y, to=x.dtype)


def _fake_quantize_per_tensor(*args: Any) -> Any:
    x, scale, zero, low, high = args
    return _fake_quantize(x, scale, zero, None, low, high)


def _fake_quantize_per_channel(*args: Any) -> Any:
    return _fake_quantize(*args)


def _roi_align(*args: Any) -> Any:
    x, rois, scale, height, width, samples, aligned = args
    return op.RoiAlign(
        x,
        op.Gather(rois, _ints(1, 2, 3, 4), axis=1),
        op.Cast(op.Gather(rois, op.Squeeze(_ints(0)), axis=1), to=ir.DataType.INT64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(samples, 0),
        spatial_scale=float(scale),
    )


def _roi_pool(*args: Any) -> tuple[Any, Any]:
    x, rois, scale, *bins = args
    y = op.MaxRoiPool(x, rois, pooled_shape=bins, spatial_scale=float(scale))
    return y, op.Cast(y, to=ir.DataType.INT32)  # the second serves only torchvision's own backward pass


def _deform_conv2d(*args: Any) -> Any:
    x, weight, offset, mask, bias, *geometry, groups, offset_groups, has_mask = args
    newer: Any = opset19
    return newer.DeformConv(
        x,
        weight,
        offset,
        bias,
        mask if has_mask else None,
        strides=geometry[:2],
        pads=geometry[2:4] * 2,
        dilations=geometry[4:],
        group=groups,
        offset_group=offset_groups,
    )


def _nms(*args: Any) -> Any:
    boxes, scores, threshold = args
    boxes, scores = (op.Cast(x, to=ir.DataType.FLOAT) for x in (boxes, scores))
    kept = op.NonMaxSuppression(
        op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0, 1]), op.Shape(scores), float(threshold)
    )
    return op.Gather(kept, op.Squeeze(_ints(2)), axis=1)


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "tapwise.recurrent.default": _recurrent,
    "torchvision.deform_conv2d.default": _deform_conv2d,
    "torchvision.nms.default": _nms,
    "torchvision.roi_align.default": _roi_align,
    "torchvision.roi_pool.default": _roi_pool,
    "aten._cdist_forward.default": _cdist,
    "aten._pdist_forward.default": _pdist,
    "aten.fake_quantize_per_channel_affine.default": _fake_quantize_per_channel,
    "aten.fake_quantize_per_tensor_affine.default": _fake_quantize_per_tensor,
    "aten.fake_quantize_per_tensor_affine.tensor_qparams": _fake_quantize_per_tensor,
    "aten.conv3d.default": _conv3d,
    "aten.roll.default": _roll,
    "aten.embedding_bag.default": _embedding_bag,
    "aten.embedding_bag.padding_idx": _embedding_bag,
}
