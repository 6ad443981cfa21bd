"""`tapwise run` and `tapwise infer`: files, folders or tensors through a model, here or on a server."""

import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tapwise.cli import options, tables
from tapwise.cli.devices import leased
from tapwise.cli.stages import counter
from tapwise_lowering.errors import InputError

if TYPE_CHECKING:
    from tapwise_export.media.folders import Sources, Summary

Source = Annotated[
    Path | None,
    typer.Argument(metavar="[FILE_OR_FOLDER]", help="A photo, a video, a scan, or a folder of them."),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME=PATH",
        help="One of the model's inputs: a file, a folder, or a tensor as .npy. Repeat it for each input.",
    ),
]
Output = Annotated[
    Path,
    typer.Option(
        "--output", "-o", metavar="PATH", help="The file or folder to write. Tensors go to an .npz file."
    ),
]
Format = Annotated[
    str | None, typer.Option("--format", help="The format of a folder's results, such as png, tiff or npy.")
]
Force = Annotated[bool, typer.Option("--force", help="Redo the files that already have a result.")]
Overlay = Annotated[bool, typer.Option("--overlay", help="Draw the result on the photo, with a legend.")]
Colormap = Annotated[
    bool, typer.Option("--colormap", help="Draw depth or classes in colours, without the photo.")
]


def run(
    context: typer.Context,
    path: options.BundlePath,
    output: Output,
    source: Source = None,
    inputs: Inputs = None,
    kind: Format = None,
    force: Force = False,
    overlay: Overlay = False,
    colormap: Colormap = False,
    max_pixels: Annotated[
        int | None,
        typer.Option(
            envvar="TAPWISE_MAX_PIXELS", min=1, help="Refuse a file with more pixels. Default: 160,000,000."
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="Where to run: cpu, cuda or tpu.")] = "cpu",
    device_memory: Annotated[
        float | None,
        typer.Option(min=0.001, max=1, help="The share of a GPU's memory to use. Default: what is free."),
    ] = None,
    precision: Annotated[str, typer.Option(help=options.PRECISIONS)] = "full",
    data_dir: options.DataDir = options.DEFAULT_DATA_DIR,
    as_json: options.AsJson = False,
) -> None:
    """Run a bundle on this machine.

    Examples: tapwise run unet photos -o masks --device cuda; tapwise run unet --input x=x.npy -o out.npz
    """
    from tapwise import library
    from tapwise_export.compiler import cache
    from tapwise_export.format.storage import private_folder
    from tapwise_export.hardware import targets
    from tapwise_export.media.formats import MAX_PIXELS

    platform, files = targets.platform_named(device), _files(source, inputs or [], output)
    opened = context.with_resource(leased(platform, "tapwise run", device_memory))
    # An accelerator's compile is slow, and its tuning decides the last bits of every result.
    folder = private_folder(data_dir) / cache.FOLDER if opened.card else None
    bundle = library.load_on(path, opened, precision, folder)
    predict = partial(bundle.predict_files, format=kind, force=force, max_pixels=max_pixels or MAX_PIXELS)
    if files:
        _predict(partial(predict, overlay=overlay, colormap=colormap), files, output, as_json)
    else:
        _tensors(bundle.run, inputs or [], output, as_json)


def infer(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="NAME[@VERSION]", help="VERSION is a number or an alias.")],
    output: Output,
    source: Source = None,
    inputs: Inputs = None,
    kind: Format = None,
    force: Force = False,
    overlay: Overlay = False,
    colormap: Colormap = False,
    url: options.Url = None,
    token: options.Token = None,
    as_json: options.AsJson = False,
) -> None:
    """Send files or tensors to a server's model.

    Example: tapwise infer unet@production photos -o masks
    """
    from tapwise.http.remote_model import RemoteModel

    remote_model = RemoteModel(options.connect(context), model)
    if files := _files(source, inputs or [], output):
        chosen: dict[str, Any] = {"format": kind, "force": force, "overlay": overlay, "colormap": colormap}
        _predict(partial(remote_model.predict_files, **chosen), files, output, as_json)
    else:
        _tensors(remote_model.run, inputs or [], output, as_json)


def _files(source: Path | None, inputs: list[str], output: Path) -> "Sources | None":
    """The files or folders to go through the model's processing, or None for tensors."""
    if bool(source) == bool(inputs):
        raise InputError("give either a file or a folder, or --input NAME=PATH for each input")
    # NAME=FILE.npy is a finished tensor, and must never be normalised again.
    if source or all(re.fullmatch(r"\s*[\w.]+\s*=.*\.npy\s*", each, re.IGNORECASE) for each in inputs):
        return source
    if output.suffix.lower() == ".npz":
        return None
    if len(inputs) > 1:
        from tapwise.cli import arguments  # it imports JAX

        return {name: Path(path) for name, path in arguments.named(inputs, "left=left.png").items()}
    return Path(inputs[0] if Path(inputs[0]).exists() else re.sub(r"^\s*\w+\s*=\s*", "", inputs[0]))


def _tensors(call: Callable[[Any], Any], inputs: list[str], output: Path, as_json: bool) -> None:
    from tapwise.cli import arguments, array_files, report

    files = arguments.named(inputs, "x=x.npy")
    results = call({name: array_files.read(Path(file).expanduser()) for name, file in files.items()})
    array_files.write(output, results)
    report.show_results(output, results, as_json)


def _predict(predict: Callable[..., "Summary"], source: "Sources", output: Path, as_json: bool) -> None:
    with counter("Files") as progress:
        summary = predict(source, output, progress=progress)
    if as_json:
        listed = {key: list(map(str, getattr(summary, key))) for key in ("written", "skipped", "ignored")}
        tables.print_json({**listed, "failed": {str(path): why for path, why in summary.failed.items()}})
    elif summary.written or summary.skipped:
        written = summary.written[0] if len(summary.written) == 1 else f"{len(summary.written)} files"
        notes = [f"Wrote {written}."]
        notes += [f"Skipped {len(summary.skipped)} already done; --force does them again."] * bool(
            summary.skipped
        )
        notes += [f"Ignored {len(summary.ignored)} of other kinds."] * bool(summary.ignored)
        print(*notes)
    for path, why in sorted(summary.failed.items()):
        print(f"error: {path}: {why}", file=sys.stderr)
    if summary.failed:
        raise typer.Exit(1)
