"""A traced function as nodes. Each rule says one primitive in the few ops that kernels know, or declines."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import accumulate, groupby
from typing import Any, cast

import numpy as np
from jax import lax
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Literal

from tapwise_lowering import compat
from tapwise_lowering.codegen.formula import CONSTANT
from tapwise_lowering.codegen.functions import FMA, OF_BOOLS, OF_FLOATS, REDUCTIONS, SELDOM
from tapwise_lowering.codegen.kernel import MAX_ELEMENTS
from tapwise_lowering.ir.dtypes import FLOAT32
from tapwise_lowering.kernels.taps.axis_map import Pass
from tapwise_lowering.kernels.taps.fixed_point import FixedPoint
from tapwise_lowering.kernels.taps.lower import tables_of
from tapwise_lowering.kernels.taps.primitive import apply_taps
from tapwise_lowering.kernels.taps.table import Table
from tapwise_lowering.passes.equations import needed
from tapwise_lowering.passes.fusion import nodes
from tapwise_lowering.passes.fusion.nodes import (
    CHOOSE,
    OPAQUE,
    Choice,
    Extents,
    Node,
    Shape,
    arithmetic,
    broadcast,
    reshape,
    take,
)

LEFT_TO_XLA = "left_to_xla"
"""The name of a scope whose ops stay as they are."""
MAX_ROW = 1 << 14
"""Of a reduction along one row, which is one task with one running total."""
MAX_TAPS, MAX_FUSED_TAPS = 32, 8
"""Of a resize along one axis, and over all the axes that share one loop."""
MIN_CHANNELS = 4
MAX_MARGINS = 8
"""Of a pad along the vectors' own axis, on both sides together."""
MAX_STACKED = 3
"""Parts of a concatenation of rows. Each is read for every row."""

Rule = Callable[..., Node | list[Node] | None]
"""From the operands and the parameters."""
RULES: dict[str, Rule] = {}


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


@dataclass
class Graph:
    rules: dict[str, Rule]
    constants: list[Node] = field(default_factory=list)
    """What the functions close over."""
    effects: list[Node] = field(default_factory=list)
    """Of the ops that must run although no result needs them."""

    def add(self, closed: ClosedJaxpr, arguments: Sequence[Node]) -> list[Node]:
        """Gives the function's results."""
        jaxpr, constants = closed.jaxpr, [nodes.given(x, not isinstance(x, Tracer)) for x in closed.consts]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
        self.constants += constants

        def read(atom: Any) -> Node:
            if not isinstance(atom, Literal):
                return known[atom]
            value = np.asarray(atom.val, cast(Any, atom.aval).dtype)
            return nodes.given(value, static=True) if value.ndim else nodes.constant(value, value.dtype)

        for equation in needed(jaxpr.eqns, jaxpr.outvars):
            operands, callee = [*map(read, equation.invars)], compat.callee(equation)
            if callee is None or LEFT_TO_XLA in compat.scope_of(equation):
                results = _translate(equation, operands, self.rules)
            else:
                results = self.add(callee, operands)
            known.update(zip(equation.outvars, results, strict=True))
            self.effects += results if equation.effects else []
        return [*map(read, jaxpr.outvars)]


def _translate(equation: Any, operands: list[Node], rules: dict[str, Rule]) -> list[Node]:
    """A node for each of its results."""
    name, scope = equation.primitive.name, compat.scope_of(equation)
    avals = [var.aval for var in (*equation.invars, *equation.outvars)]
    made: Node | list[Node] | None = None
    if name == "convert_element_type" and operands[0].op == CONSTANT and avals[1].dtype == FLOAT32:
        made = nodes.constant(operands[0].array.real, FLOAT32)
    elif LEFT_TO_XLA not in scope and all(map(_is_supported, avals)):
        if name in (OF_BOOLS if avals[0].dtype == np.bool_ else OF_FLOATS) or (name, len(operands)) == (
            "select_n",
            3,
        ):
            shape = avals[-1].shape
            made = Node(
                name,
                shape,
                avals[-1].dtype,
                [broadcast(x, shape) for x in operands],
                None,
                _binder(equation),
                operands,
            )
        elif name in rules:
            made = rules[name](*operands, **equation.params)
    if made is None:
        whole = Node(OPAQUE, (), None, operands, plain=_binder(equation), scope=scope, static=True)
        return [
            Node(OPAQUE, getattr(aval, "shape", ()), getattr(aval, "dtype", None), [whole], n)
            for n, aval in enumerate(avals[len(operands) :])
        ]
    for node in (results := made if isinstance(made, list) else [made]):
        node.scope = node.scope or scope
    return results


