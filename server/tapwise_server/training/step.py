"""The training step and the validation step, as pure functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.typing import NDArray

from tapwise_lowering import lower
from tapwise_lowering.interpreter import interpret
from tapwise_lowering.ir.dtypes import DType, accumulator, is_float
from tapwise_lowering.ir.graph import Graph
from tapwise_lowering.ir.signature import bind, shape_at
from tapwise_lowering.options import FULL, Options
from tapwise_server.training import loss_scale, losses, metrics, optimizers
from tapwise_server.training.losses import Term
from tapwise_server.training.recipe import Recipe

Tensors = dict[str, Array]
Arrays = dict[str, NDArray[Any]]
"""The same, on the host."""


class State(NamedTuple):
    """All that a step changes. Its buffers are donated."""

    parameters: Tensors
    """In at least float32, whatever the model stores."""
    buffers: Tensors
    optimizer: Any
    scaling: Tensors
    """The counters of the loss's scale. Empty unless the precision is fp16."""
    average: Tensors
    """Of the parameters and the float buffers, in at least float32. Empty without `ema`."""
    gathered: Tensors
    """The gradients of a step's earlier batches. Empty without accumulation."""


class Controls(NamedTuple):
    """Arguments, so that neither a schedule nor a seed is part of an executable."""

    rates: Any
    """As `optimizers.rates` gives them. One number stands for all."""
    share: Any
    """This batch's part of its step's rows."""
    is_last: Any
    counter: Any
    """Four uint32: the halves of the seed, the step, and the batch within it."""


class Found(NamedTuple):
    loss: Array
    gradients: Tensors
    buffers: Tensors


@dataclass(frozen=True)
class Objective:
    graph: Graph
    terms: tuple[Term, ...]


