"""A store's files in an S3 bucket."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError, PermissionDeniedError
from obstore.store import S3Store

from tapwise_export.errors import summary
from tapwise_export.format import archive
from tapwise_lowering.errors import InputError
from tapwise_server.errors import StoreError

_PROBE = "incoming/probe"


class Bucket:
    """Configured by the usual AWS_* variables."""

    def __init__(self, url: str) -> None:
        # Without any of these, the client would ask the cloud's metadata address on its own.
        sources = ["ACCESS_KEY_ID", "WEB_IDENTITY_TOKEN_FILE", "METADATA_ENDPOINT"]
        sources += ["CONTAINER_CREDENTIALS_RELATIVE_URI", "CONTAINER_CREDENTIALS_FULL_URI"]
        if not any(os.environ.get(f"AWS_{name}") for name in sources):
            raise InputError(
                f"the store {url} needs credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_METADATA_ENDPOINT to use the machine's role."
            )
        self._url = url.rstrip("/")
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        with self._errors("open it"):
            # A deletion must end within `files.COLLECT_SECONDS`, and a transfer may take long.
            self._store, self._brief = (
                S3Store.from_url(
                    url,
                    client_options={"allow_http": endpoint.startswith("http://"), "timeout": timeout},
                    retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=30)},
                )
                for timeout in (timedelta(hours=1), timedelta(seconds=30))
            )

    def location(self, name: str) -> str:
        return f"{self._url}/{name}"

    def put(self, name: str, source: Path) -> None:
        try:
            with self._errors(f"write {name}"):
                self._store.put(name, source, chunk_size=8 << 20, max_concurrency=4)
        except FileNotFoundError:
            raise StoreError(f"the bucket of the store {self._url} does not exist") from None

    def chunks(self, name: str) -> Iterator[bytes]:
        with self._reading(name):
            yield from map(bytes, self._store.get(name).stream(archive.CHUNK))

    def fetch(self, name: str, destination: Path) -> None:
        with destination.open("wb") as file:
            file.writelines(self.chunks(name))

    def delete(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            with self._reading(name):
                size = self._brief.head(name)["size"]
            with self._errors(f"delete {name}"):
                self._brief.delete(name)
            return size
        return None

    def names(self, prefix: str) -> Iterator[str]:
        with self._errors(f"list {prefix}/"):
            for page in self._brief.list(prefix, chunk_size=1000):
                yield from (entry["path"].removeprefix(f"{prefix}/") for entry in page)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Without the list permission, S3 answers 403 for a key that is not there."""
        with self._errors(f"read {name}"):
            try:
                yield
            except PermissionDeniedError:
                self._check_access()
                raise FileNotFoundError(self.location(name)) from None

    def _check_access(self) -> None:
        """Raises unless these credentials can read a key that is there."""
        try:
            self._brief.head(_PROBE)
        except (PermissionDeniedError, FileNotFoundError):
            self._brief.put(_PROBE, b"")
            self._brief.head(_PROBE)

    @contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except BaseError as error:
            raise StoreError(f"the store {self._url} failed to {action}: {summary(error, lines=1)}") from None
