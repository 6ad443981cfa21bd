"""Waiting for a server to load a version."""

from http import HTTPStatus

from tapwise.errors import RemoteError
from tapwise.http.remote import Remote
from tapwise.http.routes import model_route


def wait_until_ready(remote: Remote, name: str, version: int) -> None:
    """The server loads the version and runs it once, so that its first request is as quick as any."""
    try:
        remote.call("GET", model_route(f"{name}@{version}", "ready"), params={"wait": True})
    except RemoteError as error:
        if error.status != HTTPStatus.CONFLICT:  # a model that was unloaded on purpose stays so
            raise
