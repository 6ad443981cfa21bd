"""Rules for PyTorch's ops, by family. Arguments have the order and defaults of ATen's schemas."""

from tapwise_lowering.rules.aten import (  # noqa: F401
    backward,
    control,
    convolution,
    creation,
    elementwise,
    fourier,
    indexing,
    linear,
    normalization,
    ordering,
    pooling,
    recurrent,
    reduction,
    resize_and_pad,
    sampling,
    shape,
    smooth,
    special,
    strided,
    systems,
)
