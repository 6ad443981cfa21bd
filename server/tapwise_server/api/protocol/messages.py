"""Inference requests and responses, with the binary tensor and classification extensions."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from tapwise_export.format.datatypes import datatype
from tapwise_export.format.storage import Arrays
from tapwise_export.format.validation import validate
from tapwise_export.runtime.engine import Key
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import DType
from tapwise_lowering.ir.graph import Graph, TensorSpec
from tapwise_lowering.ir.signature import check_names
from tapwise_server.api.protocol import tensors
from tapwise_server.api.transport.body import check_size, parse
from tapwise_server.api.transport.exchange import Answer
from tapwise_server.serving.payloads import Chunks, Tensor
from tapwise_server.store.versions import Version

HEADER_LENGTH = "Inference-Header-Content-Length"
LENGTH_KEY = HEADER_LENGTH.lower().encode()
MAX_RANK = 32
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_SHORT_HEADER = 1024
_dumps = json.JSONEncoder(separators=(",", ":")).encode


class _Message(BaseModel):
    """Unknown keys are ignored, as the protocol asks."""

    model_config = ConfigDict(strict=True, frozen=True)


class Parameters(_Message):
    binary_data_size: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: _Count = Field(
        0, description="Of an output: its k largest values, as `value:index[:label]`."
    )
    timeout: Annotated[int, Field(ge=0, lt=2**64)] = Field(0, description="Microseconds until it must start.")
    format: str | None = Field(None, description="Of the files that answer a BYTES input.")
    overlay: bool = Field(False, description="For files: draw the result on the photo, with a legend.")
    colormap: bool = Field(
        False, description="For files: draw depth or classes in colours, without the photo."
    )
    shared_memory_region: str | None = Field(None, description="Refused.")


_NONE = Parameters.model_validate({})


class _Parametrised(_Message):
    parameters: Parameters | None = None

    @property
    def options(self) -> Parameters:
        options = self.parameters or _NONE
        if options.shared_memory_region is not None:
            raise InputError("this server has no shared memory extension")
        return options


class RequestInput(_Parametrised):
    name: str
    shape: Annotated[list[_Count], Field(max_length=MAX_RANK)]
    datatype: str
    data: list[Any] | None = None


class RequestOutput(_Parametrised):
    name: str


class InferenceRequest(_Parametrised):
    id: str | None = None
    inputs: list[RequestInput]
    outputs: list[RequestOutput] | None = None

    @cached_property
    def checked(self) -> dict[str, "Checked"]:
        """By the model's identity, for a request of binary tensors that has passed once."""
        return {}


class Asked(NamedTuple):
    binary: bool
    classes: int = 0


class Checked(NamedTuple):
    key: Key
    asked: Mapping[str, Asked]
    layout: list[tuple[str, int, DType, list[int]]]
    """Each input's name, bytes, dtype and shape."""
    size: int
    heads: dict[Any, Answer]
    """The last answer without its tensors, by its engine and their shapes."""

    @classmethod
    def of(
        cls, request: InferenceRequest, key: Key, asked: Mapping[str, Asked], dtypes: Mapping[str, DType]
    ) -> "Checked | None":
        if any(e.data is not None for e in request.inputs) or {*asked.values()} != {Asked(True)}:
            return None
        layout = [(e.name, e.options.binary_data_size or 0, dtypes[e.name], e.shape) for e in request.inputs]
        return cls(key, asked, layout, sum(size for _, size, _, _ in layout), {})

    def inputs(self, tail: Chunks) -> dict[str, Tensor]:
        is_alone = len(self.layout) == 1
        return {
            name: tensors.from_bytes(name, tail if is_alone else tail.take(size), size, dtype, shape)
            for name, size, dtype, shape in self.layout
        }

    def answer(self, version: Version, engine: str, request_id: str | None, results: Arrays) -> Answer:
        arrays = [results[name] for name in self.asked]
        if (head := self.heads.get(kind := (engine, *[array.shape for array in arrays]))) is None:
            whole = encode(version, engine, request_id, self.asked, results)
            self.heads.clear()
            self.heads[kind] = Answer(whole.parts[:1], whole.headers)
            return whole
        return Answer([*head.parts, *map(tensors.to_bytes, arrays)], head.headers)


def read(body: Chunks, header_length: str | None, max_depth: int) -> InferenceRequest | None:
    """Takes the JSON off the body. None is one raw tensor."""
    length = body.size if header_length is None else _length(header_length, body.size)
    if header_length is not None and length == 0:
        return None
    text = body.take_bytes(length)
    return (_remembered if body.size and length <= _SHORT_HEADER else _request)(text, max_depth)


def _request(text: bytes, max_depth: int) -> InferenceRequest:
    advice = f" Binary data needs the {HEADER_LENGTH} header."
    return validate(InferenceRequest, parse(text, max_depth, advice, loads=tensors.loads))


_remembered = lru_cache(maxsize=256)(_request)
"""A client that sends binary tensors mostly repeats its JSON to the letter."""


