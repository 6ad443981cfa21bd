"""What the routes take and answer, for the OpenAPI document. An answer that strays from it is an error."""

from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from tapwise_server.jobs.records import Job
from tapwise_server.jobs.worker_registry import WorkerInfo
from tapwise_server.store import versions
from tapwise_server.store.scores import Score
from tapwise_server.store.tokens import Scope, Token

T = TypeVar("T")
BINARY = {"schema": {"type": "string", "format": "binary"}}
FILE_BODY = {"requestBody": {"required": True, "content": {"application/octet-stream": BINARY}}}


def reference(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


def json_body(kind: type[Any] | str, required: bool = True) -> dict[str, Any]:
    """For a route that reads its own body, so that it takes JSON under any Content-Type."""
    schema = reference(kind if isinstance(kind, str) else kind.__name__)
    return {"requestBody": {"required": required, "content": {"application/json": {"schema": schema}}}}


def streams(media_type: str, content: dict[str, Any] = BINARY) -> dict[str, Any]:
    """The options of a route whose answer is a stream."""
    return {"response_class": StreamingResponse, "responses": {200: {"content": {media_type: content}}}}


class _Exact(BaseModel):
    model_config = ConfigDict(extra="forbid")


class AliasRequest(_Exact, strict=True):
    version: int | str


class TokenRequest(_Exact, strict=True):
    name: str
    scopes: list[Scope] = Field(min_length=1)


class IndexRequest(BaseModel):
    ready: bool = Field(False, description="Only the versions that are ready.")


class LoadRequest(BaseModel):
    parameters: dict[str, Any] | None = None


class Error(_Exact):
    error: str = Field(description="What, where, and what to do.")


class Page(_Exact, Generic[T]):
    items: list[T]
    next: int | str | None = Field(description="Pass it as `after` for the following page.")


class ServerMetadata(_Exact):
    name: str
    version: str
    extensions: list[str]


class Health(_Exact):
    live: bool
    ready: bool | None = None


class Readiness(_Exact):
    name: str
    ready: bool
    error: str | None = None


class TensorMetadata(_Exact):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(_Exact):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    parameters: dict[str, str]


class TensorConfig(_Exact):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(_Exact):
    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[TensorConfig]
    output: list[TensorConfig]
    dynamic_batching: dict[str, int] | None = None


class Duration(_Exact):
    count: int
    ns: int


class BatchStatistics(_Exact):
    batch_size: int
    compute_infer: Duration


class ModelStatistics(_Exact):
    name: str
    version: str
    last_inference: int
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration]
    batch_stats: list[BatchStatistics]


class Statistics(_Exact):
    model_stats: list[ModelStatistics]


class RepositoryEntry(_Exact):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str


class ResponseOutput(TensorMetadata):
    data: list[Any] | None = Field(None, description="Flat. NaN and Infinity are written bare.")
    parameters: dict[str, int] | None = None


class InferenceResponse(_Exact):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, str] = Field(description="`engine` is what ran it: `xla` or `onnxruntime`.")
    outputs: list[ResponseOutput]


class Model(_Exact):
    name: str
    versions: list[int]
    aliases: dict[str, int]
    latest: int | None = Field(description="The version that the bare name means.")
    candidates: list[int] = Field(description="The versions that have never been the latest.")
    previous: dict[str, int] = Field(description="What each alias, and `latest`, meant before its last move.")


@dataclass(frozen=True)
class Version(versions.Version):
    aliases: list[str]
    latest: Annotated[bool, Field(description="Whether the bare name means it.")]
    candidate: bool
    scores: list[Score]


@dataclass(frozen=True)
class PushedVersion(Version):
    jobs: Annotated[list[str], Field(description="Its compile jobs.")]


class VersionReport(_Exact):
    engine: str
    inputs: list[dict[str, str]]
    outputs: list[dict[str, str]]
    takes_files: bool
    sample_source: str
    formats: dict[str, dict[str, Any]] = Field(description="As in the bundle's manifest.")
    executables: list[dict[str, Any]] = Field(
        description="The reports of all that are compiled for its graph."
    )


class Deleted(_Exact):
    name: str
    deleted: list[int]
    latest: int | None = Field(description="The version that the bare name means now, if any is left.")


class Collected(_Exact):
    executables: int
    files: int
    size_bytes: int


@dataclass(frozen=True)
class PushedFile(Job):
    """The export job of an ONNX file. Its result names the version."""

    name: str
    jobs: Annotated[list[str], Field(description="Only its own id.")]


@dataclass(frozen=True)
class Worker(WorkerInfo):
    jobs: list[str]
    started_at: float
    expires_at: float


@dataclass(frozen=True)
class NewToken(Token):
    token: str
