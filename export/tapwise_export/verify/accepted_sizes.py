"""Finds the multiples that a model insists on, where its trace does not show them.

Many models check their input's size only when they are not being traced.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from tapwise_export.errors import ExportError
from tapwise_export.reference.probes import Sizes
from tapwise_export.verify.source import Capture
from tapwise_lowering.ir import guards
from tapwise_lowering.ir.expressions import Expr, render

_ADVICE = "Say which sizes it takes, as in {axis}:{size}:MIN..MAX%MULTIPLE (limits=), or fix that axis."


def narrow(capture: Capture, sample: Sizes, run: Callable[[Sizes], object], failure: ExportError) -> Capture:
    """After a `failure` of the source at sizes that the guards accept. `run` raises an ExportError there."""
    graph, traced = capture.graph, capture.traced

    def accepts(axis: str, multiple: int) -> bool:
        start = traced[axis] + multiple
        larger = range(start, start + guards.SEARCH_DISTANCE, multiple)
        try:
            for size in islice(guards.valid_sizes(graph.guards, traced, axis, larger), 2):
                run({**traced, axis: size})
        except ExportError:
            return False
        return True

    found: list[Expr] = []
    for axis in graph.axes:
        whole = math.gcd(traced[axis], sample[axis])
        multiple = next((m for m in range(1, whole + 1) if whole % m == 0 and accepts(axis, m)), None)
        if multiple is None:
            raise ExportError(f"{failure}\n{_ADVICE.format(axis=axis, size=sample[axis])}") from failure
        found += [("eq", ("mod", axis, multiple), 0)] * (multiple > 1)
    if not found:
        axis = graph.axes[-1]
        raise ExportError(f"{failure}\n{_ADVICE.format(axis=axis, size=sample[axis])}") from failure
    logging.getLogger(__name__).warning(
        "The model fails at other sizes, so the bundle requires %s.", " and ".join(map(render, found))
    )
    narrowed = replace(graph, guards=guards.simplified([*graph.guards, *found]))
    return replace(capture, graph=narrowed, limits=(*capture.limits, *found))
