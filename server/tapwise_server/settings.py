"""The settings of the server and the workers. Each is also a TAPWISE_* variable."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tapwise_export.format.archive import MAX_MEMBERS, is_inside
from tapwise_export.media.formats import MAX_PIXELS
from tapwise_lowering.errors import InputError

SERVERS_SHARE = 0.5
OWN_FOLDERS = ("bundles", "checkpoints", "datasets", "executables", "incoming", "outputs", "uploads")
"""Those of the store that hold Tapwise's own files."""


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TAPWISE_", env_ignore_empty=True, frozen=True)

    data_dir: Path = Path(".tapwise")
    database_url: str | None = Field(None, repr=False)
    store_url: str | None = None

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    grpc_port: int | None = Field(None, ge=0, le=65535)
    token: str | None = Field(None, repr=False, min_length=16, pattern=r"^[!-~]+$")
    device: Literal["cpu", "cuda", "tpu"] = "cpu"
    devices: int | None = Field(None, ge=1, le=64)
    """How many cards get a replica of each model. None is one. The CPU is split into this many."""
    device_memory: float | None = Field(None, gt=0, le=1)
    """The server's share of each card's memory. None is `SERVERS_SHARE`."""
    precision: Literal["full", "tf32", "bf16", "fp16"] = "full"
    new_shapes: Literal["bridge", "wait"] = "bridge"
    """Whether ONNX Runtime answers a shape that has no executable, where it can, or the request waits."""
    bridge_idle_seconds: float = Field(60, gt=0, le=86400)
    worker: bool = True
    """Whether the server starts a worker of its own."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    log_format: Literal["text", "json"] | None = None
    log_level: Literal["info", "warning", "error"] = "info"
    access_log: bool = False
    otlp_endpoint: str | None = Field(None, pattern=r"^https?://\S+$", repr=False)
    """Of an OpenTelemetry collector. Without one, no span is made."""

    header_seconds: float = Field(20, gt=0, le=86400)
    idle_seconds: float = Field(30, gt=0, le=86400)
    """For a body that stops arriving, and an answer that is not read."""
    max_connections: int = Field(4096, ge=1)

    deadline_seconds: float = Field(300, gt=0, le=86400)
    drain_seconds: float = Field(30, ge=0, le=86400)
    max_batch: int = Field(32, ge=1, le=4096)
    max_queue: int = Field(256, ge=1)
    max_queue_mb: int = Field(2048, ge=1)
    max_shapes: int = Field(64, ge=1)
    max_loaded: int = Field(16, ge=1)
    max_loaded_mb: int | None = Field(None, ge=1)
    """None is half of the device's memory."""

    max_body_mb: int = Field(256, ge=1)
    max_inflated_mb: int | None = Field(None, ge=1)
    max_tensor_mb: int | None = Field(None, ge=1)
    """For both, None is the body's limit."""
    max_json_depth: int = Field(32, ge=4, le=500)
    max_request_memory_mb: int = Field(4096, ge=1)
    max_decode_mb: int | None = Field(None, ge=1)
    """For all the files that are being decoded and encoded. None is 128 for each core, and 512 at least."""
    max_upload_mb: int = Field(16384, ge=1)
    max_pixels: int = Field(MAX_PIXELS, ge=1)
    max_bundle_files: int = Field(MAX_MEMBERS, ge=1)
    max_dataset_files: int = Field(1_000_000, ge=1)

    job_seconds: float = Field(3600, gt=0)
    job_memory_mb: int | None = Field(None, ge=1)
    """None is three quarters of the machine's memory."""
    lease_seconds: float = Field(15, ge=1)
    """A worker that is silent for this long counts as dead."""
    peer_address: str | None = Field(None, pattern=r"^[\w.:-]+$")
    """Where the other hosts of a training job reach this worker. None is the address of its host name."""
    predict_prefixes: Annotated[tuple[str, ...], NoDecode] = ()
    """The folders of the store that a predict job may read."""

    keep_jobs_days: float | None = Field(None, gt=0)
    keep_events_days: float | None = Field(None, gt=0)
    keep_executables_days: float | None = Field(None, gt=0)
    """For all three, None is for ever."""

    @field_validator("predict_prefixes", mode="before")
    @classmethod
    def _prefixes(cls, given: Any) -> tuple[str, ...]:
        listed = given.split(",") if isinstance(given, str) else given
        prefixes = tuple(text.strip().strip("/") for text in listed if text.strip())
        for prefix in prefixes:
            if not is_inside(prefix) or prefix.split("/")[0].lower() in OWN_FOLDERS:
                raise ValueError(f"expected folders inside the store, other than {', '.join(OWN_FOLDERS)}")
        return prefixes

    @classmethod
    def read(cls, **given: Any) -> "Settings":
        """From the environment, with the given values that are not None on top."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            got = "" if name == "token" else f", got {first['input']!r}"
            raise InputError(f"{name} (TAPWISE_{name.upper()}): {first['msg']}{got}") from None
