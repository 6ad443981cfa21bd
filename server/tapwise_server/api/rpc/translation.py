"""Between gRPC's messages and the HTTP protocol's, so that one codec checks both."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import json_format

from tapwise_export.format.datatypes import DTYPES
from tapwise_lowering.errors import InputError
from tapwise_server.api.protocol import messages
from tapwise_server.api.rpc.definitions import MESSAGES
from tapwise_server.api.transport.exchange import Answer
from tapwise_server.errors import NotFoundError

_RAW_OUTPUT_TAG = bytes([6 << 3 | 2])
"""Field 6, `raw_output_contents`, with a length."""
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_OF_A_VERSION = {
    "ModelReady": "/ready",
    "ModelMetadata": "",
    "ModelConfig": "/config",
    "ModelStatistics": "/stats",
}
_OF_THE_SERVER = {"ServerLive": "/v2/health/live", "ServerReady": "/v2/health/ready", "ServerMetadata": "/v2"}
_REPOSITORY = ("RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload")
UNARY = ("ModelInfer", *_OF_A_VERSION, *_OF_THE_SERVER, *_REPOSITORY)


class Request(NamedTuple):
    method: str
    path: str
    parts: Sequence[bytes] = ()
    headers: Sequence[tuple[bytes, bytes]] = ()


def request(rpc: str, message: Any) -> Request:
    if rpc == "ModelInfer":
        return _inference(message)
    if rpc in _OF_THE_SERVER:
        return Request("GET", _OF_THE_SERVER[rpc])
    if rpc == "ModelStatistics" and not message.name:
        return Request("GET", "/v2/models/stats")
    if rpc in _OF_A_VERSION:
        version = message.version or "latest" * (message.name == "stats")  # that path is taken
        return Request("GET", _model(message.name, version) + _OF_A_VERSION[rpc])
    if rpc == "RepositoryIndex":
        return Request("POST", "/v2/repository/index", [json.dumps({"ready": message.ready}).encode()])
    path = "/v2/repository" + _model(message.model_name, "").removeprefix("/v2")
    if rpc == "RepositoryModelUnload":
        return Request("POST", f"{path}/unload")
    return Request(
        "POST", f"{path}/load", [b'{"parameters": {"config": true}}'] if message.parameters else []
    )


def response(rpc: str, answer: Answer) -> bytes:
    if rpc == "ModelInfer":
        return _inference_response(answer)
    data = json.loads(b"".join(answer.parts) or b"{}")
    data = {"ModelConfig": {"config": data}, "RepositoryIndex": {"models": data}}.get(rpc, data)
    message = json_format.ParseDict(data, MESSAGES[f"{rpc}Response"](), ignore_unknown_fields=True)
    return bytes(message.SerializeToString())


def _model(name: str, version: str) -> str:
    if not name or "/" in name + version:
        raise NotFoundError(f"unknown model {name[:140]!r}" + f" at version {version[:80]!r}" * bool(version))
    return f"/v2/models/{name}" + f"/versions/{version}" * bool(version)


def _parameters(pairs: Sequence[Any], **ours: Any) -> dict[str, Any]:
    chosen = ((pair.key, pair.value, pair.value.WhichOneof("choice")) for pair in pairs)
    return {key: getattr(value, field) for key, value, field in chosen if field} | ours


def _inference(message: Any) -> Request:
    blobs = list(message.raw_input_contents)
    if not blobs:
        blobs = [_packed(entry) for entry in message.inputs]
    elif len(blobs) != len(message.inputs) or any(entry.contents.ListFields() for entry in message.inputs):
        raise InputError(
            f"expected either one of raw_input_contents for each of the {len(message.inputs)} inputs, "
            f"or only their contents; got {len(blobs)} raw ones"
        )
    inputs = [
        {
            "name": entry.name,
            "datatype": entry.datatype,
            "shape": list(entry.shape),
            "parameters": _parameters(entry.parameters, binary_data_size=len(blob)),
        }
        for entry, blob in zip(message.inputs, blobs, strict=True)
    ]
    outputs = [
        {"name": e.name, "parameters": _parameters(e.parameters, binary_data=True)} for e in message.outputs
    ]
    fields = {"id": message.id or None, "inputs": inputs, "outputs": outputs}
    head = json.dumps(
        fields | {"parameters": _parameters(message.parameters, binary_data_output=True)}
    ).encode()
    path = _model(message.model_name, message.model_version) + "/infer"
    return Request("POST", path, [head, *blobs], [(messages.LENGTH_KEY, b"%d" % len(head))])


def _packed(entry: Any) -> bytes:
    """Typed contents as raw ones."""
    field = _CONTENTS.get(entry.datatype)
    if field is None or any(given.name != field for given, _ in entry.contents.ListFields()):
        where = f"contents.{field}" if field else "raw_input_contents"
        raise InputError(f"input {entry.name!r}: the values of {entry.datatype[:40]} go in {where}")
    values = getattr(entry.contents, field)
    if entry.datatype == "BYTES":
        return b"".join(part for each in values for part in (len(each).to_bytes(4, "little"), each))
    wide, dtype = np.asarray(values), DTYPES[entry.datatype]
    if dtype.kind in "iu" and (unfit := wide[wide.astype(dtype) != wide]).size:
        raise InputError(f"input {entry.name!r}: expected {entry.datatype} values, got {unfit[0]}")
    return wide.astype(dtype).tobytes()


def _inference_response(answer: Answer) -> bytes:
    """Protobuf's fields may be appended to a message, which spares each tensor two copies."""
    head, *blobs = answer.parts
    data: Mapping[str, Any] = json.loads(bytes(head))
    message = MESSAGES["ModelInferResponse"](
        model_name=data["model_name"], model_version=data["model_version"], id=data.get("id")
    )
    message.parameters.add(key="engine").value.string_param = data["parameters"]["engine"]
    for entry in data["outputs"]:
        message.outputs.add(name=entry["name"], datatype=entry["datatype"], shape=entry["shape"])
    fields = (part for blob in blobs for part in (_RAW_OUTPUT_TAG, _varint(len(blob)), blob))
    return b"".join([message.SerializeToString(), *fields])


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
