"""Goes through a traced function once more: in its best layout, and with a strategy for each kernel."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Literal

from tapwise_lowering import compat
from tapwise_lowering.codegen import host, plans
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.ir.dtypes import FLOAT32
from tapwise_lowering.kernels.convolution.layer import Layer, Role
from tapwise_lowering.kernels.convolution.primitive import XLA, convolution_p, convolve
from tapwise_lowering.kernels.taps import lower
from tapwise_lowering.kernels.taps.axis_map import Pass
from tapwise_lowering.kernels.taps.primitive import taps_p
from tapwise_lowering.options import Candidate, Options
from tapwise_lowering.passes import layout
from tapwise_lowering.passes.equations import needed, variables
from tapwise_lowering.passes.fusion.graph import LEFT_TO_XLA, reads_through
from tapwise_lowering.passes.layout import COMPUTED, GIVEN, View

GENERATED = "generated"
"""The strategy of a resize or a pad that a generated kernel reads through."""
MIN_GROWTH = 3
"""Of a map after its channels have moved. Less would not repay a second pass over it."""


def instruction_set(options: Options) -> InstructionSet | None:
    """Of the kernels that will be generated, if any."""
    return host.kernels().isa if options.on_cpu and not options.sharded else None


class Rewriter:
    """For one function, whose last arguments are the `gradients` that its backward pass starts from."""

    def __init__(self, options: Options, gradients: int) -> None:
        assert options.platform, "the passes are for one platform"
        self.options, self.platform, self._gradients = options, options.platform, gradients
        self.isa = instruction_set(options)
        self.strategies: dict[Any, str] = {}
        """The variable that each kernel gives → the kernel's strategy."""
        self.backward: set[Any] = set()
        """The variables that depend on the gradients."""
        self._leaving: set[Any] = set()

    def run(self, closed: ClosedJaxpr, arrays: Sequence[Array]) -> list[Array]:
        self.backward = set(closed.jaxpr.invars[len(arrays) - self._gradients :])
        for equation in closed.jaxpr.eqns:
            if not self.backward.isdisjoint(variables(equation.invars)):
                self.backward.update(equation.outvars)
        self._leaving = layout.leaving(closed.jaxpr, variables(closed.jaxpr.outvars))
        return [y.arranged() for y in self._run(closed, [View.of(x, GIVEN) for x in arrays])]

    def _run(self, closed: ClosedJaxpr, arguments: Sequence[View]) -> list[View]:
        jaxpr = closed.jaxpr
        given = [*(View.of(x, GIVEN) for x in closed.consts), *arguments]
        views = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> View:
            return View.of(atom.val) if isinstance(atom, Literal) else views[atom]

        for equation in needed(jaxpr.eqns, jaxpr.outvars):
            with jax.named_scope(own) if (own := compat.scope_of(equation)) else nullcontext():
                results = self._equation(equation, [*map(read, equation.invars)])
            views.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _equation(self, equation: Any, views: list[View]) -> list[View]:
        if (callee := compat.callee(equation)) is not None:
            return self._run(callee, views)
        primitive, bind = equation.primitive, partial(self._bind, equation)
        is_last = primitive is taps_p and self.isa and equation.outvars[0] in self._leaving
        if is_last and (y := _enlarged_in_order(bind, views[0], **equation.params)):
            return [y]
        if rule := layout.RULES.get(self.platform, {}).get(primitive.name):
            made = rule(bind, *views, **equation.params)
            return list(made) if primitive.multiple_results else [made]
        results = bind(*(view.arranged() for view in views))
        convolves = primitive in (convolution_p, lax.conv_general_dilated_p)
        say = COMPUTED if convolves else GIVEN * any(view.say for view in views)
        return [View.of(y, say) for y in (results if primitive.multiple_results else [results])]

    def _bind(self, equation: Any, *arrays: Array, **changed: Any) -> Any:
        primitive, params, pick = equation.primitive, equation.params | changed, self.options.pick
        if primitive is convolution_p:
            candidates = self._of_convolution(params["layer"], params["role"])
        elif primitive is taps_p:
            candidates = self._of_taps(*arrays, **params)
        else:
            if primitive is lax.pad_p and self.isa and equation.outvars[0].aval.dtype == FLOAT32:
                self.strategies[equation.outvars[0]] = GENERATED
            return compat.bind(primitive, arrays, params)
        kernel = (*params.values(), *((x.shape, x.dtype) for x in arrays))
        chosen = pick(kernel, candidates, arrays) if pick else candidates[0]
        self.strategies[equation.outvars[0]] = chosen.name
        return chosen.run(*arrays)

    def _of_convolution(self, layer: Layer, role: Role) -> list[Candidate]:
        fitting = plans.of_convolution(self.isa, layer, role) if self.isa else {}
        costs = {
            n: plan.cycles for n, plan in fitting.items() if self.options.fast_math or n != plans.WINOGRAD
        }
        return [
            Candidate(name, cost, partial(convolve, layer=layer, role=role, strategy=name))
            for name, cost in sorted((costs or {XLA: 1}).items(), key=lambda each: each[1])
        ]

    def _of_taps(self, x: Array, **params: Any) -> list[Candidate]:
        generated = [Candidate(GENERATED, 1, partial(taps_p.bind, **params))]
        if not (self.isa and reads_through(x, **params)):
            generated = []
        others = lower.candidates(
            x, **params, platform=self.platform, count=self.options.plans - len(generated)
        )
        return generated + [each._replace(run=jax.named_scope(LEFT_TO_XLA)(each.run)) for each in others]


def _enlarged_in_order(
    bind: layout.Bind, x: View, *, passes: Sequence[Pass], transposed: bool
) -> View | None:
    """A resize whose result is wanted in the model's order, as a segmenter's logits are.

    The channels move after the last axis is resized, while the map is still small. So each pass has whole
    vectors: the first along the channels, and the others along the rows.
    """
    rank, order = len(x.order), tuple(sorted(x.order))
    last, others = (
        [one for one in passes if (one.axis % rank == rank - 1) == is_it] for is_it in (True, False)
    )
    grows = math.prod(lower.result_shape(x.shape, others, transposed)) >= MIN_GROWTH * math.prod(x.shape)
    if not (
        last and grows and x.moves(order) and reads_through(x.array, layout.moved(x, passes), transposed)
    ):
        return None
    wide = x._replace(array=bind(x.array, passes=layout.moved(x, last)))
    return View.of(bind(wide.arranged(), passes=tuple(others)), x.say)
