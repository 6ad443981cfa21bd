"""The commands and their options. Each imports what it needs when it runs, so help is quick."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Export, compile and serve models with exact, fast resize and pad.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

BundlePath = Annotated[Path, typer.Argument(metavar="DIR", help="A bundle's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


@contextmanager
def _stages() -> Iterator[Callable[[str], None]]:
    """Shows the stage in hand on a terminal, and nothing when piped."""
    from rich.console import Console

    with Console(file=sys.stderr).status("Loading the model") as status:
        yield status.update


@app.command()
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
    with _stages() as progress:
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


@app.command()
def inspect(path: BundlePath, as_json: AsJson = False) -> None:
    """Show a bundle's signature, guards and weights, and how closely each format was verified."""
    from tapwise import library
    from tapwise.cli import report

    report.show(library.load(path), as_json)


@app.command()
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


@app.command()
def serve(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="[DIR]...", help="Served under their folders' names.")
    ] = None,
    host: Annotated[str, typer.Option(envvar="TAPWISE_HOST")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="TAPWISE_PORT", min=0, max=65535, help="0 takes a free one.")
    ] = 8000,
    max_body_mb: Annotated[
        int, typer.Option(envvar="TAPWISE_MAX_BODY_MB", min=1, help="Largest request, in MiB.")
    ] = 256,
) -> None:
    """Serve bundles over the Open Inference Protocol (KServe v2, Triton)."""
    from tapwise_server.process import Server

    server = Server(paths or [], host, port, max_body_mb)
    if not server.is_loopback:
        typer.echo(
            "warning: there is no authentication; anyone who reaches this address can use the models",
            err=True,
        )
    typer.echo(f"Serving {', '.join(model.name for model in server.models) or 'no model'} at {server.url}")
    server.run()


@app.command()
def demo() -> None:
    """Export a small U-Net, serve it, call it over HTTP and compare the answer with PyTorch's."""
    from tapwise.demo.walkthrough import walk_through

    walk_through(typer.echo)
