"""Lists the resizes and pads of a traced function, with the strategy that a platform gives each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from tapwise_lowering.graph import Node
from tapwise_lowering.taps import chooser
from tapwise_lowering.taps.lower import lower
from tapwise_lowering.taps.primitive import taps_p

_CONSTANT_PADS = ("aten.pad.default", "aten.constant_pad_nd.default", "onnx.Pad")


@dataclass(frozen=True)
class Choice:
    node: str
    op: str
    module: str
    transposed: bool
    shape: list[int]
    result: list[int]
    strategy: str


def survey(jaxpr: Any, nodes: Sequence[Node], platform: str) -> list[Choice]:
    """`jaxpr` comes from the interpreter, which names each node's scope after it."""
    by_name, choices = {node.name: node for node in nodes}, []
    for equation, scopes in _equations(jaxpr, ""):
        node = next((by_name[n] for n in reversed(re.findall(r"[^/()]+", scopes)) if n in by_name), None)
        if node is None:
            continue
        if equation.primitive is taps_p:
            transposed, strategy = equation.params["transposed"], _strategy(equation, platform)
        elif equation.primitive.name == "pad" and node.op in _CONSTANT_PADS:
            transposed, strategy = "transpose(" in scopes, "XLA's own pad"
        else:
            continue
        shape, result = (list(variables[0].aval.shape) for variables in (equation.invars, equation.outvars))
        choices.append(Choice(node.name, node.op, node.module, transposed, shape, result, strategy))
    return choices


def _equations(jaxpr: Any, outer: str) -> Iterator[tuple[Any, str]]:
    for equation in jaxpr.eqns:
        scopes = f"{outer}/{equation.source_info.name_stack}"
        yield equation, scopes
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner, scopes)


def _strategy(equation: Any, platform: str) -> str:
    plans: list[chooser.Plan] = []
    x = equation.invars[0].aval
    lowering = partial(lower, **equation.params, platform=platform, chosen=plans.append)
    jax.eval_shape(lowering, jax.ShapeDtypeStruct(x.shape, x.dtype))
    return chooser.describe(sum(plans, ())) or "nothing to compute"
