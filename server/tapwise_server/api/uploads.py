"""Pushing a version: the body goes to disk, is checked there, and is published in one transaction."""

import shutil
from pathlib import Path
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool

from tapwise_export import archive
from tapwise_export.compiling import shapes, targets
from tapwise_server.api import body, schemas
from tapwise_server.jobs.kinds.compiling import order_for
from tapwise_server.services import Services
from tapwise_server.store.versions import Version, check_name


def routes(services: Services) -> APIRouter:
    router, limit = APIRouter(prefix="/api/v1", tags=["registry"]), services.settings.max_upload_mb << 20

    @router.post(
        "/models/{name}/versions", response_model=schemas.PushedVersion, openapi_extra=schemas.FILE_BODY
    )
    async def push(
        request: Request,
        name: str,
        shape: Annotated[list[str] | None, Query()] = None,
        target: Annotated[list[str] | None, Query()] = None,
        parent: str | None = None,
        compiles: Annotated[bool, Query(alias="compile")] = True,
    ) -> Any:
        """The body is a zipped bundle."""
        check_name(name)
        declared = [shapes.parse(text) for text in shape or ()]
        wanted = dict.fromkeys([services.target] * compiles + [targets.named(text) for text in target or ()])
        origin = (
            None if parent is None else await run_in_threadpool(services.store.registry.get, name, parent)
        )
        jobs: list[str] = []

        def queue_compiles(connection: sa.Connection, version: Version) -> None:
            for each in wanted:
                order = order_for(version, each, version.shapes, services.precision_for(each), to_serve=True)
                jobs.append(services.board.submit_in(connection, order).id)

        def publish(folder: Path) -> Version:
            archive.unzip(folder / "upload", folder / "bundle", limit, services.settings.max_bundle_files)
            (folder / "upload").unlink()
            number = origin.version if origin else None
            return services.bundles.publish(
                name, folder / "bundle", declared, parent=number, alongside=queue_compiles
            )

        with services.store.scratch.folder() as folder:
            await body.save(request, folder / "upload", limit)
            version = await run_in_threadpool(publish, folder)
            await run_in_threadpool(shutil.rmtree, folder)  # gigabytes take a while to delete
        return {**version.to_json([]), "jobs": jobs}

    return router
