"""The routes of the Open Inference Protocol: health, metadata and infer."""

from importlib import metadata
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from tapwise_server.api import body, messages
from tapwise_server.errors import UnavailableError
from tapwise_server.services import Services
from tapwise_server.serving.models import Models
from tapwise_server.store.versions import Version

_READY_SECONDS = 2
"""Enough to load a small model whose executables are there."""


def routes(services: Services, models: Models) -> APIRouter:
    router, max_body = APIRouter(prefix="/v2"), services.settings.max_body_mb << 20
    about = {"name": "tapwise", "version": metadata.version("tapwise"), "extensions": ["binary_tensor_data"]}

    def version_of(request: Request) -> Version:
        return models.resolve(request.path_params["name"], request.path_params.get("version"))

    @router.get("")
    async def server_metadata() -> dict[str, Any]:
        return about

    @router.get("/health/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @router.get("/health/ready")
    async def ready() -> dict[str, bool]:
        return {"live": True, "ready": True}  # the server accepts no connection until its folders are loaded

    @router.get("/models/{name}/ready")
    @router.get("/models/{name}/versions/{version}/ready")
    def model_ready(request: Request) -> Response:
        version = version_of(request)
        try:
            models.get(version, _READY_SECONDS)
        except UnavailableError as error:
            return JSONResponse({"name": version.model, "ready": False, "error": str(error)}, 503)
        return JSONResponse({"name": version.model, "ready": True})

    @router.get("/models/{name}")
    @router.get("/models/{name}/versions/{version}")
    def model_metadata(request: Request) -> dict[str, Any]:
        version = version_of(request)
        graph = services.bundles.graph(version)
        return {
            "name": version.model,
            "versions": [str(number) for number in services.store.registry.numbers(version.model)],
            "platform": "tapwise_xla",
            "inputs": [messages.describe(spec) for spec in graph.inputs],
            "outputs": [messages.describe(spec) for spec in graph.outputs],
        }

    @router.post("/models/{name}/infer")
    @router.post("/models/{name}/versions/{version}/infer")
    async def infer(request: Request) -> Response:
        raw = await body.read(request, max_body)

        def answer() -> Response:
            version = version_of(request)
            inflated = body.inflate(raw, request.headers.get("content-encoding"), max_body)
            length_header = request.headers.get(messages.HEADER_LENGTH)
            inference = messages.decode(services.bundles.graph(version), inflated, length_header)
            runner = models.get(version, services.settings.compile_wait_seconds).runner
            content, length = messages.encode(version, inference, runner.run(inference.inputs))
            if length is None:
                return Response(content, media_type="application/json")
            return Response(
                content, headers={messages.HEADER_LENGTH: str(length)}, media_type="application/octet-stream"
            )

        return await run_in_threadpool(answer)  # so that health answers during a compile

    return router
