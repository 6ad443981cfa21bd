"""Resizes whose sizes and tap tables are arguments, so that one routine serves every photo."""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from tapwise_lowering.codegen.builder import Builder, Routine
from tapwise_lowering.codegen.values import F32, I8, I32, I64, Float, Int, Pointer


@dataclass(frozen=True)
class TapPass(Routine):
    """y[p, o, i] = Σ weight[o, k] · x[p, index[o, k], i], with 32-bit tables.

    The last axis is taken `lanes` values at a time, and has at least that many.
    """

    bits: int
    """Of x: 8 and 16 are unsigned integers, and 32 is float."""
    lanes: int
    fraction_bits: int
    """Of fixed-point weights, with which y is bytes. With 0, both are float."""
    planes: int = 1
    """That are taken together, and so read each tap once. x has at least that many."""

    parameters = (Pointer, Pointer, Pointer, Pointer, Int, Int, Int, Int, Int)

    def write(self, b: Builder) -> None:
        x, y, index, weight, planes, in_size, out_size, width, inner = b.arguments
        x, y = (
            x.of(F32 if self.bits == 32 else ir.IntType(self.bits)),
            y.of(I8 if self.fraction_bits else F32),
        )
        half = b.index((1 << self.fraction_bits) // 2).resized(I32)
        start = (half if self.fraction_bits else b.index(0).to_float()).splat(self.lanes)
        with (
            b.loop(0, planes, self.planes) as group,
            b.loop(0, out_size) as o,
            b.loop(0, inner, self.lanes) as step,
        ):
            # The last vector and the last planes move back to end with their axis.
            i, first = step.least(inner - self.lanes), group.least(planes - self.planes)
            totals: list[Any] = [b.variable(start) for _ in range(self.planes)]
            with b.loop(o * width, (o + 1) * width) as k:
                offset = (index.of(I32) + k).index() * inner + i
                share = (weight.of(I32) + k).ints() if self.fraction_bits else (weight + k).floats()
                for p, total in enumerate(totals):
                    at = x + (first + p) * in_size * inner + offset
                    total.value = self._added(total.value, at, share.splat(self.lanes))
            for p, total in enumerate(totals):
                done = total.value
                if self.fraction_bits:
                    done = (done >> self.fraction_bits).most(0).least(255).resized(I8)
                (y + (((first + p) * out_size + o) * inner + i)).store(done)

    def _added(self, total: Any, at: Pointer, share: Any) -> Any:
        if self.fraction_bits:
            return total + self._whole(at) * share
        return (at.floats(self.lanes) if self.bits == 32 else self._whole(at).to_float()).fma(share, total)

    def _whole(self, at: Pointer) -> Int:
        return at.ints(self.lanes).resized(I32, signed=False)


@dataclass(frozen=True)
class ResizedArgmax(Routine):
    """The first largest class of x[row, column, class] after a bilinear resize, which is never stored.

    The outputs between two rows and two columns of x make a cell, and each mixes the cell's four corners.
    So a class that another beats at all four wins nowhere in the cell, and most cells have one class left.

    An axis is its cells, as 32-bit (first output, input below, input above) with one more to end them, and
    each output's share of the input above. A row of y and the columns' shares have a vector to spare.
    """

    bits: int
    """Of an id."""

    parameters = (Pointer, Pointer, Int, Int, Pointer, Int, Pointer, Pointer, Int, Pointer, Int)

    def write(self, b: Builder) -> None:
        x, y, in_width, classes, rows, row_cells, down, columns, column_cells, across, stride = b.arguments
        y, left = y.of(ir.IntType(self.bits)), b.on_stack(I32, classes)
        with b.loop(0, row_cells) as i, b.loop(0, column_cells) as j:
            top, above, below, bottom = ((rows.of(I32) + (3 * i + k)).index() for k in range(4))
            start, before, after, stop = ((columns.of(I32) + (3 * j + k)).index() for k in range(4))
            corners = [x + (r * in_width + c) * classes for r in (above, below) for c in (before, after)]
            count = self._survivors(b, corners, classes, left)
            with b.when(count.equals(1)):
                only = left.ints().resized(y.element).splat(b.lanes)
                with b.loop(top, bottom) as row, b.loop(start, stop, b.lanes) as column:
                    (y + (row * stride + column)).store(only)
            with b.when(count > 1), b.loop(top, bottom) as row, b.loop(start, stop, b.lanes) as column:
                shares = (down + row).floats(), (across + column).floats(b.lanes)
                ids = self._winners(b, corners, left, count, *shares)
                (y + (row * stride + column)).store(ids.resized(y.element))

    def _survivors(self, b: Builder, corners: list[Pointer], classes: Int, left: Pointer) -> Int:
        """Lists the classes that the one with the largest sum does not beat everywhere, and counts them."""
        best, largest, count = (
            b.variable(b.index(0)),
            b.variable(b.vector(-float("inf")).lane(0)),
            b.variable(b.index(0)),
        )
        with b.loop(0, classes) as k:
            p, q, r, s = ((corner + k).floats() for corner in corners)
            with b.when((total := (p + q) + (r + s)) > largest.value):
                best.value, largest.value = k, total
        bars = [(corner + best.value).floats().splat(b.lanes) for corner in corners]
        with b.loop(0, classes, b.lanes) as first:
            t, u, v, w = (
                (c + first).floats(b.lanes, classes - first) >= bar
                for c, bar in zip(corners, bars, strict=True)
            )
            with b.when((t | u | v | w).any()), b.loop(first, (first + b.lanes).least(classes)) as k:
                t, u, v, w = ((c + k).floats() >= bar.lane(0) for c, bar in zip(corners, bars, strict=True))
                (left + count.value).store(k.resized(I32))
                count.value = (t | u | v | w).select(count.value + 1, count.value)
        return count.value

    def _winners(
        self, b: Builder, corners: list[Pointer], left: Pointer, count: Int, down: Float, across: Float
    ) -> Int:
        largest, ids = b.variable(b.vector(-float("inf"))), b.variable(b.vector(0).as_int())
        with b.loop(0, count) as number:
            k = (left + number).ints()
            p, q, r, s = ((corner + k.resized(I64)).floats() for corner in corners)
            before, after = (r - p).fma(down, p), (s - q).fma(down, q)
            value = across.fma((after - before).splat(b.lanes), before.splat(b.lanes))
            wins = value > largest.value
            ids.value, largest.value = (
                wins.select(k.splat(b.lanes), ids.value),
                wins.select(value, largest.value),
            )
        return ids.value