@dataclass(frozen=True)
class Step:
    recipe: Recipe
    training: Objective
    validation: Objective | None
    learned: Mapping[str, DType]
    """The weights that the optimiser moves, and how the model stores each."""
    options: Options
    """With no `pick`: strategies are never chosen by timing, since a job must resume to the same bits."""
    groups: Mapping[str, int] = field(default_factory=dict)
    """For a parameter in one of the optimiser's groups, that group's number."""

    def with_options(self, **changes: Any) -> "Step":
        return replace(self, options=replace(self.options, **changes))

    def start(self, weights: Mapping[str, Array]) -> State:
        parameters = {name: weights[name].astype(accumulator(dtype)) for name, dtype in self.learned.items()}
        buffers = {name: weights[name] for name in self.training.graph.updates if name not in self.learned}
        floats = {name: b.astype(accumulator(b.dtype)) for name, b in buffers.items() if is_float(b.dtype)}
        return State(
            parameters,
            buffers,
            optimizers.direction(self.recipe.optimizer, self.groups).init(parameters),
            loss_scale.start() if self.recipe.precision == "fp16" else {},
            parameters | floats if self.recipe.ema else {},
            jax.tree.map(jnp.zeros_like, parameters) if self.recipe.accumulate > 1 else {},
        )

    def _weights(self, state: State, fixed: Tensors) -> Tensors:
        """As the model stores them."""
        learned = {name: value.astype(self.learned[name]) for name, value in state.parameters.items()}
        return fixed | state.buffers | learned

    def train(self, state: State, fixed: Tensors, batch: Tensors, controls: Controls) -> tuple[State, Array]:
        """The new state, and [this batch's share of the loss, the gradient's norm]."""
        found = self.gradients(state, fixed, batch, controls)
        if self.options.on_cpu:  # or XLA copies each weight, in case it is moved before its last use
            state, found = lax.optimization_barrier((state, found))
        return self.update(state, found, controls)

    def gradients(
        self,
        state: State,
        fixed: Tensors,
        batch: Tensors,
        controls: Controls,
        divisors: Sequence[Array] | None = None,
    ) -> Found:
        """Of a batch or, given the whole batch's `divisors`, of one microbatch."""
        key = jax.random.wrap_key_data(controls.counter[:2], impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, controls.counter[2]), controls.counter[3])

        scale = loss_scale.scale(state.scaling) if state.scaling else None

        def loss_of(parameters: Tensors) -> tuple[Array, Tensors]:
            weights = self._weights(state._replace(parameters=parameters), fixed)
            outputs, updates = _call(self.training.graph, weights, batch, key, self.options)
            loss = losses.total(self.training.terms, outputs, batch, divisors)
            return loss if scale is None else loss * scale, updates

        loss, updates, gradients = lower.value_and_grad(loss_of, state.parameters, self.options)
        if scale is not None:  # a power of two, so this changes no bit
            loss, gradients = jax.tree.map(lambda scaled: scaled / scale, (loss, gradients))
        return Found(loss, gradients, {name: updates[name] for name in state.buffers})

    def divisors(self, batch: Tensors) -> list[Array]:
        """What each loss divides by."""
        graph = self.training.graph
        outputs = {s.name: jnp.zeros(shape_at(s, sizes_of(graph, batch)), s.dtype) for s in graph.outputs}
        return [losses.mean_of(term, outputs, batch).divisor for term in self.training.terms]

    def update(self, state: State, found: Found, controls: Controls) -> tuple[State, Array]:
        loss, gradients, state = found.loss, found.gradients, state._replace(buffers=found.buffers)
        if state.gathered:
            loss *= controls.share.astype(loss.dtype)
            summed = jax.tree.map(
                lambda a, b: a + b * controls.share.astype(b.dtype), state.gathered, gradients
            )
            state, norm = lax.cond(
                controls.is_last,
                lambda: self._moved(state, summed, controls),
                lambda: (state._replace(gathered=summed), jnp.zeros((), jnp.float32)),
            )
        else:
            state, norm = self._moved(state, gradients, controls)
        return state, jnp.stack([loss, norm.astype(loss.dtype)])

    def _moved(self, state: State, gradients: Tensors, controls: Controls) -> tuple[State, Array]:
        old, scaling, average = (state.parameters, state.optimizer), state.scaling, state.average
        rates = list(jnp.broadcast_to(controls.rates, len(self.recipe.optimizer.groups) + 1))

        def update() -> tuple[Any, Array]:
            bounded, norm = optimizers.clipped(gradients, self.recipe)
            return optimizers.moved(self.recipe.optimizer, self.groups, rates, bounded, old), norm

        new, norm = lower.in_place(update, old, self.options)
        if scaling:
            scaling, skips = loss_scale.after_step(scaling, norm)
            new, norm = jax.tree.map(partial(jnp.where, skips), (old, 0), (new, norm))
        if ema := self.recipe.ema:
            average = optimizers.averaged(
                ema.decay, average, new[0] | state.buffers, controls.counter[2] == 0
            )
        emptied = jax.tree.map(jnp.zeros_like, state.gathered)
        return State(new[0], state.buffers, new[1], scaling, average, emptied), norm.astype(jnp.float32)

    def validate(self, rows: int, state: State, fixed: Tensors, batch: Tensors) -> Tensors:
        """The counts of the first `rows`. Any others only fill a batch whose size the model fixes."""
        assert self.validation is not None
        weights = self._weights(state, fixed)
        weights |= {name: value.astype(weights[name].dtype) for name, value in state.average.items()}
        options = replace(self.options, precision=FULL)  # as the new version will be served
        outputs, _ = lower.inline(
            partial(_call, self.validation.graph, weights, batch, None, options), options
        )
        if rows < len(next(iter(batch.values()))):
            outputs, batch = jax.tree.map(lambda a: a[:rows] if a.ndim else a, (outputs, batch))
        return metrics.counts(self.validation.terms, outputs, batch)


def sizes_of(graph: Graph, batch: Mapping[str, Any]) -> dict[str, int]:
    return bind(graph, {spec.name: batch[spec.name].shape for spec in graph.inputs})


def _call(
    graph: Graph, weights: Tensors, batch: Tensors, key: Array | None, options: Options
) -> tuple[Tensors, Tensors]:
    result = interpret(graph, weights, [batch[spec.name] for spec in graph.inputs], key, options)
    return {spec.name: y for spec, y in zip(graph.outputs, result.outputs, strict=True)}, result.updates