def _length(header: str, body_size: int) -> int:
    if not (header.isascii() and header.isdigit() and len(header) < 20 and int(header) <= body_size):
        raise InputError(
            f"{HEADER_LENGTH}: expected a number up to the body's {body_size} bytes, got {header[:40]!r}"
        )
    return int(header)


def raw_request(graph: Graph, size: int) -> InferenceRequest:
    """For a body that is one tensor and no JSON: its size must decide its shape."""
    spec = graph.inputs[0]
    shape = list(spec.shape)
    if sum(not isinstance(side, int) for side in shape) > 1 and not isinstance(shape[0], int):
        shape[0] = 1  # as in Triton, the body is then one row of the batch
    fixed = [side for side in shape if isinstance(side, int)]
    if len(graph.inputs) > 1 or len(shape) - len(fixed) > 1:
        raise InputError(
            f"{HEADER_LENGTH}: 0 needs a model with one input and at most one dynamic axis beside the batch"
        )
    free = size // max(math.prod(fixed) * spec.dtype.itemsize, 1)
    entry = {
        "name": spec.name,
        "shape": [side if isinstance(side, int) else free for side in shape],
        "datatype": datatype(spec.dtype),
        "parameters": {"binary_data_size": size},
    }
    return validate(InferenceRequest, {"inputs": [entry], "parameters": {"binary_data_output": True}})


def shapes(request: InferenceRequest) -> dict[str, list[int]]:
    found = {entry.name: entry.shape for entry in request.inputs}
    if len(found) < len(request.inputs):
        raise InputError(f"an input is given twice: got {[entry.name for entry in request.inputs][:20]}")
    return found


def inputs(
    request: InferenceRequest, dtypes: Mapping[str, DType], tail: Chunks, limit: int
) -> dict[str, Tensor]:
    """For a request whose names and shapes have passed."""
    found: dict[str, Tensor] = {}
    for entry in request.inputs:
        name, dtype, size = entry.name, dtypes[entry.name], entry.options.binary_data_size
        if entry.datatype != datatype(dtype):
            raise InputError(
                f"input {name!r}: expected datatype {datatype(dtype)}, got {entry.datatype[:40]}"
            )
        # An empty tensor counts as if its zeros were ones, since NumPy cannot even describe a vast one.
        if (claimed := math.prod(filter(None, entry.shape)) * dtype.itemsize) > limit:
            check_size(claimed, limit, "--max-tensor-mb", f"input {name!r}")
        if size is not None and entry.data is None:
            found[name] = tensors.from_bytes(name, tail.take(size), size, dtype, entry.shape)
        elif size is None and entry.data is not None:
            found[name] = tensors.from_values(name, entry.data, dtype, entry.shape)
        else:
            raise InputError(f"input {name!r}: expected exactly one of data and parameters.binary_data_size")
    if tail.size:
        raise InputError(f"the body has {tail.size} bytes more than its inputs' binary_data_size add up to")
    return found


def asked_outputs(request: InferenceRequest, names: Collection[str]) -> dict[str, Asked]:
    binary = request.options.binary_data_output
    if not request.outputs:
        return dict.fromkeys(names, Asked(binary))
    asked = {}
    for output in request.outputs:
        options = output.options
        asked[output.name] = Asked(
            binary if options.binary_data is None else options.binary_data, options.classification
        )
    check_names("output", asked, names, complete=False)
    return asked


def encode(
    version: Version,
    engine: str,
    request_id: str | None,
    asked: Mapping[str, Asked],
    results: Arrays,
    labels: Mapping[str, Sequence[str]] | None = None,
    is_batched: bool = True,
) -> Answer:
    """`labels` has the class names of the outputs that have any."""
    entries, blobs = [], []
    for name, (binary, classes) in asked.items():
        array = results[name]
        if classes:
            array = tensors.classified(array, classes, (labels or {}).get(name), is_batched)
        head = _head(name, array.dtype, array.shape)
        if binary:
            blobs.append(tensors.to_bytes(array))
            entries.append(f'{head},"parameters":{{"binary_data_size":{len(blobs[-1])}}}}}')
        else:
            entries.append(f'{head},"data":[{tensors.to_text(array)}]}}')
    named = "" if request_id is None else f'"id":{_dumps(request_id)},'
    start = f'{{"model_name":{_dumps(version.model)},"model_version":"{version.version}",{named}'
    text = f'{start}"parameters":{{"engine":"{engine}"}},"outputs":[{",".join(entries)}]}}'.encode()
    if not blobs:
        return Answer([text], [(b"content-type", b"application/json")])
    return Answer(
        [text, *blobs], [(b"content-type", b"application/octet-stream"), (LENGTH_KEY, b"%d" % len(text))]
    )


@lru_cache(maxsize=1024)
def _head(name: str, dtype: DType, shape: tuple[int, ...]) -> str:
    """An output's JSON, still open."""
    return _dumps({"name": name, "datatype": datatype(dtype), "shape": shape})[:-1]


def describe(spec: TensorSpec) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else -1 for size in spec.shape]
    return {"name": spec.name, "datatype": datatype(spec.dtype), "shape": shape}
