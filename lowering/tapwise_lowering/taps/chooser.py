"""Chooses the order of a resize's or pad's passes, and a strategy for each."""

from collections.abc import Sequence
from typing import NamedTuple

from tapwise_lowering.dtypes import DType, is_float
from tapwise_lowering.taps.strategies import STRATEGIES
from tapwise_lowering.taps.table import Table


class Step(NamedTuple):
    axis: int
    table: Table
    strategy: str


def candidates(table: Table, dtype: DType) -> list[str]:
    return [n for n, s in STRATEGIES.items() if s.fits(table) and (is_float(dtype) or not s.floats_only)]


def choose(shape: Sequence[int], dtype: DType, axis: int, table: Table, platform: str) -> str:
    fitting = candidates(table, dtype)
    order = ("slices", "polyphase", "matrix") if axis == len(shape) - 1 else ("slices",)
    return next((name for name in order if name in fitting), "gather")


def plan(
    shape: Sequence[int], dtype: DType, tables: Sequence[tuple[int, Table]], platform: str
) -> list[Step]:
    return [Step(axis, table, choose(shape, dtype, axis, table, platform)) for axis, table in tables]
