"""What is printed of compiled executables."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tapwise.cli.tables import size


def show(reports: Sequence[Mapping[str, Any]]) -> None:
    for forward in reports:
        for report in filter(None, (forward, forward["backward"])):
            print("\n".join(_lines(report)), end="\n\n")


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    shapes = ", ".join(f"{name}={shape}" for name, shape in report["shapes"].items())
    yield f"{report['target']}, {report['direction']}, {shapes}, {report['precision']} precision"
    yield f"  Executable   {report['executable']} ({size(report['size_bytes'])})"
    how = (
        "without the device" + ", for fit and cost only" * report["target"].startswith("cuda")
        if report["cross_compiled"]
        else "on the device"
        + ", autotuned" * report.get("autotuned", False)
        + " and tuned" * report.get("tuned", False)
    )
    yield f"  Compiled     {how}, in {report['compile_seconds']:.1f} s{'; from the cache' * report['cached']}"
    if report["recompiled_because"]:
        yield f"               again, because {report['recompiled_because']}"
    figures = (
        ("Peak memory", "peak_memory_bytes", size),
        ("Work", "flops", lambda flops: f"{flops / 1e9:.4g} GFLOP"),
        ("Estimate", "estimated_seconds", lambda seconds: f"{seconds * 1e3:.3g} ms, NaN guards included"),
    )
    yield from (
        f"  {label:<12} {render(report[key])}" for label, key, render in figures if report[key] is not None
    )
    state = (
        "run and checked against"
        if report["checked"]
        else "run, not checked:"
        if report["ran"]
        else "not run:"
    )
    yield f"  Check        {state} {report['note']}"
    if report["error"] is not None:
        limit = "" if report["tolerance"] is None else f" (tolerance {report['tolerance']:g})"
        yield f"  Error        {report['error']:.1e}{limit}"
    if (pieces := report.get("pieces", 1)) > 1:
        yield f"  Batch        in {pieces} pieces, side by side"
    if kernels := report.get("kernels"):
        yield f"  Kernels      {kernels}"
    if fused := report.get("fused_attention"):
        yield f"  Attention    {fused} fused calls"
    if counts := Counter(each["strategy"] for each in report.get("convolutions", [])):
        yield "  Convolutions " + "; ".join(f"{count} × {name}" for name, count in counts.most_common())
    for number, choice in enumerate(report["strategies"]):
        name = choice["node"] + ", transposed" * choice["transposed"]
        label = "" if number else "Strategies"
        yield f"  {label:<12} {name}: {choice['shape']} → {choice['result']}: {choice['strategy']}"
