"""What is printed of a bundle, and of the tensors that a run wrote."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tapwise.cli.tables import print_json
from tapwise_export.bundle import Bundle
from tapwise_export.compiler import strategies
from tapwise_export.format.storage import Arrays
from tapwise_export.media.processing import Input
from tapwise_export.reference.comparison import describe
from tapwise_lowering.ir.expressions import render

_CLASSES_SHOWN = 10


def show(
    bundle: Bundle, as_json: bool, seconds: Mapping[str, float] | None = None, with_strategies: bool = False
) -> None:
    """`seconds` has the time of each stage of the export that made the bundle."""
    taps = strategies.on_every_platform(bundle) if with_strategies else []
    if as_json:
        extra = {
            **({"resizes_and_pads": taps} if with_strategies else {}),
            "guards": [render(guard) for guard in bundle.graph.guards],
            "ops": Counter(n.op for n in bundle.graph.nodes),
            **({"seconds": {stage: round(time, 3) for stage, time in seconds.items()}} if seconds else {}),
        }
        print_json({"path": str(bundle.path), **bundle.manifest.to_json(), **extra})
    else:
        print("\n".join(_lines(bundle)))
        if taps:
            print("\nResizes and pads at the sample's shapes, and their strategies:")
            print("\n".join(line for tap in taps for line in _tap_lines(tap)))
        if seconds:
            print(f"\nExported in {sum(seconds.values()):.1f} s:")
            print("\n".join(f"  {time:6.1f} s  {stage}" for stage, time in seconds.items()))


def _lines(bundle: Bundle) -> Iterator[str]:
    manifest = bundle.manifest
    yield f"Bundle   {bundle.path}"
    for label, specs in (("Input", manifest.inputs), ("Output", manifest.outputs)):
        yield from (f"{label:<8} {spec.name}: {spec.describe()}" for spec in specs)
    yield from (f"Guard    {render(guard)}" for guard in bundle.graph.guards)
    if spec := bundle.processing_spec:
        yield f"Files    {_fit(spec.input)}; {spec.output.kind} as {', '.join(spec.formats)}"
    if names := (spec and spec.output.classes) or manifest.classes:
        more = f" and {len(names) - _CLASSES_SHOWN} more" * (len(names) > _CLASSES_SHOWN)
        yield f"Classes  {', '.join(names[:_CLASSES_SHOWN])}{more}"
    roles = ", ".join(
        f"{count} {role}" for role, count in Counter(w.role for w in manifest.weights.values()).items()
    )
    yield f"Weights  {roles or 'none'}; {sum(array.nbytes for array in bundle.weights.values()) / 1e6:.2f} MB"
    yield f"\nErrors against {manifest.sample_source}, relative to max(1, its largest value):"
    for name, status in manifest.formats.items():
        yield f"  {name:<24} {status.state}{': ' + status.reason if status.reason else ''}"
        for check in status.checks:
            where = f" at {describe(check.sizes)}" if check.sizes else ""
            yield f"  {'':<24}   {check.error:.1e} (tolerance {check.tolerance:g}){where}"
    for direction, reason in {file.direction: file.concrete_because for file in manifest.stablehlo}.items():
        if reason:
            yield f"The {direction} StableHLO files take the sample's shapes only: {reason}"


def _fit(options: Input) -> str:
    if options.fit in ("pad", "none"):
        return options.fit
    size = list(options.size or ())
    if options.fit == "resize" and options.keep_aspect:
        return f"resize in proportion towards {size}, to multiples of {options.keep_aspect}"
    if options.shorter_side:
        limit = f", or a longer side of {options.longer_side}" * bool(options.longer_side)
        return f"resize in proportion to a shorter side of {options.shorter_side}{limit}"
    return f"{options.fit} to {size}"


def _tap_lines(tap: Mapping[str, Any]) -> Iterator[str]:
    place = f" in {tap['module']}" if tap["module"] else ""
    yield f"  {tap['node']}{place}: {tap['shape']} → {tap['result']}"
    yield from (f"    {platform:<5} {strategy}" for platform, strategy in tap["strategies"].items())


def show_results(path: Path, results: Arrays, as_json: bool) -> None:
    if as_json:
        outputs = {name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in results.items()}
        print_json({"path": str(path), "outputs": outputs})
    else:
        print(
            f"Wrote {path}: " + ", ".join(f"{name} {a.dtype}{list(a.shape)}" for name, a in results.items())
        )
