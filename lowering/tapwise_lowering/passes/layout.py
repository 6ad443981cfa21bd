"""Carries a transposition through the ops after it, so that channels stay last between convolutions.

A `View` is an array whose axes lie in another order than the model names them. Each rule here does its op
on the array as it lies. Any other op gets its operands put in order first.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, compress, pairwise
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from tapwise_lowering import compat
from tapwise_lowering.passes.equations import variables

Order = tuple[int, ...]


class View(NamedTuple):
    array: Any
    order: Order
    """The model's axis for each of the array's."""
    say: int = 0
    """Among an op's operands, the one with the most say keeps its order. A broadcast has none."""

    @classmethod
    def of(cls, array: Any, say: int = 0) -> "View":
        return cls(array, tuple(range(np.ndim(array))), say)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[self.place(axis)] for axis in range(len(self.order)))

    def place(self, axis: int) -> int:
        return self.order.index(axis)

    def arranged(self, order: Order | None = None) -> Any:
        """The array with its axes in that order, by default the model's."""
        order = order or tuple(range(len(self.order)))
        if order == self.order:
            return self.array
        if self.moves(order):
            return lax.transpose(self.array, [*map(self.place, order)])
        return lax.reshape(self.array, _reordered(self.shape, order))

    def moves(self, order: Order) -> bool:
        """Whether that order is another one in memory."""
        places = [self.place(axis) for axis in order if self.shape[axis] != 1]
        return places != sorted(places)


GIVEN, COMPUTED = 1, 2
"""The say of an argument, and of a convolution's or a product's result."""

Bind = Callable[..., Any]
"""Does the op on arrays, with any parameters replaced."""
Rule = Callable[..., Any]
"""From a `Bind`, the operands and the parameters to a view, or a list of them."""
RULES: dict[str, dict[str, Rule]] = {"cpu": {}, "cuda": {}}
"""By platform and primitive. A TPU's compiler chooses its own layouts."""

_NAMES = """
    abs add add_any and atan2 cbrt ceil clamp convert_element_type copy cos div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow
    reduce_precision rem round rsqrt select_n sign sin sqrt square stop_gradient sub tan tanh xor
"""
ELEMENTWISE = frozenset(_NAMES.split())


def _rule(*primitives: str, on: Sequence[str] = tuple(RULES)) -> Callable[[Rule], Rule]:
    """A rule replaces an earlier one on the platforms that it names."""

    def register(rule: Rule) -> Rule:
        for platform in on:
            RULES[platform].update(dict.fromkeys(primitives, rule))
        return rule

    return register


def leaving(jaxpr: Any, results: set[Any]) -> set[Any]:
    """The variables that only elementwise ops part from the `results`, which will be in the model's order."""
    found, staying = set(results), set[Any]()
    for equation in reversed(jaxpr.eqns):
        leaves = [var in found and var not in staying for var in equation.outvars]
        if (callee := compat.callee(equation)) is not None:
            inner = leaving(callee.jaxpr, variables(compress(callee.jaxpr.outvars, leaves)))
            found, passes = found | inner, [var in inner for var in callee.jaxpr.invars]
        elif equation.primitive.name in ELEMENTWISE and all(leaves):
            whole = {x for x in variables(equation.invars) if x.aval.shape == equation.outvars[0].aval.shape}
            passes = [len(whole) == 1] * len(equation.invars)  # another operand has an order of its own
        else:
            passes = [False] * len(equation.invars)
        found |= variables(compress(equation.invars, passes))
        staying |= variables(x for x, does in zip(equation.invars, passes, strict=True) if not does)
    return found - staying


def _leader(views: Sequence[View]) -> View:
    return max(views, key=lambda view: (len(view.order), math.prod(view.shape) * bool(view.say), view.say))


def _reordered(values: Sequence[Any], order: Order) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


def _without(view: View, axes: Sequence[int], array: Any) -> View:
    kept = [axis for axis in view.order if axis not in axes]
    return View(array, tuple(sorted(kept).index(axis) for axis in kept), view.say)


@_rule(*ELEMENTWISE)
def _elementwise(bind: Bind, *views: View, **_: Any) -> View:
    leader = _leader(views)
    array = bind(*(view.arranged(leader.order) if view.order else view.array for view in views))
    # Beside a broadcast, a few statistics say nothing about the order of the whole.
    return View(array, leader.order, leader.say if np.shape(leader.array) == np.shape(array) else 0)


@_rule("transpose")
def _transpose(_: Bind, x: View, *, permutation: Order) -> View:
    return x._replace(order=tuple(permutation.index(axis) for axis in x.order))


@_rule("broadcast_in_dim")
def _broadcast(bind: Bind, x: View, *, shape: Order, broadcast_dimensions: Order, **_: Any) -> View:
    old = iter(_reordered(broadcast_dimensions, x.order))
    order = tuple(next(old) if axis in broadcast_dimensions else axis for axis in range(len(shape)))
    array = bind(x.array, shape=_reordered(shape, order))
    return View(array, order, x.say if math.prod(shape) == math.prod(x.shape) else 0)


