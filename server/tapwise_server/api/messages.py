"""Inference requests and responses, with the binary tensor extension."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from tapwise_export.storage import Arrays
from tapwise_lowering.errors import InputError
from tapwise_lowering.graph import Graph, TensorSpec
from tapwise_lowering.signature import bind, check_names
from tapwise_server.api import tensors
from tapwise_server.api.body import parse, validate
from tapwise_server.store.versions import Version

HEADER_LENGTH = "Inference-Header-Content-Length"
_Count = Annotated[int, Field(ge=0, lt=2**31)]


class _Message(BaseModel):
    """Unknown keys are ignored, as the protocol asks."""

    model_config = ConfigDict(strict=True)


class _Parameters(_Message):
    binary_data_size: _Count | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0
    format: str | None = None
    shared_memory_region: str | None = None


class _Parametrised(_Message):
    parameters: _Parameters | None = None

    @property
    def options(self) -> _Parameters:
        options = self.parameters or _Parameters()
        if options.classification or options.shared_memory_region is not None:
            raise InputError("this server has neither the classification nor the shared memory extension")
        return options


class _Input(_Parametrised):
    name: str
    shape: list[_Count]
    datatype: str
    data: list[Any] | None = None


class _Output(_Parametrised):
    name: str


class Request(_Parametrised):
    id: str | None = None
    inputs: list[_Input]
    outputs: list[_Output] | None = None


@dataclass(frozen=True)
class Inference:
    inputs: Arrays
    outputs: dict[str, bool]
    """Each output that is asked for → whether to send it as bytes."""
    id: str | None = None


def read(body: bytes, header_length: str | None) -> tuple[Request | None, memoryview]:
    """The request's JSON, or None for one raw tensor, and the bytes that follow."""
    length = len(body) if header_length is None else _length(header_length, len(body))
    tail = memoryview(body)[length:]
    if header_length is not None and length == 0:
        return None, tail
    return validate(Request, parse(body[:length], f" Binary data needs the {HEADER_LENGTH} header.")), tail


def decode(graph: Graph, request: Request | None, tail: memoryview) -> Inference:
    names = [spec.name for spec in graph.outputs]
    if request is None:
        return Inference(_raw_input(graph, tail), dict.fromkeys(names, True))
    asked = asked_outputs(request, names)
    return Inference(_inputs(graph, request.inputs, tail), asked, request.id)


def asked_outputs(request: Request, names: Sequence[str]) -> dict[str, bool]:
    binary = request.options.binary_data_output
    asked = {
        out.name: binary if out.options.binary_data is None else out.options.binary_data
        for out in request.outputs or ()
    }
    check_names("output", asked, names, complete=False)
    return asked or dict.fromkeys(names, binary)


def _length(header: str, body_size: int) -> int:
    if not (header.isascii() and header.isdigit() and len(header) < 20 and int(header) <= body_size):
        raise InputError(
            f"{HEADER_LENGTH}: expected a number up to the body's {body_size} bytes, got {header!r}"
        )
    return int(header)


def _inputs(graph: Graph, given: Sequence[_Input], tail: memoryview) -> Arrays:
    shapes = {entry.name: entry.shape for entry in given}
    if len(shapes) < len(given):
        raise InputError(f"an input is given twice: got {[entry.name for entry in given]}")
    bind(graph, shapes)
    dtypes, arrays = {spec.name: spec.dtype for spec in graph.inputs}, {}
    for entry in given:
        name, dtype, size = entry.name, dtypes[entry.name], entry.options.binary_data_size
        if entry.datatype != tensors.datatype(dtype):
            raise InputError(
                f"input {name!r}: expected datatype {tensors.datatype(dtype)}, got {entry.datatype}"
            )
        if size is not None and entry.data is None:
            arrays[name], tail = tensors.from_bytes(name, tail[:size], dtype, entry.shape), tail[size:]
        elif size is None and entry.data is not None:
            arrays[name] = tensors.from_values(name, entry.data, dtype, entry.shape)
        else:
            raise InputError(f"input {name!r}: expected exactly one of data and parameters.binary_data_size")
    if len(tail):
        raise InputError(f"the body has {len(tail)} bytes more than its inputs' binary_data_size add up to")
    return arrays


def _raw_input(graph: Graph, data: memoryview) -> Arrays:
    """A body that is one tensor and no JSON: its size must decide its shape."""
    spec = graph.inputs[0]
    fixed = [size for size in spec.shape if isinstance(size, int)]
    if len(graph.inputs) > 1 or len(spec.shape) - len(fixed) > 1:
        raise InputError(f"{HEADER_LENGTH}: 0 needs a model with one input and at most one dynamic axis")
    free = len(data) // max(math.prod(fixed) * spec.dtype.itemsize, 1)
    shape = [size if isinstance(size, int) else free for size in spec.shape]
    return {spec.name: tensors.from_bytes(spec.name, data, spec.dtype, shape)}


def encode(version: Version, request: Inference, results: Arrays) -> tuple[bytes, int | None]:
    """The response's body and, if bytes follow its JSON, the JSON's length."""
    outputs, blobs = [], []
    for name, binary in request.outputs.items():
        array = results[name]
        entry: dict[str, Any] = {
            "name": name,
            "datatype": tensors.datatype(array.dtype),
            "shape": array.shape,
        }
        if binary:
            blobs.append(tensors.to_bytes(array))
            entry["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            entry["data"] = tensors.to_values(array)
        outputs.append(entry)
    head = {
        "model_name": version.model,
        "model_version": str(version.version),
        **({} if request.id is None else {"id": request.id}),
    }
    text = json.dumps({**head, "outputs": outputs}, separators=(",", ":")).encode()
    return b"".join([text, *blobs]), len(text) if blobs else None


def describe(spec: TensorSpec) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else -1 for size in spec.shape]
    return {"name": spec.name, "datatype": tensors.datatype(spec.dtype), "shape": shape}
