"""`tapwise datasets`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tapwise.cli import dataset_report, options, tables
from tapwise.cli.options import AsJson, Token, Url
from tapwise.cli.stages import transfer
from tapwise.http.routes import route
from tapwise_lowering.errors import InputError

if TYPE_CHECKING:
    from tapwise.http.remote import Remote

ID = re.compile(r"[0-9a-f]{64}")
app = typer.Typer(help="List, upload, show and delete datasets.\n\nExample: tapwise datasets show DIR")


@app.callback(invoke_without_command=True)
def default(context: typer.Context, url: Url = None, token: Token = None, json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_datasets(context)


@app.command("list")
def list_datasets(context: typer.Context, url: Url = None, token: Token = None, json: AsJson = False) -> None:
    """Every dataset. This is the default."""
    _show(context, list(options.connect(context).items(route("datasets"))))


@app.command()
def upload(
    context: typer.Context,
    path: Annotated[Path, typer.Argument(help="A folder, or a zip, npz or safetensors file.")],
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Upload a dataset, unless the server has it."""
    _show(context, [upload_from(options.connect(context), path.expanduser())])


@app.command()
def show(
    context: typer.Context,
    dataset: Annotated[
        str, typer.Argument(help="A local folder or file, or the id of a dataset on the server.")
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="PATTERN",
            help="The folder or pattern of the inputs, as in a job. Repeat it for each channel.",
        ),
    ] = None,
    label: Annotated[
        str | None,
        typer.Option(metavar="PATTERN", help="The folder or pattern of the labels, or a table's column."),
    ] = None,
    skip_unpaired: Annotated[
        bool, typer.Option("--skip-unpaired", help="Leave out the files that have no partner.")
    ] = False,
    task: Annotated[
        Literal["masks", "classes", "depth", "images"] | None,
        typer.Option(help="What the labels are. By default the files decide; in a job, the model does."),
    ] = None,
    masks: Annotated[int, typer.Option(min=1, help="How many masks of each split to read and count.")] = 500,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Show the pairs, splits and classes that a job would find. A local dataset needs no server.

    Example: tapwise datasets show VOCdevkit/VOC2012
    """
    if dataset.strip() and (path := Path(dataset).expanduser()).exists():
        from tapwise_server.datasets import contents, layouts, report, sources

        selection = layouts.Selection(tuple(inputs) if inputs else None, label, skip_unpaired=skip_unpaired)
        if (held := contents.of(path)).format == "files":
            with sources.opened(path) as files:
                found = asdict(report.of(held, files, selection, task, masks))
        else:
            found = asdict(report.Report(columns=held.columns))
    elif ID.fullmatch(dataset):
        query = {
            "input": inputs,
            "label": label,
            "skip_unpaired": skip_unpaired,
            "task": task,
            "masks": masks,
        }
        given = {name: value for name, value in query.items() if value}
        found = options.connect(context).call("GET", route("datasets", dataset, "layout"), params=given)
    else:
        raise InputError(f"there is no file or folder {dataset!r}, and it is no dataset's id")
    options.say(context, found, dataset_report.text(found))


@app.command()
def delete(
    context: typer.Context,
    dataset: Annotated[str, typer.Argument(metavar="ID")],
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Delete a dataset that no unfinished job uses."""
    deleted = options.connect(context).call("DELETE", route("datasets", dataset))
    options.say(context, deleted, f"Deleted {deleted['id']}")


def upload_from(remote: "Remote", path: Path, without: Path | None = None, with_texts: bool = True) -> Any:
    from tapwise.http import transfers

    with transfer(f"Uploading {path}") as progress:
        return transfers.upload_dataset(remote, path, progress, without, with_texts)


def _show(context: typer.Context, found: Sequence[Mapping[str, Any]]) -> None:
    rows = ((d["id"], tables.size(d["size_bytes"]), tables.moment(d["created_at"]), _holds(d)) for d in found)
    options.say(context, found, tables.table(("ID", "SIZE", "UPLOADED", "HOLDS"), rows, "No datasets."))


def _holds(dataset: Mapping[str, Any]) -> str:
    columns = ", ".join(f"{name} {c['dtype']}{c['shape']}" for name, c in dataset["columns"].items())
    return columns or f"{dataset['files']} files"