@_rule("reshape")
def _reshape(bind: Bind, x: View, *, new_sizes: Order, dimensions: Order | None, **_: Any) -> View:
    old_ends, new_ends = (list(accumulate(sizes, mul, initial=1)) for sizes in (x.shape, new_sizes))
    ends = sorted({*old_ends, *new_ends})
    if dimensions or not ends[0] or any(b % a for a, b in pairwise(ends)):
        return View.of(bind(x.arranged()), x.say)

    def factors(limits: Sequence[int], axis: int) -> range:
        """Both shapes are made of the same factors, which are numbered as the model has them."""
        return range(ends.index(limits[axis]), ends.index(limits[axis + 1]))

    lying = [factor for axis in x.order for factor in factors(old_ends, axis)]
    groups = [factors(new_ends, axis) for axis in range(len(new_sizes))]
    # Each new axis goes where its longest factor lies, and one of size 1 after the axis before it.
    places: list[int] = []
    for group in groups:
        longest = max(group, key=lambda factor: ends[factor + 1] // ends[factor], default=None)
        places.append((places[-1] if places else -1) if longest is None else lying.index(longest))
    order = tuple(sorted(range(len(groups)), key=places.__getitem__))
    wanted, array = [factor for axis in order for factor in groups[axis]], x.array
    if wanted != lying:
        array = lax.reshape(array, [ends[factor + 1] // ends[factor] for factor in lying])
        array = lax.transpose(array, [lying.index(factor) for factor in wanted])
    return x._replace(array=lax.reshape(array, _reordered(new_sizes, order)), order=order)


@_rule("squeeze")
def _squeeze(bind: Bind, x: View, *, dimensions: Order) -> View:
    return _without(x, dimensions, bind(x.array, dimensions=tuple(sorted(map(x.place, dimensions)))))


@_rule("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
def _reduce(bind: Bind, x: View, *, axes: Order, **_: Any) -> View:
    return _without(x, axes, bind(x.array, axes=tuple(sorted(map(x.place, axes)))))


@_rule("rev")
def _reverse(bind: Bind, x: View, *, dimensions: Order) -> View:
    return x._replace(array=bind(x.array, dimensions=tuple(map(x.place, dimensions))))


@_rule("slice")
def _slice(bind: Bind, x: View, **bounds: Order | None) -> View:
    return x._replace(array=bind(x.array, **{n: b and _reordered(b, x.order) for n, b in bounds.items()}))


@_rule("dynamic_update_slice")
def _update(bind: Bind, x: View, part: View, *starts: View) -> View:
    order = (leader := x if x.say else part).order
    array = bind(x.arranged(order), part.arranged(order), *(each.array for each in _reordered(starts, order)))
    return leader._replace(array=array)


@_rule("pad")
def _pad(bind: Bind, x: View, value: View, *, padding_config: Sequence[Any]) -> View:
    return x._replace(array=bind(x.array, value.array, padding_config=_reordered(padding_config, x.order)))


@_rule("concatenate")
def _concatenate(bind: Bind, *views: View, dimension: int) -> View:
    leader = _leader(views)
    joined = bind(*(v.arranged(leader.order) for v in views), dimension=leader.place(dimension))
    return View(joined, leader.order, leader.say)


@_rule("split")
def _split(bind: Bind, x: View, *, axis: int, **_: Any) -> list[View]:
    return [x._replace(array=part) for part in bind(x.array, axis=x.place(axis))]


def moved(x: View, passes: Sequence[Any]) -> tuple[Any, ...]:
    """The passes of a resize or a pad, for the array as it lies."""
    rank = len(x.order)
    return tuple(one._replace(axis=x.place(one.axis % rank) - rank) for one in passes)


@_rule("taps")
def _taps(bind: Bind, x: View, *, passes: Sequence[Any], **_: Any) -> View:
    return x._replace(array=bind(x.array, passes=moved(x, passes)))


class _Matrices(NamedTuple):
    """An operand of a product, as [*batch, rows, columns]."""

    array: Any
    free: Order
    """The model's axes that are neither summed nor shared, as they lie."""
    summed_first: bool


def _matrices(view: View, batch: Order, summed: Order) -> _Matrices:
    free = tuple(axis for axis in view.order if axis not in (*batch, *summed))
    innermost = next((axis for axis in reversed(view.order) if view.shape[axis] > 1), None)
    parts = [batch] * bool(batch) + ([summed, free] if innermost in free else [free, summed])
    order, sizes = sum(parts, ()), [math.prod(_reordered(view.shape, part)) for part in parts]
    return _Matrices(lax.reshape(view.arranged(order), sizes), free, innermost in free)


@_rule("dot_general", on=["cpu"])
def _product(bind: Bind, a: View, b: View, *, dimension_numbers: Any, **_: Any) -> View:
    """As one product of matrices, which lie as they are."""

    def as_in_a(pair: Sequence[Order]) -> tuple[Order, Order]:
        numbers = sorted(range(len(pair[0])), key=lambda number: a.place(pair[0][number]))
        return _reordered(pair[0], tuple(numbers)), _reordered(pair[1], tuple(numbers))

    summed, batch = map(as_in_a, dimension_numbers)
    left, right = (_matrices(*each) for each in zip((a, b), batch, summed, strict=True))
    named = [(0, axis) for axis in dimension_numbers[1][0]]
    named += [(side, axis) for side, each in enumerate((left, right)) for axis in sorted(each.free)]
    sides = [(0, left), (1, right)]
    # A first operand is fastest with its sum last.
    if left.summed_first and not right.summed_first:
        sides.reverse()
    shared = (0,) if batch[0] else ()
    numbers = tuple((len(shared) + (not each.summed_first),) for _, each in sides), (shared, shared)
    y = bind(*(each.array for _, each in sides), dimension_numbers=numbers)
    lying = [(0, axis) for axis in batch[0]] + [(side, axis) for side, each in sides for axis in each.free]
    y = lax.reshape(y, [(a, b)[side].shape[axis] for side, axis in lying])
    return View(y, tuple(map(named.index, lying)), COMPUTED)
