"""A while loop with a gradient. XLA cannot keep a state for each turn, since their number is not known."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

CHECKPOINTS = 32
"""States that the backward pass keeps. It repeats the turns between them: about n² / 64 for n turns."""

State = tuple[Array, ...]


def while_loop(
    condition: Callable[[State, State], Array],
    body: Callable[[State, State], State],
    start: State,
    constants: State,
) -> State:
    """Both functions take the state and `constants`, and read no other array."""

    def counted(state: State, constants: State) -> tuple[Array, State]:
        return lax.while_loop(
            lambda loop: condition(loop[1], constants),
            lambda loop: (loop[0] + 1, body(loop[1], constants)),
            (jnp.int32(0), state),
        )

    def forward(state: State, constants: State) -> tuple[State, Any]:
        turns, final = counted(state, constants)
        return final, (state, constants, turns)

    def backward(saved: Any, grads: State) -> tuple[Any, Any]:
        first, constants, turns = saved
        gap = jnp.maximum(-(-turns // CHECKPOINTS), 1)

        def advanced(state: State, count: Array) -> State:
            later: State = lax.fori_loop(0, count, lambda _, state: body(state, constants), state)
            return later

        def keep(state: State, number: Array) -> tuple[State, State]:
            return advanced(state, jnp.clip(turns - number * gap, 0, gap)), state

        kept = lax.scan(keep, first, jnp.arange(CHECKPOINTS, dtype=turns.dtype))[1]

        def undo(done: Array, sums: Any) -> Any:
            turn = turns - 1 - done
            state = advanced(tuple(stack[turn // gap] for stack in kept), turn % gap)
            pull_back = jax.vjp(lambda *both: _smooth(body(*both), first), state, constants)[1]
            to_state, to_constants = pull_back(sums[0])
            return _smooth(to_state, first), jax.tree.map(jnp.add, sums[1], _smooth(to_constants, constants))

        zeros = jax.tree.map(jnp.zeros_like, _smooth(constants, constants))
        to_start, to_constants = lax.fori_loop(0, turns, undo, (_smooth(grads, first), zeros))
        return to_start, to_constants

    loop = jax.custom_vjp(lambda state, constants: counted(state, constants)[1])
    loop.defvjp(forward, backward)
    final: State = loop(start, constants)
    return final


def _smooth(values: Sequence[Any], like: State) -> tuple[Any, ...]:
    """None in place of what belongs to an integer or a boolean, which has no gradient."""
    return tuple(None if x.dtype.kind in "biu" else value for value, x in zip(values, like, strict=True))