def _binder(equation: Any) -> Callable[..., Any]:
    return lambda *arrays: compat.bind(equation.primitive, arrays, equation.params)


def _is_supported(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in (FLOAT32, np.bool_) and 0 < aval.size <= MAX_ELEMENTS


rule("stop_gradient", "copy")(lambda x: x)
rule("transpose")(nodes.transpose)
rule("squeeze")(lambda x, dimensions: reshape(x, [n for a, n in enumerate(x.shape) if a not in dimensions]))
rule("reshape")(lambda x, new_sizes, dimensions, **_: None if dimensions else reshape(x, new_sizes))


@rule("convert_element_type")
def _convert(x: Node, *, new_dtype: Any, **_: Any) -> Node | None:
    if x.dtype == new_dtype:
        return x
    values = (broadcast(nodes.constant(value, FLOAT32), x.shape) for value in (0, 1))
    return Node("select_n", x.shape, FLOAT32, [x, *values], plain=lax.select_n) if x.is_bool else None


@rule("integer_pow")
def _power(x: Node, *, y: int) -> Node | None:
    if not 0 < abs(y) <= 4:
        return None
    power = reduce(partial(arithmetic, "mul"), [x] * abs(y))
    return power if y > 0 else arithmetic("div", nodes.constant(1, FLOAT32), power)


@rule("broadcast_in_dim")
def _broadcast(x: Node, *, shape: Shape, broadcast_dimensions: Shape, **_: Any) -> Node:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return broadcast(reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@rule("slice")
def _slice(x: Node, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Node:
    for axis, bounds in enumerate(
        zip(start_indices, limit_indices, strides or [1] * len(x.shape), strict=True)
    ):
        x = take(x, axis, range(*bounds))
    return x


@rule("rev")
def _reverse(x: Node, *, dimensions: Shape) -> Node:
    return reduce(lambda y, axis: take(y, axis, range(x.shape[axis])[::-1]), dimensions, x)


@rule("split")
def _split(x: Node, *, sizes: Shape, axis: int) -> list[Node]:
    return [
        take(x, axis, range(end - size, end))
        for size, end in zip(sizes, accumulate(map(int, sizes)), strict=True)
    ]


def _choose(
    axis: int, which: Any, options: Sequence[Node], plain: Callable[..., Any], inputs: Sequence[Node]
) -> Node:
    return Node(CHOOSE, options[0].shape, options[0].dtype, options, Choice(axis, which), plain, inputs)


@rule("concatenate")
def _concatenate(*given: Node, dimension: int) -> Node | None:
    def is_joined(x: Node) -> bool:
        return x.op == CHOOSE and getattr(x.plain, "keywords", {}).get("dimension") == dimension

    parts = [part for x in given for part in (x.inputs if is_joined(x) else [x])]
    sizes = [part.shape[dimension] for part in parts]
    if len(parts) > MAX_STACKED and math.prod(parts[0].shape[dimension + 1 :]) > 1:
        return None
    places, starts = np.arange(sum(sizes)), accumulate(sizes, initial=0)
    options = [
        take(x, dimension, (places - at).clip(0, n - 1))
        for x, n, at in zip(parts, sizes, starts, strict=False)
    ]
    which = np.repeat(np.arange(len(parts)), sizes)
    return _choose(dimension, which, options, partial(_joined, dimension=dimension), parts)


def _joined(*arrays: Any, dimension: int) -> Any:
    return lax.concatenate(arrays, dimension)


@rule("pad")
def _pad(x: Node, value: Node, *, padding_config: Sequence[tuple[int, int, int]]) -> Node | None:
    for axis, (before, after, between) in enumerate(padding_config):
        if (before, after, between) == (0, 0, 0):
            continue
        size, own = x.shape[axis], [(0, 0, 0)] * len(x.shape)
        if (total := (size - 1) * (between + 1) + 1 + before + after) <= 0:
            return None
        own[axis] = before, after, between
        at, gap = np.divmod(np.arange(total) - before, between + 1)
        moved = take(x, axis, at.clip(0, size - 1))
        is_filled = ((gap > 0) | (at < 0) | (at >= size)).astype(int)
        options = [moved, broadcast(value, moved.shape)]
        x = _choose(axis, is_filled, options, partial(lax.pad, padding_config=own), [x, value])
    return x


def zero_margins(x: Node) -> tuple[int, int] | None:
    """If it only puts zeros before and after its input, along one axis: how many."""
    if x.op != CHOOSE or not (config := getattr(x.plain, "keywords", {}).get("padding_config")):
        return None
    (before, after, between), value = config[x.detail.axis], x.inputs[1]
    is_zero = value.op == CONSTANT and value.array == 0
    return (before, after) if is_zero and not between and min(before, after) >= 0 else None


def reads_through(x: Any, passes: Sequence[Pass], transposed: bool) -> bool:
    """Whether kernels can take this resize or pad: most must leave the last axis to their vectors."""
    if not _is_supported(x) or x.dtype != FLOAT32 or isinstance(passes[0].map, FixedPoint):
        return False
    return _fits(x.shape, tables_of(len(x.shape), passes, transposed))


def _fits(shape: Shape, tables: Sequence[tuple[int, Table]]) -> bool:
    def fits(axis: int, table: Table) -> bool:
        channels = math.prod(shape[axis + 1 :])
        is_short = table.out_size > 0 and table.width <= MAX_TAPS and not table.runs
        is_copy = channels == 1 and _copies_by_vectors(table)
        return _averages(table) or is_copy or (channels >= MIN_CHANNELS and is_short)

    return all(fits(*each) for each in tables)


def _copies_by_vectors(table: Table) -> bool:
    """Whether it is a pad with narrow margins, or repeats each sample a few times."""
    if not table.copies or table.out_size <= 4 * MAX_MARGINS:
        return False
    index, samples = table.index[:, 0], np.arange(table.in_size)
    repeats = any(np.array_equal(index, samples.repeat(times)) for times in (2, 4))
    return repeats or bool((np.diff(index) != 1).sum() <= MAX_MARGINS)


def _mostly_copies(table: Table) -> bool:
    """Whether all but a few outputs are one input each, as in a pad's gradient."""
    sums = int(np.count_nonzero(table.used.sum(1) > 1))
    return 0 < 4 * sums <= table.out_size and bool((table.weight[table.used] == 1).all())


def _averages(table: Table) -> bool:
    """Whether it sums long, equal stretches, as a global pool does."""
    in_order = np.array_equal(table.index.ravel(), np.arange(table.in_size))
    return table.width > 4 and in_order and not table.runs and not np.ptp(table.weight)


def _taps(lanes: int, x: Node, *, passes: Sequence[Pass], transposed: bool) -> Node | None:
    tables = tables_of(len(x.shape), passes, transposed)
    if x.is_bool or not _fits(x.shape, tables):
        return None
    if pooled := {axis: table for axis, table in tables if _averages(table)}:
        split = [pooled[a].index.shape if a in pooled else (size, 1) for a, size in enumerate(x.shape)]
        stretches = reshape(x, [size for pair in split for size in pair])
        if not (sums := _reduce("reduce_sum", lanes, stretches, axes=tuple(range(1, 2 * len(split), 2)))):
            return None
        scale = math.prod(table.weight[0, 0] for table in pooled.values())
        x = arithmetic("mul", sums, nodes.constant(scale, FLOAT32))
        tables = [each for each in tables if each[0] not in pooled]
    # Many taps go an axis at a time, with the smallest results first.
    most = MAX_TAPS if all(_mostly_copies(table) for _, table in tables) else MAX_FUSED_TAPS
    is_long = math.prod(table.width for _, table in tables) > most
    by_size = sorted(tables, key=lambda each: each[1].out_size / each[1].in_size)
    for group in [[each] for each in by_size] if is_long else [tables]:
        y = _weighted_sum(x, group)
        if y.op not in nodes.VIEWS and y is not x:
            own = [one for one in passes if one.axis % len(x.shape) in dict(group)]
            y.plain, y.inputs = partial(apply_taps, passes=own, transposed=transposed), [x]
            y.is_kept = is_long and (group[0] is not by_size[-1] or group[0][1].width > MAX_FUSED_TAPS)
        x = y
    return x


def _weighted_sum(x: Node, tables: Sequence[tuple[int, Table]]) -> Node:
    if not tables:
        return x
    (axis, table), *others = tables
    # A weight of zero would make NaN of an inf. So a row's fillers share the weight of the tap they repeat.
    weight, used = table.weight.copy(), table.used.sum(1)
    for k in range(1, table.width):
        weight[used <= k, k - 1] /= 2
        weight[used <= k, k] = weight[used <= k, k - 1]

    def plus(total: Node | None, k: int) -> Node:
        y = _weighted_sum(take(x, axis, table.index[:, k]), others)
        if (weight[used > 0, k] == 1).all():
            return y if total is None else arithmetic("add", total, y)
        share = nodes.along(weight[:, k].astype(FLOAT32), axis, y.shape)
        return arithmetic("mul", y, share) if total is None else arithmetic(FMA, y, share, total)

    total = reduce(plus, range(1, table.width), plus(None, 0))
    if _mostly_copies(table):
        first = _weighted_sum(take(x, axis, table.index[:, 0]), others)
        options = [nodes.along(used > 1, axis, total.shape), first, total]
        total = Node(SELDOM, total.shape, FLOAT32, options, plain=lax.select_n)
    if used.all():
        return total
    options = [
        nodes.along(used > 0, axis, total.shape),
        broadcast(nodes.constant(0, FLOAT32), total.shape),
        total,
    ]
    return Node("select_n", total.shape, FLOAT32, options, plain=lax.select_n)


def _reduce(op: str, lanes: int, x: Node, *, axes: Shape, **_: Any) -> Node | None:
    """One stretch of neighbouring axes at a time, the innermost first."""
    if x.is_bool:
        return None
    result = [size for axis, size in enumerate(x.shape) if axis not in axes]
    long = [(axis in axes, size) for axis, size in enumerate(x.shape) if size > 1]
    inner = 1
    for is_reduced, stretch in groupby(reversed(long), key=lambda each: each[0]):
        size = math.prod(size for _, size in stretch)
        if not is_reduced:
            inner *= size
            continue
        # Narrow rows share a vector, and one long row is taken as many.
        fold = lanes // inner if inner > 1 and lanes % inner == size % max(lanes // inner, 1) == 0 else 1
        if inner == 1 and size > MAX_ROW:
            fold = max(
                (n for n in range(1, MAX_ROW // 8) if size % n == 0), key=lambda n: (n % lanes == 0, n)
            )
            if fold < lanes:
                return None
        outer = x.size // (size * inner)
        for extents in (Extents(outer, size // fold, fold * inner), Extents(outer, fold, inner)):
            x = nodes.reduction(op, x, extents) if extents.reduced > 1 else x
    return reshape(x, result)


def rules(lanes: int) -> dict[str, Rule]:
    return RULES | {"taps": partial(_taps, lanes)} | {op: partial(_reduce, op, lanes) for op in REDUCTIONS}
