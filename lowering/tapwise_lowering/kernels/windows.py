"""The sliding windows of pools and of ONNX's convolutions. Their padding may differ on the two sides."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from tapwise_lowering.errors import InputError, UnsupportedError
from tapwise_lowering.ir.sizes import Size, below

Pads = Sequence[tuple[Size, Size]]
AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
MAX_MEMBERS = 4096
"""Of a window in an ONNX file. Each place in it becomes an op of its own."""


def padded(x: Array, pads: Pads, value: Any = 0) -> Array:
    """Pad the last axes, or crop them."""
    if all(before == 0 and after == 0 for before, after in pads):
        return x
    config = [(0, 0, 0)] * (x.ndim - len(pads)) + [(before, after, 0) for before, after in pads]
    return lax.pad(x, np.asarray(value, x.dtype), config)


def halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


@dataclass(frozen=True)
class Window:
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Pads
    ceil_mode: bool = False
    auto_pad: str = "NOTSET"
    max_members: float = math.inf

    @classmethod
    def of(
        cls,
        kernel_shape: Sequence[int],
        *,
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        ceil_mode: int = 0,
        auto_pad: str = "NOTSET",
    ) -> "Window":
        """From an ONNX node's attributes."""
        rank = len(kernel_shape)
        strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
        if auto_pad not in AUTO_PADS:
            raise InputError(f"auto_pad must be one of {', '.join(AUTO_PADS)}; got {auto_pad!r}")
        if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
            raise InputError(f"strides, dilations and pads do not all describe {rank} spatial axes")
        if min(*kernel_shape, *strides, *dilations) < 1:
            raise InputError("a window's sizes, strides and dilations must be above 0")
        pairs = [(0, 0)] * rank if auto_pad == "VALID" else list(zip(pads[:rank], pads[rank:], strict=True))
        return cls(kernel_shape, strides, dilations, pairs, bool(ceil_mode), auto_pad, MAX_MEMBERS)

    @property
    def spans(self) -> list[int]:
        return [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def padding(self, sizes: Sequence[Size]) -> Pads:
        if len(sizes) != len(self.kernel):
            raise InputError(f"a {len(self.kernel)}-d window cannot slide over {len(sizes)} spatial axes")
        if not self.auto_pad.startswith("SAME"):
            return self.pads
        return [
            halves(
                span - 1 if step == 1 else jax.core.max_dim(span - 1 - (size - 1) % step, 0), self.auto_pad
            )
            for size, span, step in zip(sizes, self.spans, self.strides, strict=True)
        ]

    def whole(self, sizes: Sequence[Size]) -> Pads:
        """The padding that just holds the windows. With ceil_mode the last still starts before it."""
        pads = []
        for size, (before, after), span, step in zip(
            sizes, self.padding(sizes), self.spans, self.strides, strict=True
        ):
            last = (size + before + after - span + (step - 1 if self.ceil_mode else 0)) // step
            if self.ceil_mode and not below(last * step, size + before):
                last = jax.core.min_dim(last, (size + before - 1) // step)
            if below(last, 0):
                raise InputError(
                    f"a window of {span} does not fit an axis of {size} padded by {before + after}"
                )
            pads.append((before, last * step + span - size - before))
        return pads

    def counts(self, sizes: Sequence[Size]) -> list[Size]:
        """Of the windows along each axis."""
        axes = zip(sizes, self.whole(sizes), self.spans, self.strides, strict=True)
        return [(size + before + after - span) // step + 1 for size, (before, after), span, step in axes]

    def overhangs(self, sizes: Sequence[Size]) -> list[Size]:
        """How far the last window of each axis reaches past the stated padding."""
        return [all_[1] - own[1] for all_, own in zip(self.whole(sizes), self.padding(sizes), strict=True)]

    def separated(self) -> list["Window"]:
        """One for each axis. A pool that takes them in turn has Σk slices to compile, not Πk."""

        def only(axis: int, values: Sequence[int]) -> list[int]:
            return [value if at == axis else 1 for at, value in enumerate(values)]

        axes = range(len(self.kernel))
        return [replace(self, kernel=only(a, self.kernel), strides=only(a, self.strides)) for a in axes]

    def members(self, x: Array) -> Iterator[Array]:
        """For each place in the window, in row-major order, what every window of a padded array has."""
        if math.prod(self.kernel) > self.max_members:
            raise UnsupportedError(
                f"a window of {list(self.kernel)} is over the limit of {self.max_members} places"
            )
        lead = x.ndim - len(self.kernel)
        for place in itertools.product(*map(range, self.kernel)):
            starts = [at * d for at, d in zip(place, self.dilations, strict=True)]
            stops = [
                n - span + 1 + at for n, span, at in zip(x.shape[lead:], self.spans, starts, strict=True)
            ]
            yield lax.slice(x, [0] * lead + starts, [*x.shape[:lead], *stops], [*[1] * lead, *self.strides])
