"""A model's calls on the wire: tensors as the inference protocol's binary data, or a file as the body."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from tapwise.http.remote import Remote
from tapwise_export.format.datatypes import DTYPES, datatype
from tapwise_export.format.storage import Arrays
from tapwise_export.media.cases import PICTURES, Takes
from tapwise_lowering.errors import InputError

_HEADER_LENGTH = "Inference-Header-Content-Length"


def call(
    remote: Remote, path: str, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str] | None = None
) -> Arrays:
    entries, blobs = [], []
    for name, given in inputs.items():
        if given.dtype.hasobject:
            raise InputError(f"input {name!r}: expected an array of numbers, got one of objects")
        array = np.asarray(given, given.dtype.newbyteorder("=") if not given.dtype.isnative else None, "C")
        entry = {"name": name, "shape": array.shape, "datatype": datatype(array.dtype)}
        entries.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
        blobs.append(array.reshape(-1).view(np.uint8).data)
    request = {"inputs": entries, "parameters": {"binary_data_output": True}}
    head = json.dumps(request | ({"outputs": [{"name": n} for n in outputs]} if outputs else {})).encode()
    with remote.stream(
        "POST", path, b"".join([head, *blobs]), repeatable=True, headers={_HEADER_LENGTH: str(len(head))}
    ) as response:
        body = response.read()
    start, results = int(response.headers.get(_HEADER_LENGTH, len(body))), {}
    for entry in json.loads(body[:start])["outputs"]:
        dtype, shape = DTYPES[entry["datatype"]], entry["shape"]
        # A copy, so that it is aligned and writable.
        results[entry["name"]] = np.frombuffer(body, dtype, math.prod(shape), start).reshape(shape).copy()
        start += entry["parameters"]["binary_data_size"]
    return results


def call_with_files(
    remote: Remote,
    path: str,
    files: Mapping[str, Sequence[bytes]],
    accept: str,
    view: str | None,
    **options: Any,
) -> bytes:
    """One case. A single file is the body, and more are a form with their inputs' names."""
    parts = [(name, ("file", data)) for name, own in files.items() for data in own]
    body, content_type = parts[0][1][1] if parts else b"", "image/*"
    if len(parts) > 1:
        form = httpx.Request("POST", remote.url, files=parts)
        body, content_type = form.read(), form.headers["Content-Type"]
    headers = {"Content-Type": content_type, "Accept": accept}
    path += f"?{view}=true" if view else ""
    with remote.stream("POST", path, body, repeatable=True, headers=headers, **options) as response:
        return response.read()


def call_with_batch(
    remote: Remote, path: str, files: Mapping[str, Sequence[bytes]], format: str, view: str | None
) -> list[bytes]:
    """Cases of one file for each input, as BYTES tensors. The result is a file for each case."""
    blobs = [b"".join(len(data).to_bytes(4, "little") + data for data in own) for own in files.values()]
    entries = [
        {
            "name": name,
            "shape": [len(own)],
            "datatype": "BYTES",
            "parameters": {"binary_data_size": len(blob)},
        }
        for (name, own), blob in zip(files.items(), blobs, strict=True)
    ]
    head = json.dumps(
        {"inputs": entries, "parameters": {"binary_data_output": True, "format": format}}
    ).encode()
    path, headers = path + f"?{view}=true" * bool(view), {_HEADER_LENGTH: str(len(head))}
    with remote.stream(
        "POST", path, b"".join([head, *blobs]), True, headers=headers, timeout=None
    ) as response:
        body = io.BytesIO(response.read())
    body.seek(int(response.headers[_HEADER_LENGTH]))
    return [body.read(int.from_bytes(size, "little")) for size in iter(lambda: body.read(4), b"")]


def takes_of(metadata: Mapping[str, Any]) -> Takes:
    """From a model's metadata."""
    given = metadata["parameters"].get("takes")
    return Takes(**json.loads(given)) if given else PICTURES
