"""`tapwise predict`: a folder through a server's model, on its pool of workers."""

from pathlib import Path
from typing import Annotated

import typer

from tapwise.cli import datasets, jobs, options
from tapwise.http.routes import model_route
from tapwise_lowering.errors import InputError


def predict(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="NAME[@VERSION]")],
    output: jobs.OutputFolder,
    source: Annotated[Path | None, typer.Argument(metavar="[FOLDER]", help="Or a zip file.")] = None,
    dataset: Annotated[str | None, typer.Option(help="Instead, the id of an uploaded dataset.")] = None,
    prefix: Annotated[str | None, typer.Option(help="Instead, a folder of the server's store.")] = None,
    kind: Annotated[str | None, typer.Option("--format", help="Such as png, tiff or npy.")] = None,
    overlay: Annotated[bool, typer.Option("--overlay", help="Draw each result on its photo.")] = False,
    colormap: Annotated[bool, typer.Option("--colormap", help="Give each result in colours.")] = False,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or tpu. Default: the server's GPU, or cpu.")
    ] = None,
    url: options.Url = None,
    token: options.Token = None,
    json: options.AsJson = False,
) -> None:
    """Upload a folder, run a server's model over it on the pool, and download the results.

    Example: tapwise predict unet@production photos -o masks
    """
    from tapwise.http.jobs import Job
    from tapwise_export.media.formats import NO_PROCESSING

    if [source, dataset, prefix].count(None) != 2:
        raise InputError("give one of a folder, --dataset ID and --prefix FOLDER")
    source, output = source and source.expanduser(), output.expanduser()
    if source and not source.exists():
        raise InputError(f"there is no file or folder {source}")
    if output.is_file() or (source and output.resolve() == source.resolve()):
        raise InputError(f"the output must be another folder than the input, got {output}")
    remote = options.connect(context)
    if "formats" not in remote.call("GET", model_route(model))["parameters"]:  # before a long upload
        raise InputError(NO_PROCESSING)
    if source:
        dataset = datasets.upload_from(remote, source, output, with_texts=False)["id"]
    fields = {"dataset": dataset, "prefix": prefix, "format": kind, "device": device}
    job = Job.submit(
        remote, {"kind": "predict", "model": model, "overlay": overlay, "colormap": colormap, **fields}
    )
    typer.echo(
        f"Job {job.id} is queued. If this command is stopped, `tapwise jobs output {job.id}` takes it up.",
        err=True,
    )
    jobs.save_output(context, remote, job.id, output)
