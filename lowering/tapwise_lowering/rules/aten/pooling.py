"""Windows of a fixed size: max and average pooling, `F.unfold` and `F.fold`."""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.ir.dtypes import is_float
from tapwise_lowering.kernels import blocks, pooling
from tapwise_lowering.kernels.windows import Window
from tapwise_lowering.rules.aten.convolution import per_axis
from tapwise_lowering.rules.registry import aten

Ints = Sequence[int]
_ONE_PASS_UP_TO = 9
"""Places in a window. A larger one takes its maximum an axis at a time."""


def _window(rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> Window:
    kernel, stride, padding, dilation = (
        per_axis(v, rank) for v in (kernel, stride or kernel, padding, dilation)
    )
    return Window(kernel, stride, dilation, [(amount, amount) for amount in padding], ceil_mode)


@aten("im2col")
def im2col(x: Array, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Array:
    window = _window(2, kernel, stride, padding, dilation, False)
    return blocks.unfold(x, window) if x.ndim == 4 else blocks.unfold(x[None], window)[0]


@aten("col2im")
def col2im(x: Array, sizes: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Array:
    window = _window(2, kernel, stride, padding, dilation, False)
    return blocks.fold(x, window, sizes) if x.ndim == 3 else blocks.fold(x[None], window, sizes)[0]


def _max_pool(
    rank: int,
    x: Array,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    window = _window(rank, kernel, stride, padding, dilation, ceil_mode)
    places = lax.iota(np.int64, math.prod(x.shape[-rank:])).reshape(x.shape[-rank:])
    # The last axis first, so that the same one of equal values wins.
    passes = window.separated()[::-1] if math.prod(window.kernel) > _ONE_PASS_UP_TO else [window]
    return pooling.maxima(x, places, window, passes)


def avg_pool(
    rank: int,
    x: Array,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    window = _window(rank, kernel, stride, padding, (1,), ceil_mode)
    totals, counts = pooling.sums(x, window, window.separated(), count_include_pad)
    divisor, work = divisor_override or counts, totals.dtype
    if is_float(work):
        return (totals / divisor).astype(x.dtype)
    return lax.div(totals, jnp.broadcast_to(divisor, totals.shape).astype(work))  # truncates, as PyTorch does


for _rank in (2, 3):
    aten(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    aten(f"avg_pool{_rank}d")(partial(avg_pool, _rank))
