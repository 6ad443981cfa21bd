"""A 3×3 filter's gradient by Winograd's tiles on the last two axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from tapwise_lowering.codegen.builder import Builder
from tapwise_lowering.codegen.formula import round_up
from tapwise_lowering.codegen.gradient import PATCHES, SUMS, Gradient
from tapwise_lowering.codegen.kernel import Task, ceil_div
from tapwise_lowering.codegen.patch import Axis, Block, Sizes, staging_cycles
from tapwise_lowering.codegen.transforms import POINTS, SIDE, AtPoints, FromPoints, point_pitch
from tapwise_lowering.codegen.values import Index


@dataclass(frozen=True)
class _Repair(Gradient):
    @property
    def is_hot(self) -> bool:
        return False


@dataclass(frozen=True)
class WinogradGradient(Gradient):
    """A task that meets a NaN or an inf, which would spread, is done directly."""

    @property
    def _widest(self) -> int:
        return 64

    def _deepest(self, width: int) -> int:
        return 2 * SUMS // (4 * self._taps * width)

    @property
    def _window(self) -> Sequence[int]:
        return [*super()._window[:-2], 3, 3]

    @property
    def _rows(self) -> int:
        """At one point."""
        return super()._rows // 9

    def _cycles(self, sizes: Sizes) -> tuple[Any, Any]:
        units, tiles = math.prod(sizes.units), math.prod([*sizes.extents[:-2], *sizes.units[-2:]])
        lanes = self.isa.lanes
        each = POINTS**2 * self._products(sizes.units) + staging_cycles(sizes, self.chunk, lanes)
        each = each + tiles * ceil_div(self.chunk, lanes) * 110 + units * self.width / lanes * 160
        held = POINTS**2 * (tiles * round_up(self.chunk, lanes) + units * self.width)
        return np.where((units == 1) | (held <= 2 * PATCHES), each, np.inf), each / 8

    @property
    def _last_cycles(self) -> float:
        return super()._last_cycles * 30

    @cached_property
    def _at_points(self) -> tuple[AtPoints, AtPoints]:
        return AtPoints(self.isa, self._patches[0], self.chunk), AtPoints(
            self.isa, self._patches[1], self.width
        )

    @property
    def _pitch(self) -> int:
        return point_pitch(round_up(self._rows, self._height) * self.width)

    @cached_property
    def _repair(self) -> Gradient:
        """With the same pixels in each task."""
        tiles = (Axis(a.size, a.outputs, 3, first=a.first, block=a.block * SIDE) for a in self.axes[-2:])
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        return replace(_Repair(**own), axes=(*self.axes[:-2], *tiles))

    @property
    def regions(self) -> dict[str, int]:
        inputs, cotangents = self._at_points
        return super().regions | {"a": inputs.size, "b": cotangents.size, "products": POINTS**2 * self._pitch}

    @property
    def scratch(self) -> int:
        return max(super().scratch, self._repair.scratch)

    @property
    def _cleared(self) -> Sequence[str]:
        """The patches too, or their unused lanes could hold what looks like a NaN."""
        return ["products", "inputs", "cotangents"]

    def _add_block(self, b: Builder, task: Task, block: Block, width: Index) -> None:
        scratch, sides = task.scratch, self._at_points
        for side, staged, name in zip(sides, ("inputs", "cotangents"), "ab", strict=True):
            side.transform(b, block, scratch[staged], scratch[name])
        runs = self._runs(b, task, block, sides)
        with b.loop(0, POINTS**2) as point:
            operands = [
                scratch[name] + point * side.point_pitch for side, name in zip(sides, "ab", strict=True)
            ]
            self._multiply(b, sides, operands, runs, width, scratch["products"] + point * self._pitch)

    def _finish(self, b: Builder, task: Task) -> None:
        size = self.chunk * self.width
        with b.loop(0, self._taps // 9) as plane:
            products, sums = (
                task.scratch["products"] + plane * size,
                task.scratch["sums"] + plane * (9 * size),
            )
            with b.when(b.call(FromPoints(self.isa, 3), products, self._pitch, size, sums, size) > 0):
                b.call(self._repair, *b.arguments)
                b.leave()
