"""Verifies a quantised graph, in which a last bit can move a value by a whole step.

The graph is run with the source's own value after each quantiser, so that no step is handed on. It must
then match at the usual tolerance, and a quantiser may differ only where its operand lies at a tie. A form
that runs whole cannot be steered so. It is allowed what ties can do to an output, which is measured by
tipping them all.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from tapwise_export.compiler.local import run_once
from tapwise_export.errors import VerificationError
from tapwise_export.format.storage import Arrays
from tapwise_export.reference.comparison import TOLERANCES, compare, relative_error, tolerance_of
from tapwise_export.reference.probes import Probe
from tapwise_export.verify.source import Capture, Source
from tapwise_lowering.interpreter import run_node
from tapwise_lowering.ir.graph import Graph, Node
from tapwise_lowering.rules.aten.quantization import QUANTIZERS

_QUANTIZERS = {*QUANTIZERS, "onnx.QuantizeLinear"}
_SAME = 1e-6
"""One step, times its scale, may be rounded in two ways."""
_MARGIN = 2
"""Ties that tip in both directions can add up to more than either direction alone."""

Quantize = Callable[[Node, Callable[[Any], Any]], Any]
"""Gives a quantiser's value. Its function quantises the operand, moved by that many times its tolerance."""


class Ties(NamedTuple):
    tipped: int = 0
    values: int = 0
    tolerances: Mapping[str, float] = {}
    """For each result that ties can move by more than its dtype's tolerance."""

    def describe(self) -> str:
        if not self.values:
            return ""
        return (
            f"{self.tipped:,} of {self.values:,} quantised values were ties that rounded one step the other "
            "way; but for those, the graph matches at the usual tolerance"
        )


def _is_quantizer(node: Node) -> bool:
    """One that a shape depends on is evaluated as the graph is traced, and cannot be steered."""
    return node.op in _QUANTIZERS and not node.kwargs.get("static")


def measure(source: Source, capture: Capture, among: Sequence[Probe], training: bool = False) -> Ties:
    """Raises if the graph differs from the source by more than ties."""
    graph = capture.graph
    quantizers = {node.name: node for node in graph.nodes if _is_quantizer(node)}
    results = {spec.name: ref.name for spec, ref in zip(graph.outputs, graph.output_values, strict=True)}
    results |= {name: ref.name for name, ref in graph.updates.items() if training}
    tipped, values, tolerances = 0, 0, dict[str, float]()

    def both(weights: Any, inputs: Any, theirs: Any) -> Any:
        counts = {}

        def steer(node: Node, quantize: Callable[[Any], Any]) -> Any:
            if node.name not in theirs:  # inside one of an ONNX file's functions
                return quantize(0)
            given = theirs[node.name].astype(np.float64)
            nearest = jnp.clip(given, quantize(-1), quantize(1))
            counts[node.name] = [
                (~jnp.isclose(given, y, _SAME, 0, True)).sum() for y in (quantize(0), nearest)
            ]
            return theirs[node.name]

        def run(quantize: Quantize) -> dict[str, Any]:
            found = _walk(graph, weights, inputs, quantize)
            return {name: jnp.asarray(found[value]) for name, value in results.items()}

        moved = lax.map(lambda by: run(lambda _, quantize: quantize(by)), jnp.array([-1, 1], np.int8))
        return run(steer), counts, moved

    for probe in among if quantizers else ():
        theirs = source.values(probe.inputs, {*quantizers, *results.values()}, training)
        given = {name: theirs[name] for name in quantizers if name in theirs}
        steered, counts, moved = run_once(both, capture.weights, [*probe.inputs.values()], given)
        for name in given:
            node = quantizers[name]
            if beyond := counts[name][1]:
                raise VerificationError(
                    f"XLA differs from the source in {beyond} values of {node.op} {node.origin()}, "
                    "by more than the rounding of a tie. The cause lies since the quantiser before it."
                )
            tipped, values = tipped + int(counts[name][0]), values + given[name].size
        expected: Arrays = {name: theirs[value] for name, value in results.items() if value in theirs}
        if expected:
            compare("XLA, with the source's quantised values,", steered, expected, probe.sizes)
        for name, usual in steered.items():
            reach = _MARGIN * max(relative_error(np.asarray(y), usual) for y in moved[name])
            if tolerances.get(name, tolerance_of(usual, None)) < reach < np.inf:
                tolerances[name] = float(f"{reach:.2g}")
    return Ties(tipped, values, tolerances)


def _walk(graph: Graph, weights: Any, inputs: Sequence[Any], quantize: Quantize) -> dict[str, Any]:
    values = {value: weights[name] for value, name in graph.weights.items()}
    values.update(zip(graph.input_values, inputs, strict=True))
    for node in graph.nodes:

        def moved(by: Any, node: Node = node) -> Any:
            x = jnp.asarray(values[name := node.args[0].name])
            distance = TOLERANCES.get(x.dtype.name, 0) * jnp.abs(x).max(initial=0, where=jnp.isfinite(x))
            return run_node(node, ChainMap({name: (x + by * distance).astype(x.dtype)}, values))

        values[node.name] = quantize(node, moved) if _is_quantizer(node) else run_node(node, values)
    return values
