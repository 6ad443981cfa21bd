"""A step on the CPU with a microbatch on each core, for a model whose rows are independent."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tapwise_lowering import boundary, lower, microbatches
from tapwise_lowering.ir.dtypes import is_float
from tapwise_lowering.options import FULL, Options
from tapwise_server.training.step import Arrays, Controls, Found, State, Step, Tensors, sizes_of


def count(step: Step, state: Any, fixed: Tensors, batch: Tensors) -> int:
    """From abstract arguments."""
    graph = step.training.graph
    # Only export's trial with NaN sees a dependence behind weights that are still zero. It needs floats.
    tried_with_nan = all(is_float(spec.dtype) for spec in graph.inputs)
    if not (graph.separate_rows and tried_with_nan) or graph.updates:
        return 1
    parameters = {name: like.update(dtype=step.learned[name]) for name, like in state.parameters.items()}
    sizes, signature = sizes_of(graph, batch), lower.Signature(parameters | fixed)
    forward = lower.trace(graph, sizes, replace(step.options, precision=FULL), signature)
    return microbatches.count(graph, sizes, forward.jaxpr, signature.weights, training=True)


def _add(options: Options, total: Found, more: Found) -> Found:
    def added() -> tuple[Tensors, Array]:
        return jax.tree.map(jnp.add, total.gradients, more.gradients), total.loss + more.loss

    gradients, loss = lower.in_place(added, total.gradients, options)
    return Found(loss, gradients, {})


@dataclass(frozen=True)
class Microbatched:
    """Called as the whole step's executable is. The gradients are summed in the order of the rows."""

    count: int
    divisors: Any
    gradients: Any
    add: Any
    update: Any

    @classmethod
    def compile(
        cls,
        step: Step,
        count: int,
        arguments: tuple[State, Tensors, Any, Controls],
        build: Callable[..., Any],
    ) -> "Microbatched":
        """From abstract arguments."""
        state, fixed, batch, controls = arguments
        rows = {
            name: like.update(shape=(len(like) // count, *like.shape[1:])) for name, like in batch.items()
        }
        divisors = build(boundary.trace(step.divisors, batch))
        traced = boundary.trace(step.gradients, state, fixed, rows, controls, divisors.out_info)
        gradients = build(traced)
        found = gradients.out_info
        add = boundary.trace(partial(_add, step.options), found, found, donate_argnums=0)
        update = boundary.trace(step.update, state, found, controls, donate_argnums=0)
        return cls(count, divisors, gradients, build(add), build(update))

    def __call__(
        self, state: State, fixed: Tensors, batch: Arrays, controls: Controls
    ) -> tuple[State, Array]:
        divisors = self.divisors(batch)

        def run(rows: Arrays) -> Any:
            return jax.block_until_ready(
                boundary.call(self.gradients, state, fixed, rows, controls, divisors)
            )

        summed = reduce(self.add, microbatches.run(run, batch, self.count))
        result: tuple[State, Array] = self.update(state, summed, controls)
        return result

    @property
    def working_bytes(self) -> int:
        """Of the microbatches that run at once. It adds to the update's, which has the state and the sum."""
        stats = self.gradients.memory_analysis()
        return int(stats.temp_size_in_bytes + stats.output_size_in_bytes) * microbatches.at_once(self.count)
