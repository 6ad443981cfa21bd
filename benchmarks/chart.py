"""Draws the README's chart from the inference table of docs/speed.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from benchmarks.models.contenders import ONNX_RUNTIME, OPENVINO, TAPWISE
from benchmarks.models.tables import HELD_OUT

DOCS = Path(__file__).parents[1] / "docs"
_COLOURS = {TAPWISE: "#0b6bcb", OPENVINO: "#8a94a0", ONNX_RUNTIME: "#c9ced4"}
_LEFT, _BASE, _GROUP, _BAR, _UNIT = 40, 215, 54, 14, 45
"""Pixels. A unit is the speed of ONNX Runtime."""


def speeds(page: str) -> dict[str, dict[str, float]]:
    """Of each contender over ONNX Runtime's, for each model at batch 1."""
    header, *rows = page[page.index("| Inference: ms") :].partition("\n\n")[0].splitlines()
    names, found = header.strip("| ").split(" | ")[1:-2], {}
    for row in rows:
        if model := re.match(r"\| (.+), batch 1 \|", row):
            times = [float(ms.replace(",", "")) for ms in re.findall(r"\| ([\d.,]+) /", row)]
            named = dict(zip(names, times, strict=True))
            found[model[1]] = {name: named[ONNX_RUNTIME] / named[name] for name in _COLOURS}
    return found


def svg(models: dict[str, dict[str, float]]) -> str:
    width = _LEFT + _GROUP * len(models) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} 300" font-family="sans-serif" '
        'font-size="12" fill="#24292f"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="18" font-weight="bold">Inference speed at batch 1 on 2 CPU cores</text>',
        f'<text x="{width - 10}" y="294" text-anchor="end">* held out of all tuning</text>',
    ]
    for level in range(5):
        y = _BASE - level * _UNIT
        parts.append(f'<path d="M{_LEFT} {y}H{width - 10}" stroke="#e4e7ea"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{level}×</text>')
    for place, (name, colour) in enumerate(_COLOURS.items()):
        x = width - 330 + 105 * place
        parts.append(f'<path d="M{x} 8h12v12h-12z" fill="{colour}"/><text x="{x + 17}" y="18">{name}</text>')
        for number, own in enumerate(models.values()):
            x, height = _LEFT + 6 + number * _GROUP + place * _BAR, round(own[name] * _UNIT)
            parts.append(f'<path d="M{x} {_BASE}h{_BAR - 1}v-{height}h-{_BAR - 1}z" fill="{colour}"/>')
    for number, model in enumerate(models):
        turned = f"translate({_LEFT + number * _GROUP + 34} {_BASE + 14}) rotate(-35)"
        parts.append(
            f'<text transform="{turned}" text-anchor="end">{model}{"*" * (model in HELD_OUT)}</text>'
        )
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(svg(speeds((DOCS / "speed.md").read_text("utf-8"))), "utf-8")
