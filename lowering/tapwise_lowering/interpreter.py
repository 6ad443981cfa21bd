"""Runs a graph's nodes through their rules. Under `jax.jit`, that is the lowering."""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from tapwise_lowering.errors import InputError, UnsupportedError
from tapwise_lowering.graph import Block, Graph, Node, every_node, substitute
from tapwise_lowering.rules import RULES


class Result(NamedTuple):
    outputs: tuple[Array, ...]
    updates: dict[str, Array]


def check_supported(nodes: Sequence[Node]) -> None:
    """Fail once, with every op that has no rule and where it comes from."""
    missing: dict[str, dict[str, None]] = {}
    for node in every_node(nodes):
        if node.op not in RULES:
            missing.setdefault(node.op, {})[node.origin()] = None
    if missing:
        lines = [f"  {op} {origin}" for op, origins in missing.items() for origin in origins]
        count = "1 op has" if len(missing) == 1 else f"{len(missing)} ops have"
        raise UnsupportedError("\n".join([f"{count} no lowering rule:", *lines]))


def interpret(
    graph: Graph, weights: Mapping[str, Array], inputs: Sequence[Array], key: Array | None = None
) -> Result:
    """Call this inside `dtypes.full_width()`, with shapes that passed `signature.bind`."""
    check_supported(graph.nodes)
    if graph.random and key is None:
        raise InputError("this graph draws random numbers, so it needs a key")
    values: dict[str, Any] = {value: weights[name] for value, name in graph.weights.items()}
    values.update(zip(graph.input_values, inputs, strict=True))
    outputs, updated = _run(graph.nodes, values, (graph.output_values, [*graph.updates.values()]), key)
    return Result(outputs, dict(zip(graph.updates, updated, strict=True)))


def _run(nodes: Sequence[Node], values: MutableMapping[str, Any], results: Any, key: Array | None) -> Any:
    def function_of(block: Block) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            scope = ChainMap(dict(zip(block.parameters, arguments, strict=True)), values)
            return _run(block.nodes, scope, block.results, None)

        return call

    def resolve(argument: Any) -> Any:
        return substitute(argument, lambda ref: values[ref.name], function_of)

    for node in nodes:
        rule = RULES[node.op]
        kwargs = {name: resolve(argument) for name, argument in node.kwargs.items()}
        if rule.random:
            if key is None:  # a loop would draw the same numbers on every turn
                raise UnsupportedError(
                    f"{node.op} {node.origin()} draws random numbers in a branch or a loop"
                )
            key, kwargs["key"] = jax.random.split(key)
        try:
            with jax.named_scope(node.module.split(" ")[0] or "model"), jax.named_scope(node.name):
                result = rule.lower(*resolve(node.args), **kwargs)
        except (InputError, UnsupportedError) as error:
            raise type(error)(f"{error} ({node.op} {node.origin()})") from error
        if node.dtype is not None and result.dtype != node.dtype:
            raise UnsupportedError(
                f"{node.op} {node.origin()} gives {node.dtype} in the source but {result.dtype} here"
            )
        values[node.name] = result
    return resolve(results)
