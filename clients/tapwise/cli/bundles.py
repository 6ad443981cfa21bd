"""The commands that make, show and run a bundle on this machine."""

from pathlib import Path
from typing import Annotated

import typer

from tapwise.cli.options import AsJson, BundlePath
from tapwise.cli.stages import stages


def export(
    source: Annotated[
        str, typer.Argument(help="file.py:factory, package.module:factory, file.pt2 or hf:ORG/NAME.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where the bundle goes.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=SHAPE", help="A float32 input. A named axis is dynamic."),
    ] = None,
    formats: Annotated[
        str, typer.Option(envvar="TAPWISE_FORMATS", help="Files for other runtimes.")
    ] = "onnx,stablehlo",
    tolerance: Annotated[
        float | None,
        typer.Option(envvar="TAPWISE_TOLERANCE", help="Accept this error, not each dtype's own."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing bundle.")] = False,
    as_json: AsJson = False,
) -> None:
    """Export a model to a bundle, and compare it with the source.

    Example: tapwise export model.py:build -o unet --input x=batch:2,3,height:64,width:64
    """
    from tapwise import library
    from tapwise.cli import arguments, report
    from tapwise_export.pipeline import check_request

    sample, dynamic = arguments.sample_inputs(inputs or [])
    wanted = [name.strip().lower() for name in formats.split(",") if name.strip()]
    check_request(output, wanted, force, tolerance)
    with stages("Loading the model") as progress:
        from tapwise_export.sources.pytorch import loading

        model = loading.load_model(source)
        args, kwargs = loading.call_by_name(model, sample)
        bundle = library.export(
            model,
            args,
            output,
            kwargs=kwargs,
            dynamic=dynamic,
            formats=wanted,
            force=force,
            tolerance=tolerance,
            progress=progress,
        )
    report.show(bundle, as_json)


def inspect(path: BundlePath, as_json: AsJson = False) -> None:
    """Show a bundle's signature, guards and weights, and how closely each format was verified."""
    from tapwise import library
    from tapwise.cli import report

    report.show(library.load(path), as_json)


def run(
    path: BundlePath,
    inputs: Annotated[
        list[str], typer.Option("--input", metavar="NAME=FILE.npy", help="One for each input.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.npz", help="Where the outputs go.")],
    as_json: AsJson = False,
) -> None:
    """Run a bundle on this machine.

    Example: tapwise run unet --input x=x.npy -o out.npz
    """
    from tapwise import library
    from tapwise.cli import arguments, array_files, report

    files = arguments.named(inputs, "x=x.npy")
    results = library.load(path).run(
        {name: array_files.read(Path(file).expanduser()) for name, file in files.items()}
    )
    array_files.write(output, results)
    report.show_results(output, results, as_json)


def demo() -> None:
    """Export a small U-Net, serve it, call it over HTTP and compare the answer with PyTorch's."""
    from tapwise.demo.walkthrough import walk_through

    walk_through(typer.echo)
