"""The commands that make and show a bundle."""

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
        typer.Option(
            "--input",
            metavar="NAME=SHAPE",
            help="[DTYPE:]SIZE,…; a dynamic axis is name:SIZE[:MIN..MAX][%MULTIPLE].",
        ),
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A safetensors, .pt or .ckpt file.")
    ] = None,
    weights_prefix: Annotated[
        str | None, typer.Option(help="Where in it the model is, if it holds several.")
    ] = None,
    trust_pickle: Annotated[
        bool, typer.Option("--trust-pickle", help="Let that file run code as it loads.")
    ] = False,
    sample: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Verify on this: .npy, .npz, safetensors or a picture."),
    ] = None,
    processing: Annotated[
        Path | None, typer.Option(metavar="FILE", help="How files become tensors and back, in YAML or JSON.")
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
    from tapwise_export import samples
    from tapwise_export.pipeline import check_request

    declared, steps = arguments.declared_inputs(inputs or []), library.read_processing(processing)
    wanted = [name.strip().lower() for name in formats.split(",") if name.strip()]
    check_request(output, wanted, force, tolerance)
    with stages("Loading the model") as progress:
        from tapwise_export.sources.pytorch import hub_processing, loading

        model = loading.load_model(source)
        if source.startswith("hf:"):
            shape = loading.first_shape(None, declared.sample, declared.dynamic)
            steps = hub_processing.completed(source, model, steps, *shape)
            declared = declared if inputs else arguments.declared_inputs(hub_processing.default_input(steps))
        arrays = declared.sample
        if sample is not None:
            arrays = samples.read(sample.expanduser(), arrays, loading.first_input(model), steps)
            samples.check_against(arrays, declared.sample, declared.dynamic)
        args, kwargs = loading.call_by_name(model, arrays)
        bundle = library.export(
            model,
            args,
            output,
            kwargs=kwargs,
            dynamic=declared.dynamic,
            limits=declared.limits,
            weights=weights,
            weights_prefix=weights_prefix,
            trust_pickle=trust_pickle,
            processing=steps,
            formats=wanted,
            force=force,
            tolerance=tolerance,
            progress=progress,
        )
    report.show(bundle, as_json)
    if sample is not None:
        typer.echo(
            f"warning: the sample from {sample} travels with the bundle; whoever gets one gets both", err=True
        )


def inspect(path: BundlePath, as_json: AsJson = False) -> None:
    """Show a bundle's signature, guards and weights, and how closely each format was verified."""
    from tapwise import library
    from tapwise.cli import report

    report.show(library.load(path), as_json)


def demo() -> None:
    """Export a small U-Net, serve it, call it over HTTP and compare the answer with PyTorch's."""
    from tapwise.demo.walkthrough import walk_through

    walk_through(typer.echo)
