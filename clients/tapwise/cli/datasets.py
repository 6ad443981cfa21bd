"""`tapwise datasets`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tapwise.cli import options, tables
from tapwise.cli.options import AsJson, Token, Url
from tapwise.cli.stages import transfer
from tapwise.http.routes import route

if TYPE_CHECKING:
    from tapwise.http.remote import Remote

app = typer.Typer(help="List, upload and delete a server's datasets.\n\nExample: tapwise datasets upload DIR")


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


def upload_from(remote: "Remote", path: Path, without: Path | None = None) -> Any:
    from tapwise.http import transfers

    with transfer(f"Uploading {path}") as progress:
        return transfers.upload_dataset(remote, path, progress, without)


def _show(context: typer.Context, found: Sequence[Mapping[str, Any]]) -> None:
    rows = ((d["id"], tables.size(d["size_bytes"]), tables.moment(d["created_at"]), _holds(d)) for d in found)
    options.say(context, found, tables.table(("ID", "SIZE", "UPLOADED", "HOLDS"), rows, "No datasets."))


def _holds(dataset: Mapping[str, Any]) -> str:
    columns = ", ".join(f"{name} {c['dtype']}{c['shape']}" for name, c in dataset["columns"].items())
    return columns or f"{dataset['files']} files"
