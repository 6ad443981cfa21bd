"""The HTTP calls behind the commands that talk to a server."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from tapwise_export import archive
from tapwise_export.errors import BundleError
from tapwise_lowering.errors import InputError, TapwiseError

DEFAULT_URL = "http://127.0.0.1:8000"
ACTIVE = ("queued", "running")
RETRY_SECONDS = 60
"""How long a server may be away while a job is followed."""


class RemoteError(TapwiseError):
    """A server refused a request, or could not be reached."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def route(*parts: str | int) -> str:
    """Each part stays one segment of the path, whatever it holds."""
    if any(not str(part).strip(".") or "/" in str(part) for part in parts):
        raise InputError(f"a name cannot be empty, only dots, or hold a slash; got {list(parts[1:])}")
    return "/api/v1/" + "/".join(quote(str(part), safe="") for part in parts)


class Remote:
    def __init__(self, url: str | None, token: str | None) -> None:
        url, token = (url or DEFAULT_URL).strip(), (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("--token: a token has only printable ASCII characters")
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise InputError(f"--url: expected something like {DEFAULT_URL}: {error}") from None
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        self._http = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(600, connect=10),  # a large upload is checked before it is answered
            verify=httpx.create_ssl_context(),  # with SSL_CERT_FILE, even where `trust_env` is off
            trust_env=base.host not in ("localhost", "127.0.0.1", "::1"),  # no proxy can reach those
        )

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise RemoteError(self._message(response), response.status_code)
                yield response
        except httpx.TransportError as error:
            raise RemoteError(
                f"no answer from {self.url}: {error or type(error).__name__}. "
                "Start a server with `tapwise serve`, or name another with --url."
            ) from None

    def call(self, method: str, path: str, **options: Any) -> Any:
        with self.stream(method, path, **options) as response:
            try:
                return json.loads(response.read())
            except ValueError:
                raise RemoteError(f"{self.url} does not answer as a Tapwise server does") from None

    def items(self, path: str, **params: Any) -> Iterator[Any]:
        params = {name: value for name, value in params.items() if value is not None}
        while True:
            page = self.call("GET", path, params=params)
            yield from page["items"]
            if page["next"] is None:
                return
            params["after"] = page["next"]

    def push(self, path: Path, name: str, params: Mapping[str, Any]) -> Any:
        """`path` is a bundle's folder, a zip file of one, or an ONNX file."""
        content = archive.chunks_of(path) if path.is_file() else _zipped(path)
        headers = {"Content-Type": "application/octet-stream"}
        return self.call(
            "POST", route("models", name, "versions"), params=params, content=content, headers=headers
        )

    def submit(self, job: Mapping[str, Any]) -> Any:
        return self.call("POST", route("jobs"), json=job, headers={"Idempotency-Key": uuid.uuid4().hex})

    def events(self, job: str) -> Iterator[Any]:
        """Each event once, until the job has ended. It carries on across a restart of the server."""
        last, heard = "0", None
        while True:
            try:
                with self.stream(
                    "GET", route("jobs", job, "events"), headers={"Last-Event-ID": last}
                ) as response:
                    number = last
                    for line in response.iter_lines():
                        field, _, value = line.partition(": ")
                        heard, number = time.monotonic(), value if field == "id" else number
                        if field == "data":
                            yield json.loads(value)
                            last = number
                heard = time.monotonic()
                if self.call("GET", route("jobs", job))["state"] not in ACTIVE:
                    return
            except RemoteError as error:
                if (
                    error.status not in (None, 502, 503)
                    or heard is None
                    or time.monotonic() - heard > RETRY_SECONDS
                ):
                    raise
            time.sleep(0.5)

    def _message(self, response: httpx.Response) -> str:
        try:
            return str(json.loads(response.read())["error"])
        except (ValueError, LookupError, TypeError):
            return f"{self.url} answered {response.status_code} {response.reason_phrase}"


def _zipped(folder: Path) -> Iterator[bytes]:
    archive.check_is_bundle(folder)
    manifest = folder / archive.MANIFEST
    names = archive.listed_files(manifest.read_bytes(), str(manifest))
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise BundleError(f"{folder / missing[0]} is missing. Copy or export the bundle again.")
    return archive.zipped((name, archive.chunks_of(folder / name)) for name in names)
