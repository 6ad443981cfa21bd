"""Generates a pad or a nearest resize in a user's own JAX function, where no pass of Tapwise's runs.

XLA's loops lose to a plain copy at these. A function that is exported, or split among devices, keeps them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from tapwise_lowering import compat
from tapwise_lowering.codegen import host, primitive
from tapwise_lowering.kernels.taps.axis_map import Pass
from tapwise_lowering.kernels.taps.lower import lower
from tapwise_lowering.kernels.taps.primitive import apply_taps, taps_p
from tapwise_lowering.passes.fusion.fuser import fuse
from tapwise_lowering.passes.fusion.graph import reads_through

MIN_ELEMENTS = 1 << 18
"""Fewer would not repay compiling a kernel."""


def _lower(context: Any, operand: Any, *, passes: Sequence[Pass], transposed: bool) -> Any:
    (x,), (y,) = context.avals_in, context.avals_out
    copies = not transposed and all(one.map.copies for one in passes)
    wins = copies and compat.stays_on_one_device(context) and y.size >= MIN_ELEMENTS
    if wins and reads_through(x, passes, transposed) and (isa := host.kernels().isa):
        closed = jax.make_jaxpr(lambda x: fuse(lambda given: [apply_taps(given[0], passes)], [x], 0, isa))(x)
        primitive.register(primitive.library_of(closed.jaxpr))
        return mlir.lower_fun(jaxpr_as_fun(closed))(context, operand)
    plain = partial(lower, passes=passes, transposed=transposed, platform="cpu")
    return mlir.lower_fun(plain, multiple_results=False)(context, operand)


def register() -> None:
    mlir.register_lowering(taps_p, _lower, platform="cpu")
