"""Generates a resize or a pad in a user's own JAX function, where no pass of Tapwise's runs.

A function that is exported, or split among devices, keeps XLA's loops.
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
from tapwise_lowering.passes.equations import with_scopes
from tapwise_lowering.passes.fusion.fuser import fuse
from tapwise_lowering.passes.fusion.graph import reads_through

MIN_ELEMENTS = 1 << 18
"""Fewer would not repay compiling a kernel."""


def _lower(context: Any, operand: Any, *, passes: Sequence[Pass], transposed: bool) -> Any:
    (x,), (y,) = context.avals_in, context.avals_out
    wins = compat.stays_on_one_device(context) and max(x.size, y.size) >= MIN_ELEMENTS
    if wins and reads_through(x, passes, transposed) and (isa := host.kernels().isa):
        apply = partial(fuse, lambda given: [apply_taps(given[0], passes, transposed)], weights=0, isa=isa)
        closed = jax.make_jaxpr(apply)([x])
        # A table that the kernels declined would come back here.
        if all(equation.primitive is not taps_p for equation, _ in with_scopes(closed.jaxpr)):
            primitive.register(primitive.library_of(closed.jaxpr))
            return mlir.lower_fun(jaxpr_as_fun(closed))(context, operand)
    plain = partial(lower, passes=passes, transposed=transposed, platform="cpu")
    return mlir.lower_fun(plain, multiple_results=False)(context, operand)


def register() -> None:
    mlir.register_lowering(taps_p, _lower, platform="cpu")
