"""Powers of integers. `jnp.power` reads only the exponent's lowest six bits, and knows no negative one."""

import jax.numpy as jnp
from jax import Array, lax


def whole_power(base: Array, exponent: Array) -> Array:
    """It wraps around as a product does. With a negative exponent, the fraction is dropped."""

    def turn(state: tuple[Array, ...]) -> tuple[Array, ...]:
        result, square, bits = state
        return jnp.where(bits & 1, result * square, result), square * square, bits >> 1

    start = tuple(jnp.broadcast_arrays(jnp.ones_like(base), base, jnp.abs(exponent)))
    result = lax.while_loop(lambda state: (state[2] > 0).any(), turn, start)[0]
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, result)
