"""What a `compile` job is asked. A server needs this to load a model, before it imports the kinds of job."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field

from tapwise_export.compiler import shapes
from tapwise_export.compiler.program import Gradients
from tapwise_export.hardware.targets import Target
from tapwise_server.jobs import routing
from tapwise_server.jobs.queue import JobSpec
from tapwise_server.store.versions import Version

KIND = "compile"


class Request(BaseModel, extra="forbid", strict=True):
    model: str
    version: int | str | None = None
    target: str | None = Field(default=None, description="Default: the server's own.")
    target_description: str | None = None
    shapes: list[str | dict[str, int | list[int]]] = Field(default=[], max_length=shapes.MAX_SHAPES)
    precision: str | None = None
    backward: bool = True
    tune: bool = Field(default=False, description="Time each kernel's strategies, and keep the quickest.")


class Prepared(Request, extra="ignore", strict=False):
    """A request as it is queued: its defaults resolved, and with what only a server may ask for."""

    target: str
    shapes: list[dict[str, int]]  # type: ignore[assignment]
    precision: str
    backward: bool
    to_serve: bool = False
    """Also compile the shapes that a server always loads, and no backward pass for a quick export."""
    rejected: Mapping[str, str] = {}
    gradients: Gradients | None = None
    """Only this one backward pass, for a request that waits."""
    memory_limit: int | None = None


def spec_for(
    version: Version,
    target: Target,
    sizes: Sequence[Mapping[str, int]],
    precision: str,
    backward: bool = True,
    *,
    served: bool = False,
    urgent: bool = False,
    **options: Any,
) -> JobSpec:
    """`served` says that a server has this device. `options` are fields of `Prepared`."""
    target.check_precision(precision)
    job = Prepared(
        model=version.model,
        version=version.version,
        target=target.name,
        target_description=target.description or None,
        shapes=[dict(each) for each in sizes],
        precision=precision,
        backward=backward,
        **options,
    )
    platform = target.platform
    on_device = target.means_attached or (job.tune and platform != "cpu") or (served and platform == "cuda")
    queue = routing.for_device(target, urgent) if on_device else routing.for_compiler(platform, urgent)
    request = job.model_dump(mode="json", exclude_defaults=True)
    return JobSpec(KIND, request, queue, len(sizes) * (1 + backward))
