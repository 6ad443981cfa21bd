"""Lists the resizes, pads and convolutions of a traced function, with the strategy that each got."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tapwise_lowering.codegen import host
from tapwise_lowering.codegen.primitive import kernel_p
from tapwise_lowering.ir.graph import Node
from tapwise_lowering.kernels.convolution.primitive import XLA, convolution_p
from tapwise_lowering.kernels.taps.lower import candidates
from tapwise_lowering.kernels.taps.primitive import taps_p
from tapwise_lowering.passes.equations import needed, with_inner, with_scopes
from tapwise_lowering.passes.rewriting import Rewriter

_CONSTANT_PADS = ("aten.pad.default", "aten.constant_pad_nd.default", "onnx.Pad")
_PRODUCTS = {
    "convolution": "convolution",
    "conv_general_dilated": "convolution",
    "dot_general": "matrix product",
}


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
    generated: int
    """How many calls of generated kernels there are."""
    kernels: str
    """On a CPU, what computes the program, in words."""


def survey(jaxpr: Any, final: Any, nodes: Sequence[Node], rewriter: Rewriter) -> Survey:
    """`jaxpr` comes from the interpreter, which names each node's scope after it.

    The passes made `final` of it. They leave loops and branches alone, whose kernels get the default.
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
    generated = sum(equation.primitive is kernel_p for equation in final.eqns)
    return Survey(
        choices, convolutions, generated, _kernels(final, generated) if rewriter.options.on_cpu else ""
    )


def _kernels(final: Any, generated: int) -> str:
    isa, description = host.kernels()
    if isa is None:
        return description
    products = Counter(
        f"{equation.invars[0].aval.dtype} {_PRODUCTS[equation.primitive.name]}"
        for equation, _ in with_scopes(final)
        if equation.primitive.name in _PRODUCTS
    )
    left = ", ".join(f"{count} × {what}" for what, count in products.items())
    return f"{generated} generated for {description}" + f"; plain XLA for {left}" * bool(left)
