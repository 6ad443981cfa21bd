"""Rules for PyTorch's ops, by family. Arguments have the order and defaults of ATen's schemas."""

from tapwise_lowering.rules.aten import (  # noqa: F401
    convolution,
    creation,
    elementwise,
    linear,
    normalization,
    pooling,
    reduction,
    resize_and_pad,
    sampling,
    shape,
)
