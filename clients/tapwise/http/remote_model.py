"""One version of a model on a server, called with files or tensors."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tapwise.errors import RemoteError
from tapwise.http import wire
from tapwise.http.remote import Remote
from tapwise.http.routes import model_route, split, version_route
from tapwise_export.format import storage
from tapwise_export.media import folders, formats, provenance
from tapwise_export.media.batching import FEWEST_FILES, MAX_ROWS, Stages
from tapwise_export.media.codecs import npy
from tapwise_export.media.folders import FatalError, Item, Summary
from tapwise_lowering.errors import InputError

Files = Mapping[str, Sequence[bytes]]
_FILE_AT_FAULT = (400, 413)
_REQUESTS_AT_ONCE = 3
_BATCH_BYTES = 128 << 20
_GROWTH = 4
"""A file is held again in its request, and its result is taken to be twice as large."""


class RemoteModel:
    """The version is settled once, so that a push meanwhile does not change the model in mid-folder."""

    def __init__(self, remote: Remote, reference: str) -> None:
        self._remote, self._about = remote, remote.call("GET", model_route(reference))
        self._version = f"{split(reference)[0]}@{self._about['parameters']['version']}"
        self._path = model_route(self._version, "infer")

    def predict_files(
        self,
        source: folders.Sources,
        output: Path,
        format: str | None,
        force: bool,
        progress: folders.Progress,
        overlay: bool = False,
        colormap: bool = False,
    ) -> Summary:
        if not (offered := self._about["parameters"].get("formats")):
            raise InputError(formats.NO_PROCESSING)
        takes, view = wire.takes_of(self._about), formats.view(overlay, colormap)
        digest = self._remote.call("GET", version_route(self._version))["digest"]
        made_by = provenance.origin(self._version, digest, view)
        items, summary = folders.plan(source, output, offered.split(","), format, force, takes, view, made_by)
        most = self._remote.call("GET", model_route(self._version, "config"))["max_batch_size"]
        rows = min(MAX_ROWS, most) if len(items) >= FEWEST_FILES else 1
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as requests:
            return folders.work(items, summary, self._stages(requests, max(rows, 1)), progress)

    def _stages(self, requests: Executor, rows: int) -> Stages[Item]:
        """Computing starts a request, and writing waits for it, so the server has several in hand."""

        def compute(item: Item, files: Files | None, progress: Callable[[int, int], None]) -> Any:
            return (
                self._video(item, progress)
                if files is None
                else requests.submit(self._post, item, files).result
            )

        def compute_all(items: Sequence[Item], cases: Sequence[Files]) -> list[Callable[[], bytes]]:
            answers = requests.submit(self._post_all, items, cases)

            def result(row: int) -> bytes:
                found = answers.result()
                return found[row] if found else self._post(items[row], cases[row])

            return [partial(result, row) for row in range(len(items))]

        def key(item: Item, files: Files | None) -> str | None:
            is_simple = files and all(len(own) == 1 for own in files.values())
            return item.format if is_simple and _size(files) * rows <= _BATCH_BYTES else None

        return Stages(
            lambda item: None if item.is_video else folders.read(item),
            compute,
            lambda item, result: storage.write_bytes(item.destination, result()) if result else None,
            lambda files: _GROWTH * _size(files),
            rows,
            key,
            compute_all,
        )

    def _post_all(self, items: Sequence[Item], cases: Sequence[Files]) -> list[bytes] | None:
        """None if a file may be at fault: each then goes alone, to find out which."""
        names = [entry["name"] for entry in self._about["inputs"]]
        files = {name if names[1:] else names[0]: [case[name][0] for case in cases] for name in cases[0]}
        try:
            return wire.call_with_batch(self._remote, self._path, files, items[0].format, items[0].view)
        except RemoteError as error:
            if error.status in _FILE_AT_FAULT:
                return None
            raise FatalError(f"stopped at {items[0].source}: {error}") from None

    def _video(self, item: Item, progress: Callable[[int, int], None]) -> None:
        """It is decoded and encoded here, and the server gets its frames."""
        from tapwise_export.media import frames  # slow to import

        frames.convert(
            item, lambda pixels: self._post(item, {"": [npy.write(pixels)]}), formats.MAX_PIXELS, progress
        )

    def _post(self, item: Item, files: Mapping[str, Sequence[bytes]]) -> bytes:
        accept = formats.FORMATS[item.format].media_type
        try:
            return wire.call_with_files(self._remote, self._path, files, accept, item.view, timeout=None)
        except RemoteError as error:
            if error.status in _FILE_AT_FAULT:
                raise InputError(str(error).removeprefix("the request's body: ")) from None
            raise FatalError(f"stopped at {item.source}: {error}") from None

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> storage.Arrays:
        return wire.call(self._remote, self._path, inputs)


def _size(files: Files | None) -> int:
    return sum(len(data) for own in (files or {}).values() for data in own)
