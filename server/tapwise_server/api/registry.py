"""The routes of the registry: models, versions, aliases and their files."""

from collections.abc import Iterator
from itertools import chain
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict

from tapwise_export import archive, storage
from tapwise_export.manifest import WEIGHTS
from tapwise_lowering.errors import InputError
from tapwise_server.api import body, paging
from tapwise_server.services import Services
from tapwise_server.serving.models import Models
from tapwise_server.store.versions import Version


class _Alias(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    version: int | str


def routes(services: Services, models: Models) -> APIRouter:
    router, registry = APIRouter(prefix="/api/v1"), services.store.registry

    def show_model(name: str) -> dict[str, Any]:
        return {"name": name, "versions": registry.numbers(name), "aliases": registry.aliases(name)}

    def show_version(version: Version) -> dict[str, Any]:
        aliases = registry.aliases(version.model)
        return version.to_json([alias for alias, number in aliases.items() if number == version.version])

    def delete(name: str, number: int | None) -> dict[str, Any]:
        deleted = registry.delete(name, number)
        models.unload([f"{name}@{each}" for each in deleted])
        return {"name": name, "deleted": deleted}

    @router.get("/models")
    def list_models(limit: paging.Limit = paging.DEFAULT, after: str = "") -> dict[str, Any]:
        return paging.page(registry.names(limit + 1, after), limit, str, show_model)

    @router.get("/models/{name}")
    def get_model(name: str) -> dict[str, Any]:
        return show_model(registry.get(name).model)

    @router.delete("/models/{name}")
    def delete_model(name: str) -> dict[str, Any]:
        if (model := registry.get(name).model) != name:
            raise InputError(f"{name} is one version. Delete it at /api/v1/models/{model}/versions/VERSION.")
        return delete(name, None)

    @router.get("/models/{name}/versions")
    def list_versions(
        name: str, limit: paging.Limit = paging.DEFAULT, after: paging.Number = None
    ) -> dict[str, Any]:
        found = registry.versions(registry.get(name).model, limit + 1, after or 0)
        return paging.page(found, limit, lambda version: version.version, show_version)

    @router.get("/models/{name}/versions/{version}")
    def get_version(name: str, version: str) -> dict[str, Any]:
        return show_version(registry.get(name, version))

    @router.delete("/models/{name}/versions/{version}")
    def delete_version(name: str, version: str) -> dict[str, Any]:
        return delete(name, registry.get(name, version).version)

    @router.get("/models/{name}/versions/{version}/bundle")
    def download_bundle(name: str, version: str) -> StreamingResponse:
        found = registry.get(name, version)
        return _attachment(services.bundles.zipped(found), f"{name}-{found.version}.zip", "application/zip")

    @router.get("/models/{name}/versions/{version}/weights")
    def download_weights(name: str, version: str) -> StreamingResponse:
        found = registry.get(name, version)

        def chunks() -> Iterator[bytes]:
            with services.bundles.opened(found) as bundle, services.store.scratch.folder() as folder:
                path = bundle.path / WEIGHTS
                if any(w.aliases or w.role == "constant" for w in bundle.manifest.weights.values()):
                    storage.write_tensors(path := folder / WEIGHTS, bundle.state_dict())
                yield from archive.chunks_of(path)

        return _attachment(chunks(), f"{name}-{found.version}.safetensors", "application/octet-stream")

    @router.put("/models/{name}/aliases/{alias}")
    async def set_alias(request: Request, name: str, alias: str) -> dict[str, Any]:
        wanted = body.validate(_Alias, await body.read_json(request)).version

        def move() -> dict[str, Any]:
            registry.set_alias(version := registry.get(name, wanted), alias)
            return show_version(version)

        return await run_in_threadpool(move)

    @router.delete("/models/{name}/aliases/{alias}")
    def delete_alias(name: str, alias: str) -> dict[str, Any]:
        registry.delete_alias(model := registry.get(name).model, alias)
        return show_model(model)

    @router.post("/store/collect")
    def collect() -> dict[str, int]:
        return services.collect()

    return router


def _attachment(chunks: Iterator[bytes], filename: str, media_type: str) -> StreamingResponse:
    first = next(chunks)  # now, while an error can still be answered
    disposition = f"attachment; filename*=UTF-8''{quote(filename, safe='')}"
    return StreamingResponse(
        chain([first], chunks), headers={"Content-Disposition": disposition}, media_type=media_type
    )
