"""Places the arrays that pass only between generated kernels in one workspace, which outlives a call.

XLA would allocate them anew for each call, and the page faults can cost a tenth of its time. Kernels run in
a fixed order, so arrays whose lives do not overlap can share their memory.

An argument that only kernels read is lent to them by its address. XLA takes more than a microsecond over each
of a model's hundreds of weights, and would copy an input that is not aligned to its liking.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Literal, Var

from tapwise_lowering import compat
from tapwise_lowering.codegen.formula import round_up
from tapwise_lowering.codegen.kernel import LINE
from tapwise_lowering.codegen.primitive import kernel_p
from tapwise_lowering.codegen.threads import FROM_XLA, LINGER, LONG_LINGER
from tapwise_lowering.passes.equations import variables

MIN_FLOATS = 1 << 15
"""Of a workspace. A smaller one would not repay being passed."""
_SHARED_BY_XLA = 1 << 15
"""Elements, from which XLA may give an op to several threads."""


@dataclass(eq=False)
class Life:
    """Of one array, from the equation that writes it to the last that reads it."""

    floats: int
    first: int
    last: int
    offset: int = 0
    address: int = 0
    """Which of the addresses it lies at. The first is the workspace's."""

    @property
    def end(self) -> int:
        return self.offset + round_up(self.floats, LINE)


class Memory(NamedTuple):
    """What a function's last argument has the addresses of: a workspace, and then the lent arguments."""

    workspace: int
    """Floats."""
    lent: Mapping[int, tuple[int, ...]]
    """The shapes of the float32 arguments that it no longer takes, by the places that they had."""

    @property
    def nbytes(self) -> int:
        return 4 * (self.workspace + sum(map(math.prod, self.lent.values())))


def with_workspace(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, Memory | None]:
    """With None, the function is unchanged."""
    jaxpr = closed.jaxpr
    lives = _lives(jaxpr)
    if (floats := place([life for life in dict.fromkeys(lives.values()) if not life.address])) < MIN_FLOATS:
        return closed, None
    lent = {number: var for number, var in enumerate(jaxpr.invars) if var in lives}
    for address, var in enumerate(lent.values(), 1):
        lives[var].address = address
    addresses = Var(ShapedArray((1 + len(lent), 2), np.int32))
    equations = [
        _placed(equation, lives, addresses, linger) if _takes_turns(equation) else equation
        for equation, linger in zip(jaxpr.eqns, _lingers(jaxpr.eqns), strict=True)
        if not (_is_reshape(equation) and equation.outvars[0] in lives)
    ]
    arguments = [*(var for var in jaxpr.invars if var not in lives), addresses]
    memory = Memory(floats, {number: var.aval.shape for number, var in lent.items()})
    return compat.part_of(closed, arguments, equations, jaxpr.outvars), memory


def place(lives: Sequence[Life]) -> int:
    """Gives each the lowest offset that is free, the largest first. Returns the floats in all."""
    placed: list[Life] = []
    for life in sorted(lives, key=lambda life: -life.floats):
        beside = [other for other in placed if other.first <= life.last and life.first <= other.last]
        for other in sorted(beside, key=lambda other: other.offset):
            if life.end <= other.offset:
                break
            life.offset = max(life.offset, other.end)
        placed.append(life)
    return max((life.end for life in lives), default=0)


def _takes_turns(equation: Any) -> bool:
    """Whether it is a kernel in the fixed order, whose results are new arrays."""
    params = equation.params
    return equation.primitive is kernel_p and not (params["handler"].at_load or params["overwrites"])


def _is_reshape(equation: Any) -> bool:
    return equation.primitive.name == "reshape" and equation.params["dimensions"] is None


def _lingers(equations: Sequence[Any]) -> list[int]:
    """For each: long, unless XLA needs its threads before the next kernel, in this call or the next."""
    lingers, linger = [], LONG_LINGER
    for equation in reversed([*equations, *equations]):
        lingers.append(linger)
        sizes = (getattr(atom.aval, "size", 0) for atom in (*equation.invars, *equation.outvars))
        if _takes_turns(equation):
            linger = LONG_LINGER
        elif not _is_reshape(equation) and max(sizes, default=0) >= _SHARED_BY_XLA:
            linger = LINGER
    return lingers[::-1][: len(equations)]


def _lives(jaxpr: Any) -> dict[Any, Life]:
    """Of the arrays that XLA never reads. An array and its reshapes have the same one."""
    floats = (var for var in jaxpr.invars if var.aval.dtype == np.float32)
    lives = {var: Life(var.aval.size, 0, 0, address=1) for var in floats}
    for_xla = variables(jaxpr.outvars)
    for number, equation in enumerate(jaxpr.eqns):
        read = [lives[var] for var in variables(equation.invars) if var in lives]
        if _takes_turns(equation):
            for life in read:
                life.last = number
            lives |= {var: Life(var.aval.size, number, number) for var in equation.outvars[:-1]}
        elif _is_reshape(equation) and read:
            lives[equation.outvars[0]] = read[0]
        else:
            for_xla |= variables(equation.invars)
    taken = {lives[var] for var in for_xla if var in lives}
    return {var: life for var, life in lives.items() if life not in taken}


def _placed(equation: Any, lives: Mapping[Any, Life], addresses: Var, linger: int) -> Any:
    def where(atom: Any) -> tuple[int, int]:
        life = None if isinstance(atom, Literal) else lives.get(atom)
        return (life.address, life.offset) if life else (FROM_XLA, 0)

    *operands, turn = equation.invars
    results = [var for var in equation.outvars if where(var)[0] == FROM_XLA]
    changed = {
        "shapes": tuple(var.aval.shape for var in results),
        "linger": linger,
        "places": tuple(map(where, [*operands, *equation.outvars[:-1]])),
    }
    kept = [atom for atom in operands if where(atom)[0] == FROM_XLA]
    return equation.replace(
        invars=[*kept, turn, addresses], outvars=results, params=equation.params | changed
    )
