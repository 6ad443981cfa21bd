"""A batch in equal parts, for serving and for training.

A core that takes its own rows keeps them in its cache, and waits for no other.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr

from tapwise_lowering.codegen import cores, host, machine
from tapwise_lowering.codegen.cores import core_count
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.ir import guards
from tapwise_lowering.ir.graph import Graph
from tapwise_lowering.passes.equations import multiply_adds

T = TypeVar("T")

MIN_WORK = 250e6
"""Multiply-adds, below which a thread of its own costs a microbatch more than it saves."""
USES_OF_A_WEIGHT, USES_IN_TRAINING = 150, 400
"""Multiply-adds in one microbatch for each weight, which every microbatch reads from memory again.
In training, each also adds to the weight's gradient.
"""


def count(
    graph: Graph,
    sizes: Mapping[str, int],
    forward: ClosedJaxpr,
    weights: Mapping[str, Any],
    training: bool = False,
) -> int:
    """From the work of the whole batch's forward pass. Never by the number of cores."""
    if not graph.separate_rows:
        return 1
    batch, work = sizes[_axis(graph)], multiply_adds(forward.jaxpr)
    uses = USES_IN_TRAINING if training else USES_OF_A_WEIGHT
    reading = uses * sum(math.prod(weight.shape) for weight in weights.values())
    divisors = [n for n in range(batch, 1, -1) if batch % n == 0 and work >= MIN_WORK * n]
    fitting = [n for n in divisors if not guards.broken(graph.guards, sizes_of_one(graph, sizes, n))]
    return next((n for n in fitting if work >= reading * n), fitting[-1]) if fitting else 1


def sizes_of_one(graph: Graph, sizes: Mapping[str, int], count: int) -> dict[str, int]:
    return {**sizes, _axis(graph): sizes[_axis(graph)] // count}


def _axis(graph: Graph) -> str:
    return str(graph.inputs[0].shape[0])


def run(function: Callable[[Any], T], batch: Any, count: int) -> Iterator[T]:
    """Its results for each part of a tree of arrays, in order, with one call on each core.

    The function must wait for its results.
    """
    arrays, tree = jax.tree.flatten(batch)
    rows = len(arrays[0]) // count
    parts = (jax.tree.unflatten(tree, [x[n * rows : (n + 1) * rows] for x in arrays]) for n in range(count))
    add = _counter(host.kernels().isa)
    futures: deque[Future[T]] = deque()
    add(unsent := count)
    try:
        for part in parts:
            futures.append(_threads().submit(function, part))
            futures[-1].add_done_callback(lambda _: add(-1))
            unsent -= 1
        while futures:
            yield futures.popleft().result()
    finally:
        add(-unsent)
        for unwanted in futures:
            unwanted.cancel()


@cache
def _counter(isa: InstructionSet | None) -> Callable[[int], Any]:
    """Tells the generated kernels how many microbatches share the cores."""
    return machine.function(cores.Microbatches(isa)) if isa else lambda _: None


def at_once(count: int) -> int:
    """How many of them need memory at the same time."""
    return min(count, core_count())


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), "tapwise-microbatch")
