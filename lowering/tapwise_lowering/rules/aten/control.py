"""Branches and loops: `torch.cond`, `while_loop`, `scan` and `map`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tapwise_lowering.kernels import loops
from tapwise_lowering.rules.registry import rule

Body = Callable[..., Sequence[Any]]


def _truth(x: Any) -> Array:
    return jnp.asarray(x).reshape(()).astype(bool)


@rule("higher_order.cond")
def cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Sequence[Any]:
    if isinstance(predicate, bool):  # a condition on sizes
        return (if_true if predicate else if_false)(*operands)
    results: Sequence[Any] = lax.cond(
        _truth(predicate), lambda: if_true(*operands), lambda: if_false(*operands)
    )
    return results


@rule("higher_order.while_loop")
def while_loop(condition: Body, body: Body, start: Sequence[Any], extra: Sequence[Any]) -> loops.State:
    def arguments(state: loops.State, constants: loops.State) -> list[Any]:
        arrays = iter(constants)
        return [*state, *(next(arrays) if isinstance(x, jax.Array) else x for x in extra)]

    return loops.while_loop(
        lambda *both: _truth(condition(*arguments(*both))[0]),
        lambda *both: tuple(map(jnp.asarray, body(*arguments(*both)))),
        tuple(map(jnp.asarray, start)),
        tuple(x for x in extra if isinstance(x, jax.Array)),
    )


@rule("higher_order.scan")
def scan(body: Body, start: Sequence[Array], xs: Sequence[Array], extra: Sequence[Any]) -> tuple[Array, ...]:
    def turn(state: Sequence[Array], slices: Sequence[Array]) -> tuple[Any, Any]:
        results = body(*state, *slices, *extra)
        return tuple(results[: len(start)]), tuple(results[len(start) :])

    final, stacked = lax.scan(turn, tuple(start), tuple(xs))
    return *final, *stacked


@rule("higher_order.map_impl")
def map_(body: Body, xs: Sequence[Array], extra: Sequence[Any]) -> tuple[Array, ...]:
    return scan(body, (), xs, extra)
