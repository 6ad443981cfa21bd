"""The routes of the registry: models, versions, aliases and their files."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from tapwise_export.format import archive, storage
from tapwise_export.format.manifest import WEIGHTS
from tapwise_export.format.validation import validate
from tapwise_lowering.errors import InputError
from tapwise_server.api.protocol import schemas
from tapwise_server.api.routes import paging
from tapwise_server.api.transport import body
from tapwise_server.errors import ConflictError
from tapwise_server.jobs.kinds import evaluating, predicting, training
from tapwise_server.jobs.services import Services
from tapwise_server.serving.model_cache import ModelCache
from tapwise_server.store.scores import DetailedScore
from tapwise_server.store.store import Store
from tapwise_server.store.versions import Version

_USES = {training.KIND: "trains", predicting.KIND: "runs", evaluating.KIND: "evaluates"}


def routes(services: Services, models: ModelCache) -> APIRouter:
    router, registry = APIRouter(prefix="/api/v1", tags=["registry"]), services.store.registry

    def show_model(name: str) -> dict[str, Any]:
        return {
            "name": name,
            "versions": registry.numbers(name),
            "aliases": registry.aliases(name),
            "latest": registry.latest(name),
            "candidates": registry.candidates(name),
            "previous": registry.previous(name),
        }

    show_version = partial(describe, services.store)

    def delete(name: str, number: int | None) -> dict[str, Any]:
        for job in chain.from_iterable(map(services.job_queue.active, _USES)):
            if job.request["model"] == name and number in (None, job.request["version"]):
                raise ConflictError(
                    f"job {job.id} {_USES[job.kind]} {name}@{job.request['version']}. "
                    "Cancel it, or wait for it."
                )
        deleted = registry.delete(name, number)
        models.unload(name, deleted)
        if number is None:
            models.withdrawn.discard(name)
        for each in deleted:
            models.metrics.forget(f"{name}@{each}")
        return {"name": name, "deleted": deleted, "latest": registry.latest(name)}

    @router.get("/models", response_model=schemas.Page[schemas.Model])
    def list_models(limit: paging.Limit = paging.DEFAULT, after: paging.Name = "") -> Any:
        """By name."""
        return paging.page(registry.names(limit + 1, after), limit, str, show_model)

    @router.get("/models/{name}", response_model=schemas.Model)
    def get_model(name: str) -> Any:
        """Its versions and aliases."""
        return show_model(registry.get(name).model)

    @router.delete("/models/{name}", response_model=schemas.Deleted)
    def delete_model(name: str) -> Any:
        """Every version and alias."""
        if (model := registry.get(name).model) != name:
            raise InputError(f"{name} is one version. Delete it at /api/v1/models/{model}/versions/VERSION.")
        return delete(name, None)

    @router.get("/models/{name}/versions", response_model=schemas.Page[schemas.Version])
    def list_versions(name: str, limit: paging.Limit = paging.DEFAULT, after: paging.Number = None) -> Any:
        """Oldest first."""
        found = registry.versions(registry.get(name).model, limit + 1, after or 0)
        return paging.page(found, limit, lambda version: version.version, show_version)

    @router.get("/models/{name}/versions/{version}", response_model=schemas.Version)
    def get_version(name: str, version: str) -> Any:
        """By number, alias or `latest`."""
        return show_version(registry.get(name, version))

    @router.get("/models/{name}/versions/{version}/report", response_model=schemas.VersionReport)
    def get_report(name: str, version: str) -> Any:
        """How closely it was verified, and what is compiled for it."""
        manifest, graph, processing_spec = services.bundles.outline(found := registry.get(name, version))
        return {
            "engine": manifest.engine,
            "inputs": [{"name": spec.name, "type": spec.describe()} for spec in graph.inputs],
            "outputs": [{"name": spec.name, "type": spec.describe()} for spec in graph.outputs],
            "takes_files": processing_spec is not None,
            "sample_source": manifest.sample_source,
            "formats": manifest.to_json()["formats"],
            "executables": [report.to_json() for report in services.executables.of_graph(found.graph)],
        }

    @router.get("/models/{name}/versions/{version}/scores", response_model=schemas.Page[DetailedScore])
    def list_scores(name: str, version: str) -> Any:
        """Oldest first, with each class's scores, the confusion matrix and the worst files."""
        return {"items": services.store.scores.detailed(registry.get(name, version)), "next": None}

    @router.post("/models/{name}/versions/{version}/promote", response_model=schemas.Version)
    def promote(name: str, version: str) -> Any:
        """Make it the version that the bare name means. Promoting an earlier version rolls back."""
        return show_version(registry.promote(registry.get(name, version)))

    @router.delete("/models/{name}/versions/{version}", response_model=schemas.Deleted)
    def delete_version(name: str, version: str) -> Any:
        """Refused while an alias names it, or a job trains, runs or evaluates it."""
        return delete(name, registry.get(name, version).version)

    @router.get("/models/{name}/versions/{version}/bundle", **schemas.streams("application/zip"))
    def download_bundle(name: str, version: str) -> StreamingResponse:
        """As a zip file."""
        found = registry.get(name, version)
        return attachment(services.bundles.zipped(found), f"{name}-{found.version}.zip", "application/zip")

    @router.get("/models/{name}/versions/{version}/weights", **schemas.streams("application/octet-stream"))
    def download_weights(name: str, version: str) -> StreamingResponse:
        """As safetensors, under the names of the state_dict."""
        found = registry.get(name, version)

        def chunks() -> Iterator[bytes]:
            with services.bundles.opened(found) as bundle, services.store.scratch.folder() as folder:
                path = bundle.path / WEIGHTS
                if any(w.aliases or w.role == "constant" for w in bundle.manifest.weights.values()):
                    storage.write_tensors(path := folder / WEIGHTS, bundle.state_dict())
                yield from archive.chunks_of(path)

        return attachment(chunks(), f"{name}-{found.version}.safetensors", "application/octet-stream")

    @router.put(
        "/models/{name}/aliases/{alias}",
        response_model=schemas.Version,
        openapi_extra=schemas.json_body(schemas.AliasRequest),
    )
    def set_alias(name: str, alias: str, given: body.Json) -> Any:
        """Create or move it."""
        version = registry.get(name, validate(schemas.AliasRequest, given).version)
        registry.set_alias(version, alias)
        return show_version(version)

    @router.delete("/models/{name}/aliases/{alias}", response_model=schemas.Model)
    def delete_alias(name: str, alias: str) -> Any:
        """Its version stays."""
        registry.delete_alias(model := registry.get(name).model, alias)
        return show_model(model)

    @router.post("/store/collect", response_model=schemas.Collected)
    def collect() -> Any:
        """Remove the files, executables and checkpoints that nothing needs."""
        return services.collect()

    return router


def describe(store: Store, version: Version) -> schemas.Version:
    aliases = store.registry.aliases(version.model)
    return schemas.Version(
        **vars(version),
        aliases=[alias for alias, number in aliases.items() if number == version.version],
        latest=store.registry.latest(version.model) == version.version,
        candidate=version.is_candidate,
        scores=store.scores.of(version),
    )


def attachment(chunks: Iterator[bytes], filename: str, media_type: str) -> StreamingResponse:
    first = next(chunks)  # now, while an error can still be answered
    disposition = f"attachment; filename*=UTF-8''{quote(filename, safe='')}"
    return StreamingResponse(
        chain([first], chunks), headers={"Content-Disposition": disposition}, media_type=media_type
    )
