"""One version of a model on a server, called with files or tensors."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tapwise.errors import RemoteError
from tapwise.http import wire
from tapwise.http.remote import Remote
from tapwise.http.routes import model_route, split
from tapwise_export.format import storage
from tapwise_export.media import folders, formats
from tapwise_export.media.codecs import npy
from tapwise_export.media.folders import FatalError, Item, Summary
from tapwise_lowering.errors import InputError

_FILE_AT_FAULT = (400, 413)


class RemoteModel:
    """The version is settled once, so that a push meanwhile does not change the model in mid-folder."""

    def __init__(self, remote: Remote, reference: str) -> None:
        self._remote, self._about = remote, remote.call("GET", model_route(reference))
        self._path = model_route(f"{split(reference)[0]}@{self._about['parameters']['version']}", "infer")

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
        items, summary = folders.plan(source, output, offered.split(","), format, force, takes, view)
        stages = folders.Stages(
            # As the stage that works ahead, so that the server has two files in hand.
            lambda item: None if item.is_video else self._post(item, folders.read(item)),
            lambda item, data, progress: self._video(item, progress) if item.is_video else data,
            lambda item, data: None if item.is_video else storage.write_bytes(item.destination, data),
        )
        return folders.work(items, summary, stages, progress)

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
