"""The `export` job: from an uploaded ONNX file to a model's next version."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from tapwise_export.compiler import shapes
from tapwise_export.format.manifest import Manifest
from tapwise_export.format.validation import validate
from tapwise_export.hardware import targets
from tapwise_export.media.processing import Processing
from tapwise_server.jobs import routing
from tapwise_server.jobs.compile_requests import spec_for
from tapwise_server.jobs.context import Context
from tapwise_server.jobs.queue import JobQueue, JobSpec
from tapwise_server.jobs.services import Services
from tapwise_server.store.bundles import Bundles
from tapwise_server.store.uploads import Uploads
from tapwise_server.store.versions import Version, check_name

KIND = "export"
_Size = Annotated[int, Field(ge=1, le=shapes.MAX_SIZE)]


class Request(BaseModel, extra="forbid", strict=True):
    model: str
    upload: str = Field(description="As in the request of the job that pushing the file made.")
    inputs: dict[str, list[_Size]] = Field(
        {}, description="The sample's shapes, where the file leaves them open."
    )
    engine: Literal["xla", "onnxruntime"] = "xla"
    widen: bool = Field(False, description="Turn float16 into float32.")
    formats: list[Literal["onnx", "stablehlo"]] = ["onnx", "stablehlo"]
    processing: dict[str, Any] | None = None
    shapes: list[str] = Field([], max_length=shapes.MAX_SHAPES)
    targets: list[str] = Field([], max_length=len(targets.NAMES), description="Beside the server's own.")
    parent: int | str | None = None
    compile: bool = True
    candidate: bool = Field(False, description="The bare name does not mean it until it is promoted.")


class Prepared(Request, extra="ignore"):
    """A request as it is queued, with what the server has pinned."""

    parent: int | None
    precisions: dict[str, str]
    """Of each target that the new version is compiled for."""
    served: str | None = None
    max_bytes: int

    def spec(self) -> JobSpec:
        return JobSpec(KIND, self.model_dump(), routing.EXPORT, 1)


def prepare(submitted: Mapping[str, Any], services: Services) -> JobSpec:
    request = checked(submitted, services)
    services.uploads.check(request.upload)
    return request.spec()


def checked(submitted: Mapping[str, Any], services: Services) -> Prepared:
    """All that can be refused before the file is there."""
    request = validate(Request, submitted)
    check_name(request.model)
    if request.processing is not None:
        Processing.from_json(request.processing)
    for text in request.shapes:
        shapes.parse(text)
    parent = None if request.parent is None else services.store.registry.get(request.model, request.parent)
    wanted = [services.target] * request.compile + [targets.named(name) for name in request.targets]
    pinned = {
        "parent": parent and parent.version,
        "precisions": {target.name: services.precision_for(target) for target in wanted},
        "served": services.target.name,
        "max_bytes": services.settings.max_upload_mb << 20,
    }
    return validate(Prepared, request.model_dump() | pinned)


def publish(
    request: Prepared, folder: Path, bundles: Bundles, job_queue: JobQueue, **origin: Any
) -> tuple[Version, list[str]]:
    """A pushed or exported bundle as a version, and its compile jobs. `origin` is a job and its fence."""
    jobs = []

    def queue_compiles(connection: sa.Connection, version: Version, manifest: Manifest) -> None:
        if manifest.is_compiled:
            for name, precision in request.precisions.items():
                target, served = targets.Target(name), name == request.served
                spec = spec_for(version, target, version.shapes, precision, served=served, to_serve=True)
                jobs.append(job_queue.submit_in(connection, spec).id)

    version = bundles.publish(
        request.model,
        folder,
        request.shapes,
        parent=request.parent,
        candidate=request.candidate,
        alongside=queue_compiles,
        **origin,
    )
    return version, jobs


def run(queued: Mapping[str, Any], context: Context) -> dict[str, Any]:
    from tapwise_export import pipeline  # no server needs its imports
    from tapwise_export.sources.options import Options

    request, store = validate(Prepared, queued), context.store
    with store.scratch.folder("the exported bundle") as folder:
        Uploads(store).fetch(request.upload, file := folder / "upload.onnx")
        options = Options(
            shapes=request.inputs,
            uploaded=True,
            progress=lambda stage: context.progress(0, 1, stage),
            **request.model_dump(include={"engine", "widen", "formats", "processing", "max_bytes"}),
        )
        bundle = pipeline.export(file, folder / "bundle", options)
        origin = {"job": context.attempt.job, "fence": context.fence}
        version, jobs = publish(request, bundle.path, Bundles(store), JobQueue(store.database), **origin)
    context.progress(1, 1, "done")
    states = {name: status.state for name, status in bundle.manifest.formats.items()}
    return {"model": version.model, "version": version.version, "formats": states, "jobs": jobs}
