"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tapwise.cli.tables import print_json

if TYPE_CHECKING:
    from tapwise.http.remote import Remote

BundlePath = Annotated[Path, typer.Argument(metavar="DIR", help="A bundle's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
DataDir = Annotated[
    Path,
    typer.Option(
        envvar="TAPWISE_DATA_DIR",
        metavar="DIR",
        help="The folder for the database, the stored files and the caches.",
    ),
]
DEFAULT_DATA_DIR = Path(".tapwise")
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="SHAPE",
        help="Sizes to compile for, such as x=1,3,512,512 or batch=8. Repeat it for more. "
        "Default: the sample's.",
    ),
]
PRECISIONS = "The precision of matrix products and convolutions: full (the default), tf32, bf16 or fp16."
Precision = Annotated[str | None, typer.Option(envvar="TAPWISE_PRECISION", help=PRECISIONS)]
Url = Annotated[
    str | None,
    typer.Option(envvar="TAPWISE_URL", help="The server's address. Default: http://127.0.0.1:8000."),
]
Token = Annotated[
    str | None, typer.Option(envvar="TAPWISE_TOKEN", help="An access token, if the server asks for one.")
]


def connect(context: typer.Context) -> "Remote":
    """The server that --url and --token name, before or after a subcommand."""
    from tapwise.http.remote import Remote

    def option(name: str) -> str | None:
        levels = [level for level in (context, context.parent) if level and level.params.get(name)]
        typed = [c for c in levels if getattr(c.get_parameter_source(name), "name", "") == "COMMANDLINE"]
        return next((str(level.params[name]) for level in typed + levels), None)

    return Remote(option("url"), option("token"))


def as_json(context: typer.Context) -> bool:
    return any(level.params.get("json") for level in (context, context.parent) if level)


def say(context: typer.Context, data: Any, text: str) -> None:
    if as_json(context):
        print_json(data)
    else:
        print(text)
