"""One version of a model on a server, called with files or tensors."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from tapwise.remote import Remote, RemoteError, route
from tapwise_export import storage
from tapwise_export.media import folders, formats
from tapwise_export.media.folders import FatalError, Item, Summary
from tapwise_lowering.errors import InputError

_LENGTH = "Inference-Header-Content-Length"
_FILE_AT_FAULT = (400, 413)


class Served:
    """The version is settled once, so that a push meanwhile does not change the model in mid-folder."""

    def __init__(self, remote: Remote, reference: str) -> None:
        name, at, version = reference.partition("@")
        route("models", name, version if at else "latest")  # refuses what cannot be a name
        self._remote = remote
        self._about = remote.call("GET", f"/v2/models/{quote(reference, safe='')}")
        self._path = (
            f"/v2/models/{quote(name, safe='')}/versions/{self._about['parameters']['version']}/infer"
        )

    def predict_files(
        self,
        source: Path,
        output: Path,
        kind: str | None,
        force: bool,
        progress: Callable[[float, int], None],
    ) -> Summary:
        if not (offered := self._about["parameters"].get("formats")):
            raise InputError(formats.NO_PROCESSING)
        items, summary = folders.plan(
            source.expanduser(), output.expanduser(), offered.split(","), kind, force
        )
        stages = folders.Stages(
            self._post,  # as the stage that works ahead, so that the server has two files in hand
            lambda item, data, _: data,
            lambda item, data: storage.write_bytes(item.destination, data),
        )
        return folders.work(items, summary, stages, progress)

    def _post(self, item: Item) -> bytes:
        data = folders.read_file(item.source)
        headers = {"Content-Type": "image/*", "Accept": formats.FORMATS[item.format].media_type}
        try:
            with self._remote.stream(
                "POST", self._path, content=data, headers=headers, timeout=None
            ) as response:
                return response.read()
        except RemoteError as error:
            if error.status in _FILE_AT_FAULT:
                raise InputError(str(error).removeprefix("the request's body: ")) from None
            raise FatalError(f"stopped at {item.source}: {error}") from None

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> storage.Arrays:
        from tapwise_lowering.dtypes import dtype_named
        from tapwise_server.api import tensors

        arrays = {name: np.asarray(array, dtype_named(array.dtype.name)) for name, array in inputs.items()}
        entries = [
            {
                "name": n,
                "shape": a.shape,
                "datatype": tensors.datatype(a.dtype),
                "parameters": {"binary_data_size": a.nbytes},
            }
            for n, a in arrays.items()
        ]
        head = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}}).encode()
        content = b"".join([head, *map(tensors.to_bytes, arrays.values())])
        with self._remote.stream(
            "POST", self._path, content=content, headers={_LENGTH: str(len(head))}
        ) as response:
            body, start = response.read(), int(response.headers[_LENGTH])
        results = {}
        for entry in json.loads(body[:start])["outputs"]:
            dtype, shape = tensors.dtype_of(entry["datatype"]), entry["shape"]
            results[entry["name"]] = np.frombuffer(body, dtype, math.prod(shape), start).reshape(shape)
            start += entry["parameters"]["binary_data_size"]
        return results
