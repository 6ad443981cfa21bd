"""Splits off the work that depends on weights alone, to be done once."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params

from tapwise_lowering import compat
from tapwise_lowering.codegen.primitive import kernel_p
from tapwise_lowering.passes.equations import needed, variables

MAX_GROWTH = 16
"""A prepared value is at most this many times as large as the largest weight behind it."""
MIN_PREPARED = 4096
"""Elements in all. Fewer do not repay a second executable."""
_FREE = ("reshape", "squeeze", "broadcast_in_dim", "optimization_barrier", "stop_gradient", "copy")
"""They cost nothing in place, and a copy if they are done ahead."""


class _Known(NamedTuple):
    name: str
    source: int
    """The size of the largest weight behind it, or 0 for a constant that XLA can fold."""
    worked: bool


def _hash(*parts: Any) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()


def _constant(value: Any, aval: Any) -> _Known:
    return _Known(_hash(aval, np.asarray(value).tobytes()), 0, False)


def _stays(equation: Any, source: int) -> bool:
    size = sum(var.aval.size for var in equation.outvars)
    spreads = equation.primitive.name == "broadcast_in_dim" and size > equation.invars[0].aval.size
    # A function's text leaves its constants out, so it would make no sound name.
    calls = any(True for _ in jaxprs_in_params(equation.params))
    return bool(source and (spreads or size > MAX_GROWTH * source)) or calls or bool(equation.effects)


class Split(NamedTuple):
    """As in `Lowered`."""

    prepare: ClosedJaxpr
    main: ClosedJaxpr
    prepared: list[str]
    direct: list[int]


def split(closed: ClosedJaxpr, weights: Sequence[str], folds: bool = True) -> Split:
    """`weights` names the first arguments."""
    jaxpr, later = closed.jaxpr, []
    stored, equations = jaxpr.invars[: len(weights)], needed(jaxpr.eqns, jaxpr.outvars)
    known = {var: _Known(name, var.aval.size or 1, False) for var, name in zip(stored, weights, strict=True)}
    known |= {var: _constant(x, var.aval) for var, x in zip(jaxpr.constvars, closed.consts, strict=True)}
    for equation in equations if folds else ():
        ready = (
            [_constant(a.val, a.aval) if isinstance(a, Literal) else known[a] for a in equation.invars]
            if variables(equation.invars) <= known.keys()
            else None
        )
        source = max((operand.source for operand in ready or []), default=0)
        if ready is None or _stays(equation, source):
            later += [atom for atom in equation.invars if not isinstance(atom, Literal) and atom in known]
            continue
        if not source and equation.primitive is kernel_p:  # XLA cannot fold it, as it would its own ops
            source = max(var.aval.size for var in equation.outvars)
        name = _hash(equation.primitive.name, sorted(equation.params.items()), *(o.name for o in ready))
        worked = bool(source) and (equation.primitive.name not in _FREE or any(o.worked for o in ready))
        for number, var in enumerate(equation.outvars):
            known[var] = _Known(f"{name}.{number}", source, worked)
    prepared = [var for var in dict.fromkeys(later) if known[var].worked]
    if sum(var.aval.size for var in prepared) < MIN_PREPARED:
        prepared = []

    def part(arguments: Sequence[Any], results: Sequence[Any]) -> ClosedJaxpr:
        return compat.part_of(closed, arguments, needed(equations, results, arguments), results)

    read = variables(
        [*jaxpr.outvars, *(a for e in needed(equations, jaxpr.outvars, prepared) for a in e.invars)]
    )
    direct = [number for number, var in enumerate(stored) if var in read]
    main = part([*prepared, *(stored[n] for n in direct), *jaxpr.invars[len(weights) :]], jaxpr.outvars)
    return Split(part(stored, prepared), main, [known[var].name for var in prepared], direct)
