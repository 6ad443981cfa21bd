"""A convolution in any of its roles, as one JAX primitive.

Its gradients are the same primitive in the other roles, so each gets a strategy of its own, chosen last.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from tapwise_lowering.kernels.convolution.layer import Layer, Role, transpose
from tapwise_lowering.kernels.xla_convolution import convolved

convolution_p = Primitive("convolution")
XLA = "xla"
"""The strategy of a convolution that no generated kernel takes, such as one in a loop."""

OPERANDS = {
    Role.OUTPUT: (Role.INPUT, Role.FILTER),
    Role.INPUT: (Role.OUTPUT, Role.FILTER),
    Role.FILTER: (Role.INPUT, Role.OUTPUT),
}


def convolve(a: Array, b: Array, layer: Layer, role: Role, strategy: str = XLA) -> Array:
    result: Array = convolution_p.bind(a, b, layer=layer, role=role, strategy=strategy)
    return result


def _transpose(which: int) -> Any:
    def rule(cotangent: Array, a: Array, b: Array, *, layer: Layer, role: Role, strategy: str) -> Array:
        wanted = OPERANDS[role][which]
        known = {role: cotangent, OPERANDS[role][1 - which]: (b, a)[which]}
        first, second = OPERANDS[wanted]
        return convolve(known[first], known[second], layer, wanted)

    return rule


def _by_xla(a: Array, b: Array, *, layer: Layer, role: Role, strategy: str) -> Array:
    axes = "DHW"[-layer.rank :]

    def output(x: Array, weight: Array) -> Array:
        return convolved(
            x,
            jnp.moveaxis(weight, (1, 0), (-2, -1)),
            layer.strides,
            layer.padding,
            rhs_dilation=layer.dilation,
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            feature_group_count=layer.groups,
            precision=lax.Precision.HIGHEST,
        )

    if role == Role.INPUT:
        return transpose(lambda x: output(x, b), layer.shape(role), a)
    if role == Role.FILTER:
        return transpose(lambda weight: output(a, weight), layer.shape(role), b)
    return output(a, b)


convolution_p.def_impl(jax.jit(_by_xla, static_argnames=("layer", "role", "strategy")))
convolution_p.def_abstract_eval(
    lambda a, _, *, layer, role, strategy: a.update(shape=layer.shape(role), weak_type=False)
)
ad.defbilinear(convolution_p, _transpose(0), _transpose(1))
mlir.register_lowering(convolution_p, mlir.lower_fun(_by_xla, multiple_results=False))
