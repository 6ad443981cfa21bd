"""The shapes of one convolution, and the three products that it and its gradients consist of."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import jax
from jax import Array

Ints = tuple[int, ...]


class Role(StrEnum):
    """What is computed from the other two of input, filter and output."""

    OUTPUT = "output"
    """From the input and the filter."""
    INPUT = "input"
    """From the output's gradient and the filter. It is also a transposed convolution."""
    FILTER = "filter"
    """From the input and the output's gradient."""


@dataclass(frozen=True)
class Layer:
    """Input and output are [batch, *sizes, channels]. The filter is PyTorch's [outputs, inputs, *window]."""

    batch: int
    sizes: Ints
    channels: int
    outputs: int
    window: Ints
    strides: Ints
    padding: tuple[tuple[int, int], ...]
    dilation: Ints
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def spans(self) -> Ints:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.window, self.dilation, strict=True))

    @property
    def counts(self) -> Ints:
        """The output's sizes."""
        axes = zip(self.sizes, self.padding, self.spans, self.strides, strict=True)
        return tuple((size + sum(pad) - span) // step + 1 for size, pad, span, step in axes)

    @property
    def pixels(self) -> int:
        """Of the output, in the whole batch."""
        return self.batch * math.prod(self.counts)

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    def shape(self, role: Role) -> Ints:
        return {
            Role.OUTPUT: (self.batch, *self.counts, self.outputs),
            Role.INPUT: (self.batch, *self.sizes, self.channels),
            Role.FILTER: (self.outputs, self.channels // self.groups, *self.window),
        }[role]


def transpose(linear: Callable[[Array], Array], shape: Ints, cotangent: Array) -> Array:
    like: Any = jax.ShapeDtypeStruct(shape, cotangent.dtype)
    result: Array = jax.linear_transpose(linear, like)(cotangent)[0]
    return result
