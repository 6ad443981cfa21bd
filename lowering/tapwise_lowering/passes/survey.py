"""Lists the resizes, pads and convolutions of a traced function, with the strategy that each got."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tapwise_lowering.ir.graph import Node
from tapwise_lowering.kernels.convolution.primitive import XLA, convolution_p
from tapwise_lowering.kernels.taps.lower import candidates
from tapwise_lowering.kernels.taps.primitive import taps_p
from tapwise_lowering.passes.equations import needed, with_inner
from tapwise_lowering.passes.rewriting import Rewriter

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


@dataclass(frozen=True)
class Convolution:
    node: str
    module: str
    role: str
    strategy: str


class Survey(NamedTuple):
    strategies: list[Choice]
    convolutions: list[Convolution]


def survey(jaxpr: Any, nodes: Sequence[Node], rewriter: Rewriter) -> Survey:
    """`jaxpr` comes from the interpreter, which names each node's scope after it. The rewriter has run on it.

    It leaves loops and branches alone, so their kernels get what they get by default.
    """
    by_name, choices, convolutions = {node.name: node for node in nodes}, [], []
    every = ((top, *each) for top in needed(jaxpr.eqns, jaxpr.outvars) for each in with_inner(top))
    for top, equation, scopes in every:
        node = next((by_name[n] for n in reversed(re.findall(r"[^/()]+", scopes)) if n in by_name), None)
        if node is None or not equation.outvars:
            continue
        params, strategy = equation.params, rewriter.strategies.get(equation.outvars[0])
        if equation.primitive is convolution_p:
            strategy = strategy or XLA
            convolutions.append(Convolution(node.name, node.module, str(params["role"]), strategy))
            continue
        if equation.primitive is taps_p:
            x, transposed = equation.invars[0].aval, params["transposed"]
            strategy = strategy or candidates(x, **params, platform=rewriter.platform, count=1)[0].name
        elif equation.primitive.name == "pad" and node.op in _CONSTANT_PADS:
            transposed = not rewriter.backward.isdisjoint(top.outvars)
            strategy = strategy or "XLA's own pad"
        else:
            continue
        shape, result = (list(variables[0].aval.shape) for variables in (equation.invars, equation.outvars))
        choices.append(Choice(node.name, node.op, node.module, transposed, shape, result, strategy))
    return Survey(choices, convolutions)
