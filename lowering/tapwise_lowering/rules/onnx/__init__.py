"""Rules for ONNX's ops, by family.

A rule takes the op's inputs in order, with None for one that is left out, and its attributes by name,
with the specification's defaults. Where an attribute later became an input, one parameter takes both.
"""

from tapwise_lowering.rules.onnx import (  # noqa: F401
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    quantization,
    recurrent,
    reduction,
    resize_and_pad,
    sequences,
    shape,
    signal,
    vision,
)
