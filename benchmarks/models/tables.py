"""The results, as Markdown."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.models.contenders import COMPILED, EAGER, ONNX_RUNTIME, TAPWISE

RIVALS = {"inference": (ONNX_RUNTIME, COMPILED), "training": (EAGER,)}
"""Tapwise's speed is stated over that of the faster of these."""


class Figures(NamedTuple):
    seconds: float
    compile_seconds: float
    peak_bytes: int
    error: float


class Row(NamedTuple):
    mode: str
    model: str
    batch: int
    figures: dict[str, Figures]

    @property
    def speed(self) -> float | None:
        rivals = [each.seconds for name, each in self.figures.items() if name in RIVALS[self.mode]]
        return min(rivals) / self.figures[TAPWISE].seconds if rivals else None

    @property
    def memory(self) -> float | None:
        peers = [each.peak_bytes for name, each in self.figures.items() if name != TAPWISE]
        return self.figures[TAPWISE].peak_bytes / min(peers) if peers else None


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}×"


def _cell(figures: Figures | None) -> str:
    if figures is None:
        return "not run"
    milliseconds = f"{figures.seconds * 1e3:,.{int(figures.seconds < 0.1)}f}"
    return f"{milliseconds} / {figures.compile_seconds:.0f} / {figures.peak_bytes >> 20:,}"


def lines(rows: Sequence[Row]) -> Iterator[str]:
    """Of one mode."""
    names = list(dict.fromkeys(name for row in rows for name in row.figures))
    yield f"| {rows[0].mode.capitalize()}: ms / s to compile / MiB | {' | '.join(names)} | Speed | Memory |"
    yield "|---" * (len(names) + 3) + "|"
    for row in rows:
        cells = [*(_cell(row.figures.get(name)) for name in names), _ratio(row.speed), _ratio(row.memory)]
        yield f"| {row.model}, batch {row.batch} | {' | '.join(cells)} |"
    columns = [row.speed for row in rows if row.speed], [row.memory for row in rows if row.memory]
    means = (_ratio(statistics.geometric_mean(column) if column else None) for column in columns)
    yield f"| Geometric mean |{' |' * len(names)} {' | '.join(means)} |"
    worst = {name: max(row.figures[name].error for row in rows if name in row.figures) for name in names}
    yield "\nThe largest errors: " + ", ".join(f"{name} {error:.0e}" for name, error in worst.items()) + "\n"
