"""The commands that make and show a bundle."""

from pathlib import Path
from typing import Annotated

import typer

from tapwise.cli.options import AsJson, BundlePath
from tapwise.cli.stages import stages


def export(
    source: Annotated[
        str,
        typer.Argument(help="file.py:factory, package.module:factory, file.pt2, file.onnx or hf:ORG/NAME."),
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
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,NAME",
            help="New classes, for an hf: model or for --weights with another head. The head is made afresh.",
        ),
    ] = None,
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
    shortcuts: Annotated[
        bool,
        typer.Option(help="Allow faster convolutions that round differently, if they pass verification."),
    ] = True,
    tolerance: Annotated[
        float | None,
        typer.Option(envvar="TAPWISE_TOLERANCE", help="Accept this error, not each dtype's own."),
    ] = None,
    engine: Annotated[
        str, typer.Option(help="xla, or onnxruntime for an ONNX file whose shapes depend on its data.")
    ] = "xla",
    widen: Annotated[bool, typer.Option("--widen", help="Turn an ONNX file's float16 into float32.")] = False,
    quick: Annotated[
        bool,
        typer.Option(
            "--quick", help="For inference: no StableHLO or training. Export again without it to add them."
        ),
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing bundle.")] = False,
    as_json: AsJson = False,
) -> None:
    """Export a model to a bundle, and compare it with the source.

    Example: tapwise export model.py:build -o unet --input x=batch:2,3,height:64,width:64
    """
    from tapwise import library
    from tapwise.cli import arguments, report
    from tapwise_export import pipeline
    from tapwise_export.sources.options import NamedInputs, Options

    declared = arguments.declared_inputs(inputs or [])
    with stages("Loading the model") as progress:
        options = Options(
            named=NamedInputs(declared.dtypes, sample and sample.expanduser()),
            shapes=declared.shapes,
            dynamic=declared.dynamic if declared.shapes else None,
            limits=declared.limits,
            weights=weights,
            weights_prefix=weights_prefix,
            trust_pickle=trust_pickle,
            classes=classes,
            processing=library.read_processing(processing),
            formats=[name.strip().lower() for name in formats.split(",") if name.strip()],
            engine=engine,
            widen=widen,
            quick=quick,
            force=force,
            tolerance=tolerance,
            fast_math=shortcuts,
            progress=progress,
        )
        bundle = pipeline.export(source, output.expanduser(), options)
    report.show(bundle, as_json, progress.seconds)
    if sample is not None:
        typer.echo(
            f"warning: the sample from {sample} travels with the bundle; whoever gets one gets both", err=True
        )


def inspect(path: BundlePath, as_json: AsJson = False) -> None:
    """Show a bundle's signature, how closely each format was verified, and its resizes and pads.

    Example: tapwise inspect unet
    """
    from tapwise import library
    from tapwise.cli import report

    report.show(library.load(path), as_json, with_strategies=True)


def demo() -> None:
    """Export a small U-Net, serve it, train it there, and compare each answer with PyTorch's."""
    from tapwise.demo.walkthrough import walk_through

    walk_through(typer.echo)
