"""ONNX for ops that PyTorch's exporter does not have."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset18

op: Any = opset18

_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "tanh": (0,), "relu": (0,)}
"""Which of PyTorch's gates stands at each of ONNX's places."""


def _recurrent(*args: Any) -> tuple[Any, Any, Any]:
    kind, x, hidden, cell, input_weight, hidden_weight, input_bias, hidden_bias, reverse = args
    size = hidden_weight.shape[1]
    rows = op.Constant(value=ir.tensor(np.concatenate([np.arange(size) + g * size for g in _GATES[kind]])))

    def reordered(weight: Any) -> Any:  # in the graph, so that the file's weights stay as they are named
        return op.Unsqueeze(op.Gather(weight, rows), [0])

    # ONNX Runtime ends its whole process on an empty batch, so that gets one row, which is dropped again.
    batch = op.Shape(x, start=1, end=2)
    pads = op.Concat([0], op.Sub(op.Max(batch, [1]), batch), axis=0)

    def filled(array: Any) -> Any:
        return op.Pad(array, pads, None, [1])

    bias = None if input_bias is None else op.Concat(reordered(input_bias), reordered(hidden_bias), axis=1)
    states = [filled(op.Unsqueeze(state, [0])) for state in (hidden, cell) if state is not None]
    operands = (filled(x), reordered(input_weight), reordered(hidden_weight), bias, None, *states)
    options = {"hidden_size": size, "direction": "reverse" if reverse else "forward"}
    if kind == "lstm":
        y, *last = op.LSTM(*operands, **options)
    elif kind == "gru":
        y, *last = op.GRU(*operands, linear_before_reset=1, **options)
    else:
        y, *last = op.RNN(*operands, activations=[kind.capitalize()], **options)
    last = [op.Slice(op.Squeeze(state, [0]), [0], batch, [0]) for state in last]
    return op.Slice(op.Squeeze(y, [1]), [0], batch, [1]), last[0], op.Identity(hidden) if cell is None else last[1]


TRANSLATIONS: dict[str, Callable[..., Any]] = {"tapwise.recurrent.default": _recurrent}
