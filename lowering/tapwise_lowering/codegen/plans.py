"""From a convolution's or a product's shapes to the kernels that fit it. Their formulas come later."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tapwise_lowering.codegen import transforms
from tapwise_lowering.codegen.depthwise import Depthwise
from tapwise_lowering.codegen.direct import Direct
from tapwise_lowering.codegen.formula import Formula
from tapwise_lowering.codegen.gradient import Gradient
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.codegen.kernel import MAX_ELEMENTS, MAX_SCRATCH
from tapwise_lowering.codegen.patch import Axis
from tapwise_lowering.codegen.runs import ONE_TAP, Taps
from tapwise_lowering.codegen.tile import Panels
from tapwise_lowering.codegen.winograd import Winograd
from tapwise_lowering.codegen.winograd_gradient import WinogradGradient
from tapwise_lowering.kernels.convolution.layer import Layer, Role

DIRECT, DEPTHWISE, WINOGRAD = "direct", "depthwise", "winograd 4"
MAX_TAPS = 1 << 14
"""Places in a window, or outputs of a transposed convolution's stride. Each is a row of a table."""
_NOTHING = Formula(0, (), ())


class Plan(NamedTuple):
    kernel: Direct | Gradient
    cycles: float


def _plain(size: int) -> Axis:
    return Axis(size, size)


def _forward(
    size: int, count: int, window: int, stride: int, before: int, dilation: int
) -> tuple[Axis, Taps]:
    axis = Axis(size, count, window, stride, dilation if window > 1 else 1, -before)
    return axis, Taps(window, (tuple((n, n) for n in range(window)),))


def _transposed(
    size: int, count: int, window: int, stride: int, before: int, dilation: int
) -> tuple[Axis, Taps]:
    """Each of a stride's outputs meets only some of the filter's places, so no zero is multiplied."""
    reached = [[(slot + before - n * dilation, n) for n in range(window)] for slot in range(stride)]
    slots = [[(at // stride, n) for at, n in own if at % stride == 0] for own in reached]
    shifts = [shift for own in slots for shift, _ in own]
    first = min(shifts)
    step = math.gcd(*(shift - first for shift in shifts)) or 1
    axis = Axis(count, size, (max(shifts) - first) // step + 1, 1, step, first, stride)
    return axis, Taps(window, tuple(tuple(((shift - first) // step, n) for shift, n in own) for own in slots))


def _candidates(isa: InstructionSet, layer: Layer, role: Role) -> Iterator[tuple[str, Plan]]:
    befores = [before for before, _ in layer.padding]
    geometry = layer.sizes, layer.counts, layer.window, layer.strides, befores, layer.dilation
    pairs = [(_plain(layer.batch), ONE_TAP), *map(_transposed if role == Role.INPUT else _forward, *geometry)]
    if all(axis.is_plain for axis, _ in pairs):
        pairs = [(_plain(layer.pixels), ONE_TAP)]
    axes, taps = tuple(axis for axis, _ in pairs), tuple(each for _, each in pairs)
    lanewise = 1 < layer.groups == layer.channels == layer.outputs
    name, groups = (DEPTHWISE, 1) if lanewise else (DIRECT, layer.groups)
    takes_tiles = not lanewise and layer.window[-2:] == (3, 3) and max(layer.strides) == 1
    tiled = (*axes[:-2], *map(transforms.tiled, axes[-2:]))
    if role == Role.FILTER:
        yield (
            name,
            Plan(*Gradient(isa, 0, axes, layer.channels, layer.outputs, groups, lanewise=lanewise).planned()),
        )
        if takes_tiles and groups == 1 and layer.dilation[-2:] == (1, 1):
            yield WINOGRAD, Plan(*WinogradGradient(isa, 0, tiled, layer.channels, layer.outputs, 1).planned())
        return
    channels, columns = (
        (layer.outputs, layer.channels) if role == Role.INPUT else (layer.channels, layer.outputs)
    )
    panels = Panels(isa, groups, layer.taps * channels // layer.groups, columns // groups)
    kind = Depthwise if lanewise else Direct
    is_narrow = panels.columns <= isa.lanes // 2 and channels // layer.groups >= isa.lanes
    own = [panels, *[replace(panels, narrow=True)] * is_narrow]
    ways = (Plan(*kind(isa, 0, axes, taps, channels, each, (), _NOTHING).planned()) for each in own)
    yield name, min(ways, key=lambda plan: plan.cycles)
    if takes_tiles:
        yield WINOGRAD, Plan(*Winograd(isa, 0, tiled, taps, channels, panels, (), _NOTHING).planned())


def _fits(kernel: Direct | Gradient) -> bool:
    return kernel.scratch <= MAX_SCRATCH


@lru_cache(1024)
def of_convolution(isa: InstructionSet, layer: Layer, role: Role) -> dict[str, Plan]:
    """By strategy. Empty if the layer is beyond the kernels' limits."""
    largest = max(math.prod(layer.shape(each)) for each in Role)
    if largest > MAX_ELEMENTS or max(layer.taps, math.prod(layer.strides)) > MAX_TAPS:
        return {}
    return {name: plan for name, plan in _candidates(isa, layer, role) if _fits(plan.kernel)}


@lru_cache(1024)
def of_product(isa: InstructionSet, batch: int, rows: int, depth: int, columns: int) -> Direct | None:
    """[batch, rows, depth] × [batch, depth, columns]."""
    axes, panels = (_plain(batch), _plain(rows)), Panels(isa, 1, depth, columns)
    kernel, _ = Direct(isa, 0, axes, (ONE_TAP,) * 2, depth, panels, (), _NOTHING, batched=True).planned()
    return kernel if _fits(kernel) else None


@lru_cache(1024)
def of_transposed_product(isa: InstructionSet, batch: int, rows: int, depth: int, columns: int) -> Gradient:
    """[batch, depth, rows] × [batch, depth, columns]."""
    return Gradient(isa, 0, (_plain(batch), _plain(depth)), rows, columns, 1, batched=True).planned()[0]
