"""`tapwise bench`."""

from dataclasses import asdict
from typing import Annotated

import typer

from tapwise.cli import options, tables
from tapwise.cli.stages import stages


def bench(
    context: typer.Context,
    path: options.BundlePath,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", metavar="SHAPE", help="Sizes to time, such as batch=8. Default: the sample's."
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="How long to time each engine at each shape.")
    ] = 2,
    json: options.AsJson = False,
) -> None:
    """Time a bundle on this machine's CPU.

    It runs in XLA and in ONNX Runtime, and the two results are compared.

    Example: tapwise bench unet --shape x=1,3,512,512
    """
    from tapwise import library
    from tapwise_export.compiler.shapes import resolve
    from tapwise_export.reference.comparison import describe
    from tapwise_export.runtime import timing

    bundle, found = library.load(path), []
    with stages("Timing") as show:
        for sizes in resolve(bundle.graph, bundle.sample_sizes, shapes or []):
            show(f"Timing {describe(sizes)}")
            found += [(sizes, each) for each in timing.measure(bundle, bundle.run, sizes, seconds)]
    if (onnx := bundle.manifest.formats["onnx"]).state != "verified":
        typer.echo(f"ONNX Runtime is not timed. The ONNX file is {onnx.state}: {onnx.reason}", err=True)
    rows = (
        (
            describe(sizes) or "fixed",
            each.engine,
            *(f"{time * 1e3:,.2f} ms" for time in (each.median_seconds, each.best_seconds)),
            each.runs,
            f"{each.first_seconds:.2f} s",
            None if each.error is None else f"{each.error:.1e}",
        )
        for sizes, each in found
    )
    table = tables.table(("SIZES", "ENGINE", "MEDIAN", "BEST", "RUNS", "FIRST RUN", "DIFFERENCE"), rows)
    options.say(context, [{"sizes": sizes, **asdict(each)} for sizes, each in found], table)
