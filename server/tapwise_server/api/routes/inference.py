"""The Open Inference Protocol and Triton's extensions, but for the calls themselves."""

from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse

from tapwise_export.format.validation import validate
from tapwise_export.verify import rows
from tapwise_lowering.errors import InputError
from tapwise_server.api.protocol import messages, schemas
from tapwise_server.api.transport import body
from tapwise_server.errors import ConflictError, UnavailableError
from tapwise_server.jobs.services import Services
from tapwise_server.serving.model_cache import ModelCache
from tapwise_server.store.versions import Version

Route = Callable[..., Any]
EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration", "model_repository", "statistics"]
_READY_SECONDS = 2
"""Enough to load a small model whose executables are there."""


def routes(services: Services, models: ModelCache) -> APIRouter:
    router, registry = APIRouter(prefix="/v2", tags=["inference"]), services.store.registry
    about = {"name": "tapwise", "version": metadata.version("tapwise"), "extensions": EXTENSIONS}

    async def version_of(request: Request) -> Version:
        return await models.resolve(request.path_params["name"], request.path_params.get("version"))

    def of_a_version(ending: str, schema: Any, **options: Any) -> Callable[[Route], Route]:
        def register(function: Route) -> Route:
            for start in ("/models/{name}", "/models/{name}/versions/{version}"):
                router.get(
                    start + ending, response_model=schema, response_model_exclude_none=True, **options
                )(function)
            return function

        return register

    @router.get("", response_model=schemas.ServerMetadata)
    async def server_metadata() -> Any:
        """The server's name, version and extensions."""
        return about

    @router.get("/health/live", response_model=schemas.Health, response_model_exclude_none=True)
    async def live() -> Any:
        """Whether the process answers."""
        return {"live": True}

    @router.get("/health/ready", response_model=schemas.Health)
    async def ready() -> Any:
        """The server accepts no connection until the folders that it was given are loaded."""
        return {"live": True, "ready": True}

    @router.get("/models/stats", response_model=schemas.Statistics)
    async def all_statistics() -> Any:
        """Of every version that this process has loaded. A model named `stats` is `stats@latest`."""
        return {"model_stats": [each.to_json() for each in models.metrics.versions()]}

    @of_a_version("/stats", schemas.Statistics)
    async def statistics(request: Request) -> Any:
        """Of one version, or with none named, of each that this process has loaded."""
        own = models.metrics.of(version := await version_of(request))
        is_bare = request.path_params == {"name": version.model}
        found = (
            [t for t in models.metrics.versions() if t.version.model == version.model] if is_bare else [own]
        )
        found.sort(key=lambda each: each.version.version)
        return {"model_stats": [each.to_json() | {"name": request.path_params["name"]} for each in found]}

    @of_a_version("/ready", schemas.Readiness, responses={503: {"model": schemas.Readiness | schemas.Error}})
    async def model_ready(version: Annotated[Version, Depends(version_of)], wait: bool = False) -> Any:
        """Starts loading the version, and answers 503 until its declared shapes are compiled and warm.

        With `wait`, it waits for that as long as a request would, and an unloaded model answers 409.
        """
        try:
            await models.get(version, services.settings.deadline_seconds if wait else _READY_SECONDS)
        except (UnavailableError, ConflictError) as error:
            if wait and isinstance(error, ConflictError):
                raise
            return JSONResponse(
                {"name": version.model, "ready": False, "error": str(error)}, 503, {"Retry-After": "2"}
            )
        return {"name": version.model, "ready": True}

    @of_a_version("", schemas.ModelMetadata)
    def model_metadata(name: str, version: Annotated[Version, Depends(version_of)]) -> Any:
        """Inputs and outputs, with −1 for a dynamic axis."""
        manifest, graph, processing_spec = services.bundles.outline(version)
        return {
            "name": name,  # with its @VERSION, since perf_analyzer calls the name that it reads here
            "versions": [str(number) for number in registry.numbers(version.model)],
            "platform": f"tapwise_{manifest.engine}",
            "inputs": [messages.describe(spec) for spec in graph.inputs],
            "outputs": [messages.describe(spec) for spec in graph.outputs],
            "parameters": {
                "version": str(version.version),
                "engine": manifest.engine,
                **(processing_spec.parameters if processing_spec else {}),
            },
        }

    @of_a_version("/config", schemas.ModelConfig)
    def model_config(name: str, version: Annotated[Version, Depends(version_of)]) -> Any:
        """As Triton's. With a `max_batch_size` above 0, the shapes leave the batch out."""
        described = model_metadata(name, version)
        batches = rows.batch_axis(services.bundles.outline(version).manifest) is not None
        config = {key: described[key] for key in ("name", "platform")}
        for side in ("input", "output"):
            config[side] = [
                {"name": t["name"], "data_type": f"TYPE_{t['datatype']}", "dims": t["shape"][batches:]}
                for t in described[f"{side}s"]
            ]
        config |= {"backend": "tapwise", "max_batch_size": services.settings.max_batch * batches}
        return config | ({"dynamic_batching": {"max_queue_delay_microseconds": 0}} if batches else {})

    def index() -> Iterator[dict[str, str]]:
        for name in registry.names():
            for version in registry.versions(name):
                if models.ready(version):
                    state, reason = "READY", ""
                elif models.is_loading(version):
                    state, reason = "LOADING", ""
                else:
                    state = "UNAVAILABLE"
                    reason = "unloaded" if name in models.withdrawn else "it loads at its first request"
                yield {"name": name, "version": str(version.version), "state": state, "reason": reason}

    @router.post(
        "/repository/index",
        response_model=list[schemas.RepositoryEntry],
        openapi_extra=schemas.json_body(schemas.IndexRequest, required=False),
    )
    def repository_index(given: body.Json) -> Any:
        """Every version, and its state in this process."""
        only_ready = validate(schemas.IndexRequest, given).ready
        return [entry for entry in index() if entry["state"] == "READY" or not only_ready]

    @router.post("/repository/models/{name}/load", response_class=Response)
    async def load(name: str, given: body.Json) -> Response:
        """Load a version in this process, and wait until it is ready."""
        if validate(schemas.LoadRequest, given).parameters:
            raise InputError("a load takes no config and no files. Add a model with `tapwise push`.")
        models.withdrawn.discard((version := await models.resolve(name)).model)
        await models.get(version, services.settings.deadline_seconds)
        return Response()

    @router.post("/repository/models/{name}/unload", response_class=Response)
    async def unload(name: str) -> Response:
        """Free a model's memory in this process. It answers 409 until it is loaded again.

        `NAME@VERSION` frees only that version, which loads again at its next request.
        """
        version = await models.resolve(name)
        if name == version.model:
            models.withdrawn.add(name)
        models.unload(version.model, None if name == version.model else [version.version])
        return Response()

    return router
