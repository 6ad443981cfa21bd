"""From a graph to what XLA compiles. Every program that runs comes through here.

    trace            each node's rule, with the gradients if any are asked for
    microbatches     on a CPU, the same again for one core's share of the batch
    accuracy         on a TPU, its most accurate exponentials
    rewriting        one walk that carries the layout, and picks strategies
    fusion           on a CPU, the float32 ops in generated kernels
    weight_folding   the work on weights alone, split off to be done at load
    workspace        on a CPU, the arrays between kernels, placed in memory that outlives a call

A training step has a loss and an optimiser around its graph, and weights that change. It takes the same
passes through `inline` and `value_and_grad`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from tapwise_lowering import boundary, microbatches
from tapwise_lowering.interpreter import interpret
from tapwise_lowering.ir.graph import Graph
from tapwise_lowering.ir.signature import shape_at
from tapwise_lowering.options import Options
from tapwise_lowering.passes import survey, weight_folding
from tapwise_lowering.passes.accuracy import with_highest_accuracy
from tapwise_lowering.passes.fusion.fuser import fuse
from tapwise_lowering.passes.rewriting import Rewriter, instruction_set
from tapwise_lowering.passes.workspace import Memory, with_workspace

T = TypeVar("T")


@dataclass(frozen=True)
class Signature:
    """A program takes the weights, the graph's inputs, and the gradients of the outputs in `of`."""

    weights: Mapping[str, Any]
    """Anything with each one's shape and dtype. Weights are arguments, never constants."""
    of: Sequence[str] = ()
    wrt: Sequence[str] = ()
    """The inputs and weights whose gradients are its results. With none, it gives the graph's outputs."""
    inputs: Sequence[Any] | None = None
    """In place of the graph's own shapes, where an input may be a list of tensors or None."""

    def arguments(self, graph: Graph, sizes: Mapping[str, Any]) -> list[Any]:
        def like(spec: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape_at(spec, sizes), spec.dtype)

        outputs = {spec.name: spec for spec in graph.outputs}
        inputs = graph.inputs if self.inputs is None else self.inputs
        return list(jax.tree.map(like, [*self.weights.values(), *inputs, *map(outputs.get, self.of)]))


@dataclass(frozen=True)
class Lowered:
    """Its functions take and give flat arrays, at the shapes of one microbatch."""

    traced: ClosedJaxpr
    """As the rules gave it."""
    prepare: ClosedJaxpr
    """From the weights to the prepared values."""
    main: ClosedJaxpr
    """It takes the prepared values, the `direct` weights, and the other arguments."""
    prepared: list[str]
    """The names of the prepared values. Equal names mean equal values, also between programs of one model."""
    weights: int
    """How many of the arguments are weights."""
    direct: list[int]
    """The weights that `main` reads as they are. The others need not stay in memory."""
    microbatches: int
    memory: Memory | None
    """If not None, `main` takes one last argument, of addresses, in place of those that this lends."""
    results: Any
    """The tree that the flat results make up."""
    survey: Callable[[], survey.Survey]
    """Lists the strategy that each resize, pad and convolution got."""


def lower(graph: Graph, sizes: Mapping[str, int], options: Options, signature: Signature) -> Lowered:
    """`sizes` have passed the graph's guards."""
    traced, count = trace(graph, sizes, options, signature), 1
    if options.on_cpu and not options.one_run and not signature.wrt:
        count = microbatches.count(graph, sizes, traced.jaxpr, signature.weights)
    if count > 1:
        traced = trace(graph, microbatches.sizes_of_one(graph, sizes, count), options, signature)
    rewriter = Rewriter(options, gradients=len(signature.of))
    optimize = jax.make_jaxpr(partial(_optimize, rewriter, traced.jaxpr, len(signature.weights)))
    optimized = boundary.call(optimize, *traced.jaxpr.in_avals)
    prepare, main, prepared, direct = weight_folding.split(
        optimized, [*signature.weights], not options.one_run
    )
    main, memory = with_workspace(main)
    listing = partial(boundary.call, survey.survey, traced.jaxpr.jaxpr, main.jaxpr, graph.nodes, rewriter)
    weights, results = len(signature.weights), jax.tree.structure(traced.out_info)
    return Lowered(traced.jaxpr, prepare, main, prepared, weights, direct, count, memory, results, listing)


def trace(
    graph: Graph, sizes: Mapping[str, Any], options: Options, signature: Signature
) -> jax.stages.Traced:
    """Before any pass."""
    return boundary.trace(as_function(graph, options, signature), *signature.arguments(graph, sizes))


def as_function(graph: Graph, options: Options, signature: Signature) -> Callable[..., Sequence[Any]]:
    """With no pass, and at any sizes, as a portable file holds it."""
    names = [*signature.weights, *(spec.name for spec in graph.inputs)]

    def forward(values: Mapping[str, Any]) -> Sequence[Any]:
        return interpret(graph, values, [values[spec.name] for spec in graph.inputs], options=options).outputs

    def main(*arrays: Any) -> Sequence[Any]:
        values = dict(zip(names, arrays[: len(names)], strict=True))
        if not signature.wrt:
            return [*forward(values)]

        def differentiated(*varied: Array) -> list[Array]:
            results = forward(values | dict(zip(signature.wrt, varied, strict=True)))
            outputs = {spec.name: y for spec, y in zip(graph.outputs, results, strict=True)}
            return [outputs[name] for name in signature.of]

        _, pull_back = jax.vjp(differentiated, *(values[name] for name in signature.wrt))
        return [*pull_back([*arrays[len(names) :]])]

    return main


def inline(function: Callable[..., T], options: Options, *gradients: Any) -> T:
    """Inside a trace: the function's results, through the passes. No gradient can be taken of them.

    Its arguments are the gradients that its backward pass starts from, if it has one.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*gradients)
    results = _optimize(Rewriter(options, gradients=len(gradients)), closed, 0, *gradients)
    tree: T = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return tree


def value_and_grad(
    loss_of: Callable[[T], tuple[Array, Any]], parameters: T, options: Options
) -> tuple[Array, Any, T]:
    """Inside a trace: the loss, what `loss_of` gives beside it, and the gradients, through the passes."""

    def both(one: Array) -> tuple[Array, Any, T]:
        loss, pull_back, beside = jax.vjp(loss_of, parameters, has_aux=True)
        return loss, beside, pull_back(one.astype(loss.dtype))[0]

    return inline(both, options, np.float32(1))


def in_place(update: Callable[[], tuple[T, Array]], old: T, options: Options) -> tuple[T, Array]:
    """Inside a trace: a new state and a figure. On a CPU, generated kernels write it over the old state."""
    if (isa := instruction_set(options)) is None:
        return update()
    leaves, tree = jax.tree.flatten(old)
    *new, figure = fuse(lambda _: jax.tree.leaves(update()), [], 0, isa, replaced=leaves)
    return jax.tree.unflatten(tree, new), figure


def _optimize(rewriter: Rewriter, closed: ClosedJaxpr, weights: int, *arrays: Array) -> list[Array]:
    """The first of the arrays are `weights`, whose own work will be done at load."""
    if rewriter.options.platform == "tpu":
        closed = with_highest_accuracy(closed)
    if rewriter.isa is None:
        return rewriter.run(closed, arrays)
    return fuse(
        partial(rewriter.run, closed), arrays, weights, rewriter.isa, one_run=rewriter.options.one_run
    )
