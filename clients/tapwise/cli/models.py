"""`tapwise push` and `tapwise models`: a server's registry."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tapwise.cli import options, tables
from tapwise.cli.options import AsJson, Token, Url
from tapwise.cli.stages import transfer
from tapwise.http.routes import pinned_route, route, split, version_route
from tapwise_lowering.errors import InputError

app = typer.Typer(
    help="List, promote, alias, download and delete a server's models.\n\nExample: tapwise models show unet"
)
Reference = Annotated[str, typer.Argument(metavar="NAME[@VERSION]", help="VERSION is a number or an alias.")]


def push(
    context: typer.Context,
    path: Annotated[
        Path, typer.Argument(metavar="DIR", help="A bundle's folder, a zip of one, or an ONNX file.")
    ],
    name: Annotated[str | None, typer.Option(help="The model's name. Default: the folder's.")] = None,
    shapes: options.Shapes = None,
    target: Annotated[
        list[str] | None, typer.Option(help="Also compile for this, beside the server's own.")
    ] = None,
    parent: Annotated[
        str | None, typer.Option(metavar="VERSION", help="The version that it derives from.")
    ] = None,
    candidate: Annotated[
        bool,
        typer.Option(
            "--candidate", help="Leave the model's bare name as it is until you promote this version."
        ),
    ] = False,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=SHAPE", help="For an ONNX file: the sample's shape."),
    ] = None,
    engine: Annotated[str | None, typer.Option(help="For an ONNX file: xla or onnxruntime.")] = None,
    widen: Annotated[bool, typer.Option("--widen", help="For an ONNX file: float16 to float32.")] = False,
    processing: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For an ONNX file: as `export` takes it.")
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait until it is exported, compiled and loaded.")
    ] = False,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Make a bundle or an ONNX file the next version of a model on a server, and queue its compiles.

    Example: tapwise push unet --shape x=1,3,512,512 --wait
    """
    from tapwise.cli.jobs import wait_for
    from tapwise.http import readiness, transfers
    from tapwise_export.format import documents

    remote, path = options.connect(context), path.expanduser()
    document = documents.read(processing) if processing else None
    params = transfers.Push(shapes, target, parent, inputs, engine, widen, document, candidate).query()
    with transfer("Uploading") as progress:
        version = transfers.push(remote, path, name, params, progress)
    if version.get("kind") == "export":
        if not wait:
            options.say(
                context, version, f"Job {version['id']} exports it. `tapwise jobs follow` waits for it."
            )
            return
        version = transfers.exported(remote, wait_for(remote, version["id"])["result"])
    compiles = f" Compile jobs: {', '.join(version['jobs'])}" * bool(version["jobs"])
    status = " as a candidate" * version["candidate"]
    options.say(context, version, f"Pushed {version['name']}@{version['version']}{status}.{compiles}")
    sys.stdout.flush()
    if wait:
        for job in version["jobs"]:
            wait_for(remote, job)
        readiness.wait_until_ready(remote, version["name"], version["version"])


@app.callback(invoke_without_command=True)
def models(context: typer.Context, url: Url = None, token: Token = None, json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_models(context)


@app.command("list")
def list_models(context: typer.Context, url: Url = None, token: Token = None, json: AsJson = False) -> None:
    """Every model. This is the default."""
    found = list(options.connect(context).items(route("models")))
    rows = (
        (
            m["name"],
            " ".join(map(str, m["versions"])),
            " ".join(f"{alias}={number}" for alias, number in m["aliases"].items()),
            m["latest"],
            " ".join(map(str, m["candidates"])),
        )
        for m in found
    )
    header = ("NAME", "VERSIONS", "ALIASES", "LATEST", "CANDIDATES")
    options.say(context, found, tables.table(header, rows, "No models. Add one with `tapwise push`."))


@app.command()
def show(
    context: typer.Context, model: Reference, url: Url = None, token: Token = None, json: AsJson = False
) -> None:
    """A model's versions, or one of them, with their scores."""
    remote = options.connect(context)
    if "@" in model:
        _show(context, [remote.call("GET", version_route(model))])
    else:
        _show(context, list(remote.items(route("models", model, "versions"))))


@app.command()
def promote(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="NAME@VERSION", help="VERSION is a number or an alias.")],
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Make a model's bare name mean this version: a candidate, or an earlier one to roll back to.

    Example: tapwise models promote unet@3
    """
    remote = options.connect(context)
    version = remote.call("POST", pinned_route(model, "promote"))
    name = version["name"]
    before = remote.call("GET", route("models", name))["previous"].get("latest")
    undo = f" Before, it meant {name}@{before}." if before else ""
    options.say(context, version, f"{name} now means {name}@{version['version']}.{undo}")


@app.command()
def alias(
    context: typer.Context,
    model: Reference,
    alias: str,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Point an alias at a version, the latest by default.

    Example: tapwise models alias unet@3 production
    """
    name, version = split(model)
    path = route("models", name, "aliases", alias)
    _show(context, [options.connect(context).call("PUT", path, json={"version": version})])


