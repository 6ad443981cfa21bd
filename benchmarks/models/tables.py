"""The results, as Markdown."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.models.contenders import COMPILED, EAGER, ONNX_RUNTIME, OPENVINO, TAPWISE

TUNED = (
    *("U-Net", "ResNet-50", "SegFormer-B0", "DINOv2-small", "EDSR", "SegResNet"),
    *("EfficientNet-B0", "ConvNeXt-T", "DenseNet-121", "DeepLabV3", "Swin-T", "DynUNet", "RegNet-Y"),
)
HELD_OUT = ("MobileNetV2", "GLPN", "Attention U-Net")
"""Never profile these, and change no kernel for them: they stand for the models of users."""
MODELS = (*TUNED, *HELD_OUT)
"""The names in `suite`, which is not imported here since it needs torch."""
RIVALS = {"inference": (ONNX_RUNTIME, OPENVINO, COMPILED), "training": (EAGER, COMPILED)}
"""Tapwise's speed is stated over that of the fastest of these, and its memory over that of the first."""


class Figures(NamedTuple):
    seconds: float
    compile_seconds: float
    added_bytes: int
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
        rival = self.figures.get(RIVALS[self.mode][0])
        return self.figures[TAPWISE].added_bytes / rival.added_bytes if rival else None


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}×"


def _cell(figures: Figures | None) -> str:
    if figures is None:
        return "not run"
    milliseconds = f"{figures.seconds * 1e3:,.{int(figures.seconds < 0.1)}f}"
    compiling = f"{figures.compile_seconds:.{int(figures.compile_seconds < 10)}f}"
    return f"{milliseconds} / {compiling} / {figures.added_bytes >> 20:,}"


def lines(rows: Sequence[Row]) -> Iterator[str]:
    """Of one mode."""
    names = list(dict.fromkeys(name for row in rows for name in row.figures))
    yield f"| {rows[0].mode.capitalize()}: ms / s to compile / MiB | {' | '.join(names)} | Speed | Memory |"
    yield "|---" * (len(names) + 3) + "|"
    for row in rows:
        cells = [*(_cell(row.figures.get(name)) for name in names), _ratio(row.speed), _ratio(row.memory)]
        yield f"| {row.model}, batch {row.batch} | {' | '.join(cells)} |"
    for label, group in (("all", MODELS), ("held out", HELD_OUT)):
        if own := [row for row in rows if row.model in group]:
            columns = [row.speed for row in own if row.speed], [row.memory for row in own if row.memory]
            means = (_ratio(statistics.geometric_mean(column) if column else None) for column in columns)
            yield f"| Geometric mean, {label} |{' |' * len(names)} {' | '.join(means)} |"
    worst = {name: max(row.figures[name].error for row in rows if name in row.figures) for name in names}
    yield "\nThe largest errors: " + ", ".join(f"{name} {error:.0e}" for name, error in worst.items()) + "\n"
