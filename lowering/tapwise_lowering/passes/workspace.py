"""Places the arrays that pass only between generated kernels in one workspace, which outlives a call.

XLA would allocate them anew for each call, and the page faults can cost a tenth of its time. Kernels run in
a fixed order, so arrays whose lives do not overlap can share their memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Literal, Var

from tapwise_lowering import compat
from tapwise_lowering.codegen.formula import round_up
from tapwise_lowering.codegen.kernel import LINE
from tapwise_lowering.codegen.primitive import kernel_p
from tapwise_lowering.codegen.threads import FROM_XLA
from tapwise_lowering.passes.equations import variables

MIN_FLOATS = 1 << 15
"""Of a workspace. A smaller one would not repay being passed."""


@dataclass(eq=False)
class Life:
    """Of one array, from the equation that writes it to the last that reads it."""

    floats: int
    first: int
    last: int
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + round_up(self.floats, LINE)


def with_workspace(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, int]:
    """The function with a workspace as its last argument, and the floats in that. With 0, it is unchanged."""
    jaxpr = closed.jaxpr
    lives = _lives(jaxpr)
    if (floats := place([*dict.fromkeys(lives.values())])) < MIN_FLOATS:
        return closed, 0
    workspace = Var(ShapedArray((floats,), np.float32))
    equations = [
        _placed(equation, lives, workspace) if _takes_turns(equation) else equation
        for equation in jaxpr.eqns
        if not (_is_reshape(equation) and equation.outvars[0] in lives)
    ]
    return compat.part_of(closed, [*jaxpr.invars, workspace], equations, jaxpr.outvars), floats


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


def _lives(jaxpr: Any) -> dict[Any, Life]:
    """Of the arrays that XLA never reads. An array and its reshapes have the same one."""
    lives: dict[Any, Life] = {}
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


def _placed(equation: Any, lives: Mapping[Any, Life], workspace: Var) -> Any:
    def offset(atom: Any) -> int:
        return FROM_XLA if isinstance(atom, Literal) or atom not in lives else lives[atom].offset

    *operands, turn = equation.invars
    results = [var for var in equation.outvars if offset(var) == FROM_XLA]
    changed = {
        "handler": replace(equation.params["handler"], has_workspace=True),
        "shapes": tuple(var.aval.shape for var in results),
        "offsets": tuple(map(offset, [*operands, *equation.outvars[:-1]])),
    }
    kept = [atom for atom in operands if offset(atom) == FROM_XLA]
    return equation.replace(
        invars=[*kept, workspace, turn], outvars=results, params=equation.params | changed
    )
