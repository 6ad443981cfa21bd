"""From a program to what XLA compiles: the passes, and the split into work at load and work for each call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from tapwise_export.program import Program
from tapwise_lowering import guards
from tapwise_lowering.convolution.chooser import Chooser
from tapwise_lowering.passes import hoisting, survey
from tapwise_lowering.passes.equations import multiply_adds
from tapwise_lowering.passes.rewriting import Pick, Rewriter

MIN_PIECE = 250e6
"""Multiply-adds, below which a thread of its own costs a piece of a batch more than it saves."""
USES_OF_A_WEIGHT = 400
"""Multiply-adds in one piece for each weight, which every piece reads from memory again."""


@dataclass(frozen=True)
class Staged:
    program: Program
    written: ClosedJaxpr
    """As the rules gave it, for one piece."""
    rewriter: Rewriter
    split: hoisting.Split
    pieces: int

    def survey(self) -> tuple[list[survey.Choice], list[survey.Convolution]]:
        return survey.survey(self.written.jaxpr, self.program.graph.nodes, self.rewriter)


def stage(
    program: Program,
    sizes: Mapping[str, int],
    platform: str,
    pick: Pick | None = None,
    one_run: bool = False,
    plans: int = 1,
) -> Staged:
    """Call it inside `full_width()`. For `one_run`, nothing is done ahead and the batch stays whole."""

    def written_at(sizes: Mapping[str, int]) -> ClosedJaxpr:
        closed: ClosedJaxpr = program.jitted(platform).trace(*program.abstract_arguments(sizes)).jaxpr
        return closed

    written, pieces = written_at(sizes), 1
    if platform == "cpu" and program.graph.separate_rows and not program.gradients and not one_run:
        axis = str(program.graph.inputs[0].shape[0])
        if (rows := _rows_in_a_piece(program, sizes, axis, multiply_adds(written.jaxpr))) < sizes[axis]:
            written, pieces = written_at({**sizes, axis: rows}), sizes[axis] // rows
    chooser = Chooser(program.graph.shortcuts, prepared=True, in_pieces=pieces > 1)
    rewriter = Rewriter(platform, chooser, pick, plans)
    rewritten = jax.make_jaxpr(lambda *arrays: rewriter.run(written, arrays))(*written.in_avals)
    split = hoisting.split(rewritten, [] if one_run else program.weight_names)
    return Staged(program, written, rewriter, split, pieces)


def _rows_in_a_piece(program: Program, sizes: Mapping[str, int], axis: str, work: int) -> int:
    """A core that takes its own rows through the model keeps them in its cache, and waits for no other."""
    batch, guarded = sizes[axis], program.graph.guards
    weights = sum(
        argument.size for argument in program.abstract_arguments(sizes)[: len(program.weight_names)]
    )
    divisors = [
        rows for rows in range(1, batch // 2 + 1) if batch % rows == 0 and work * rows >= MIN_PIECE * batch
    ]
    fitting = [rows for rows in divisors if not guards.broken(guarded, {**sizes, axis: rows})]
    enough = (rows for rows in fitting if work * rows >= USES_OF_A_WEIGHT * weights * batch)
    return next(enough, fitting[-1] if fitting else batch)


def traced(closed: ClosedJaxpr, device: Any) -> Any:
    """Ready to be lowered for the device."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    arguments = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in closed.in_avals]
    return jax.jit(jaxpr_as_fun(closed), keep_unused=True).trace(*arguments)