@app.command()
def unalias(
    context: typer.Context, name: str, alias: str, url: Url = None, token: Token = None, json: AsJson = False
) -> None:
    """Remove an alias. Its version stays."""
    model = options.connect(context).call("DELETE", route("models", name, "aliases", alias))
    options.say(context, model, f"Removed the alias {name}@{alias}")


@app.command()
def download(
    context: typer.Context,
    model: Reference,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where the bundle goes.")],
    force: Annotated[bool, typer.Option("--force", help="Replace an existing bundle.")] = False,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Save a version as a bundle's folder."""
    from tapwise.http import transfers

    with transfer("Downloading") as progress:
        version = transfers.download(options.connect(context), model, output, force, progress)
    pinned = f"{version['name']}@{version['version']}"
    options.say(context, {**version, "path": str(output)}, f"Saved {pinned} as {output}")


@app.command()
def delete(
    context: typer.Context,
    model: Reference,
    everything: Annotated[
        bool, typer.Option("--all", help="Delete every version of NAME, and its aliases.")
    ] = False,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Delete a version. `collect` then frees its files."""
    if everything == ("@" in model):
        raise InputError(f"expected NAME@VERSION for one version, or NAME --all for every one; got {model}")
    done = options.connect(context).call(
        "DELETE", route("models", model) if everything else version_route(model)
    )
    name = done["name"]
    deleted = ", ".join(f"{name}@{number}" for number in done["deleted"])
    meaning = f"\n{name} means {name}@{done['latest']}." if done["latest"] else ""
    options.say(context, done, f"Deleted {deleted}{meaning}")


@app.command()
def collect(context: typer.Context, url: Url = None, token: Token = None, json: AsJson = False) -> None:
    """Remove the files and executables that no version needs."""
    freed = options.connect(context).call("POST", route("store", "collect"))
    options.say(
        context, freed, f"Removed {freed['files']} files of {tables.size(freed['size_bytes'])} in all"
    )


def _show(context: typer.Context, versions: Sequence[Mapping[str, Any]]) -> None:
    rows = (
        (
            f"{v['name']}@{v['version']}",
            " ".join(v["aliases"]),
            tables.size(v["size_bytes"]),
            tables.moment(v["created_at"]),
            v["parent"],
            v["job"],
            "latest" if v["latest"] else "candidate" if v["candidate"] else "",
        )
        for v in versions
    )
    header = ("VERSION", "ALIASES", "SIZE", "CREATED", "PARENT", "JOB", "STATUS")
    parts = (tables.table(header, rows, "No versions."), _scores(versions))
    options.say(context, versions, "\n\n".join(filter(None, parts)))


def _scores(versions: Sequence[Mapping[str, Any]]) -> str:
    rows = (
        (
            f"{version['name']}@{version['version']}",
            score["dataset"][:12],
            score["split"],
            score["kind"],
            score["samples"],
            "  ".join(f"{name} {value:.4f}" for name, value in score["metrics"].items() if value is not None),
        )
        for version in versions
        for score in version["scores"]
    )
    return tables.table(("VERSION", "DATASET", "SPLIT", "FROM", "SAMPLES", "SCORES"), rows)
