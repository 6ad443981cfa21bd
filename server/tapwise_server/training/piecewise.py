"""A step on the CPU with a piece of the batch on each core, for a model whose rows are independent."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import Array

from tapwise_lowering import pieces
from tapwise_lowering.dtypes import full_width
from tapwise_server.training.step import Arrays, Controls, State, Step, Tensors, sizes_of


def count(step: Step, state: State, fixed: Tensors, batch: Tensors) -> int:
    graph = step.training.graph
    if not graph.separate_rows:
        return 1
    weights = sum(array.size for array in (state.parameters | fixed).values())
    return pieces.count(graph, sizes_of(graph, batch), step.work(state, fixed, batch), weights)


@dataclass(frozen=True)
class Piecewise:
    """Called as the whole step's executable is. The pieces' gradients are summed in the order of the rows."""

    count: int
    divisors: Any
    piece: Any
    update: Any

    @classmethod
    def compiled(
        cls,
        step: Step,
        count: int,
        arguments: tuple[State, Tensors, Tensors, Controls],
        build: Callable[..., Any],
    ) -> "Piecewise":
        """From abstract arguments. Call it inside `full_width()`."""
        state, fixed, batch, controls = arguments
        rows = {name: a.update(shape=(a.shape[0] // count, *a.shape[1:])) for name, a in batch.items()}  # type: ignore[attr-defined]
        divisors = build(jax.jit(step.divisors).trace(batch))
        of_piece = jax.jit(partial(step.gradients, "cpu")).trace(
            state, fixed, rows, controls, divisors.out_info
        )
        piece = build(of_piece, pieces=count)
        update = jax.jit(step.update, donate_argnums=0).trace(state, [piece.out_info] * count, controls)
        return cls(count, divisors, piece, build(update))

    def __call__(
        self, state: State, fixed: Tensors, batch: Arrays, controls: Controls
    ) -> tuple[State, Array]:
        divisors = self.divisors(batch)

        def run(number: int) -> Any:
            with full_width():
                rows = {name: _piece(array, number, self.count) for name, array in batch.items()}
                return jax.block_until_ready(self.piece(state, fixed, rows, controls, divisors))

        result: tuple[State, Array] = self.update(
            state, [*pieces.side_by_side(run, range(self.count))], controls
        )
        return result

    @property
    def working_bytes(self) -> int:
        """Of the pieces that run at once. It adds to the update's, which has the state and every gradient."""
        working: int = self.piece.memory_analysis().temp_size_in_bytes
        return working * min(self.count, pieces.core_count())


def _piece(array: Any, number: int, count: int) -> Any:
    rows = len(array) // count
    return array[number * rows : (number + 1) * rows]
