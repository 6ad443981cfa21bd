"""A job on a server's pool, as its submitter sees it."""

import json
import os
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from tapwise.errors import JobError, UnavailableError
from tapwise.http.remote import Remote
from tapwise.http.routes import route
from tapwise_lowering.errors import InputError

ACTIVE = ("queued", "running")
AWAY_SECONDS = 60
"""How long a server may be away while a job is followed."""
_POLL_SECONDS = 0.25


class Job:
    """Its attributes are as last seen. Every method refreshes them."""

    def __init__(self, remote: Remote, data: Mapping[str, Any]) -> None:
        self._remote, self.data = remote, dict(data)

    @classmethod
    def submit(cls, remote: Remote, request: Mapping[str, Any], key: str | None = None) -> Self:
        headers = {"Idempotency-Key": key or uuid.uuid4().hex}
        return cls(remote, remote.call("POST", route("jobs"), json=request, headers=headers, repeatable=True))

    @classmethod
    def named(cls, remote: Remote, job: str) -> Self:
        return cls(remote, remote.call("GET", route("jobs", job)))

    def __repr__(self) -> str:
        return f"Job({self.id!r}, {self.data['kind']}, {self.state})"

    @property
    def id(self) -> str:
        return str(self.data["id"])

    @property
    def state(self) -> str:
        """queued, running, succeeded, failed or cancelled."""
        return str(self.data["state"])

    @property
    def progress(self) -> dict[str, Any]:
        return dict(self.data["progress"])

    def refresh(self) -> Self:
        return self._call("GET")

    def cancel(self) -> Self:
        return self._call("POST", "cancel")

    def resume(self) -> Self:
        """Queue a failed or cancelled job again. Training goes on from its checkpoint."""
        return self._call("POST", "resume")

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Its result, or a `JobError`. After `timeout` seconds a `TimeoutError`, and the job goes on."""
        if timeout is None and self.refresh().state in ACTIVE:
            deque(self.events(), maxlen=0)
        deadline = time.monotonic() + (timeout or 0)
        while self.refresh().state in ACTIVE:
            if timeout is not None and time.monotonic() > deadline:
                raise TimeoutError(f"job {self.id} is still {self.state} after {timeout:g} s")
            time.sleep(_POLL_SECONDS)
        if self.state != "succeeded":
            error = self.data["error"]
            raise JobError(f"job {self.id} failed: {error}" if error else f"job {self.id} is {self.state}")
        return dict(self.data["result"])

    def download(self, folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
        """Save a predict job's results, once it has succeeded. Gives the manifest's entries."""
        from tapwise.http import transfers  # slow to import

        self.wait()
        return transfers.download_output(self._remote, self.id, Path(folder).expanduser())

    def events(self, logdir: str | os.PathLike[str] | None = None) -> Iterator[dict[str, Any]]:
        """Each event once, from the first until the job has ended. It outlasts a restart of the server.

        With `logdir`, a training job's curves are written there for TensorBoard as the events pass.
        """
        return self._events() if logdir is None else self._logged(Path(logdir).expanduser())

    def _logged(self, folder: Path) -> Iterator[dict[str, Any]]:
        from tapwise_server.api.protocol.tensorboard import EventFile  # slow to import

        if self.data["kind"] != "train":
            raise InputError(
                f"job {self.id} is of the kind {self.data['kind']}, and only training has curves"
            )
        curves = EventFile(self.id, self.data["created_at"])
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / curves.name).open("wb") as file:
            file.write(curves.header)
            for event in self._events():
                file.write(curves.records(event))
                file.flush()
                yield event

    def _events(self) -> Iterator[dict[str, Any]]:
        last, heard = "0", None
        while True:
            try:
                path = route("jobs", self.id, "events")
                with self._remote.stream("GET", path, headers={"Last-Event-ID": last}) as response:
                    heard, number = time.monotonic(), last
                    for line in response.iter_lines():
                        field, _, value = line.partition(": ")
                        heard, number = time.monotonic(), value if field == "id" else number
                        if field == "data":
                            yield json.loads(value)
                            last = number
                heard = time.monotonic()
                if self.refresh().state not in ACTIVE:
                    return
            except UnavailableError:
                if heard is None or time.monotonic() - heard > AWAY_SECONDS:
                    raise
            time.sleep(2 * _POLL_SECONDS)

    def _call(self, method: str, *action: str) -> Self:
        self.data = self._remote.call(method, route("jobs", self.id, *action))
        return self
