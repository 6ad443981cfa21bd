"""Pushing a version: the body goes to disk, is checked there, and is published in one transaction."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool

from tapwise_export.compiler import shapes
from tapwise_export.format import archive
from tapwise_lowering.errors import InputError
from tapwise_server.api.protocol import schemas
from tapwise_server.api.routes.registry import describe
from tapwise_server.api.transport import body
from tapwise_server.jobs.kinds import exporting
from tapwise_server.jobs.services import Services
from tapwise_server.store.versions import check_name

Texts = Annotated[list[str] | None, Query()]
_ONNX_START = b"\x08"
"""The tag of a model's first field, its IR version."""


def routes(services: Services) -> APIRouter:
    router, settings = APIRouter(prefix="/api/v1", tags=["registry"]), services.settings
    limit = settings.max_upload_mb << 20

    def publish(path: Path, wanted: exporting.Prepared) -> schemas.PushedVersion:
        archive.unzip(path, folder := path.with_name("bundle"), limit, settings.max_bundle_files)
        path.unlink()
        version, jobs = exporting.publish(wanted, folder, services.bundles, services.job_queue)
        return schemas.PushedVersion(**vars(describe(services.store, version)), jobs=jobs)

    def queue_export(path: Path, wanted: exporting.Prepared) -> schemas.PushedFile:
        with services.uploads.adding(path) as (connection, upload):
            wanted.upload = upload
            job = services.job_queue.submit_in(connection, wanted.spec()).id
        return schemas.PushedFile(**vars(services.job_queue.get(job)), name=wanted.model, jobs=[job])

    @router.post(
        "/models/{name}/versions",
        response_model=schemas.PushedVersion | schemas.PushedFile,
        openapi_extra=schemas.FILE_BODY,
    )
    async def push(
        request: Request,
        name: str,
        shape: Texts = None,
        target: Texts = None,
        parent: str | None = None,
        candidate: bool = False,
        compiles: Annotated[bool, Query(alias="compile")] = True,
        inputs: Annotated[list[str] | None, Query(alias="input", description="As `x=1,3,64,64`.")] = None,
        engine: str | None = None,
        widen: bool | None = None,
        formats: Annotated[str | None, Query(description="With commas.")] = None,
        processing: Annotated[str | None, Query(description="As JSON.")] = None,
    ) -> Any:
        """The body is a zipped bundle, which is a version at once, or an ONNX file, which gets an export job.

        `input`, `engine`, `widen`, `formats` and `processing` are that job's.
        """
        check_name(name)
        for_onnx = {
            "inputs": inputs and {n: sizes for text in inputs for n, sizes in shapes.parse(text).items()},
            "engine": engine,
            "widen": widen,
            "formats": formats and [part.strip() for part in formats.split(",")],
            "processing": processing
            and body.parse_storable(processing.encode(), settings.max_json_depth, "processing"),
        }
        given = {option: value for option, value in for_onnx.items() if value is not None}
        fields = {"shapes": shape or [], "targets": target or [], "parent": parent, "compile": compiles}
        fields["candidate"] = candidate
        wanted = await run_in_threadpool(
            exporting.checked, {"model": name, "upload": "", **fields, **given}, services
        )
        async with body.saved(request, services.store.scratch, limit) as path:
            with path.open("rb") as file:
                is_onnx = file.read(1) == _ONNX_START
            if given and not is_onnx:
                raise InputError(f"{', '.join(given)}: only for an ONNX file, and the body is none")
            return await run_in_threadpool(queue_export if is_onnx else publish, path, wanted)

    return router
