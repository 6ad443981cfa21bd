"""`tapwise tokens`: in a server's database, or with --url through its API."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tapwise.cli import options, tables
from tapwise.cli.options import DEFAULT_DATA_DIR, AsJson, DataDir, Token
from tapwise.http.routes import route

if TYPE_CHECKING:
    from tapwise_server.store.tokens import Tokens

app = typer.Typer(
    help="Create, list and revoke access tokens.\n\nExample: tapwise tokens create site --scope infer",
    no_args_is_help=True,
)
Url = Annotated[
    str | None, typer.Option(envvar="TAPWISE_URL", help="A server to ask, in place of opening its database.")
]


@app.command()
def create(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="A name for the token. The server's log shows it.")],
    scope: Annotated[
        list[str], typer.Option(help="What it allows: infer, train or admin. Repeat it for more.")
    ],
    data_dir: DataDir = DEFAULT_DATA_DIR,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Create a token and print it.

    It is never shown again. From then on, every request to the server needs a token.

    Example: tapwise tokens create website --scope infer
    """
    scopes = [part.strip().lower() for each in scope for part in each.split(",")]
    if url:
        made = options.connect(context).call("POST", route("tokens"), json={"name": name, "scopes": scopes})
    else:
        made = _stored(data_dir).create(name, scopes)
    options.say(context, made, made["token"])


@app.command("list")
def list_tokens(
    context: typer.Context,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """List the tokens' names and scopes."""
    if url:
        found = list(options.connect(context).items(route("tokens")))
    else:
        found = [asdict(each) for each in _stored(data_dir).by_digest().values()]
    rows = ((t["name"], " ".join(t["scopes"]), tables.moment(t["created_at"])) for t in found)
    options.say(context, found, tables.table(("NAME", "SCOPES", "CREATED"), rows, "No tokens."))


@app.command()
def revoke(
    context: typer.Context,
    name: str,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Revoke a token on every running server."""
    if url:
        gone = options.connect(context).call("DELETE", route("tokens", name))
    else:
        gone = asdict(_stored(data_dir).revoke(name))
    options.say(context, gone, f"Revoked {name}")


def _stored(data_dir: Path) -> "Tokens":
    from tapwise_server.settings import Settings
    from tapwise_server.store.store import Store
    from tapwise_server.store.tokens import Tokens

    store = Store(Settings.read(data_dir=data_dir))
    store.prepare()
    return Tokens(store.database)
