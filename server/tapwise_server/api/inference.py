"""The routes of the Open Inference Protocol: health, metadata and infer."""

from functools import partial
from importlib import metadata
from typing import Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from tapwise_export.media.formats import NO_PROCESSING
from tapwise_export.media.predictor import Predictor
from tapwise_lowering.errors import InputError
from tapwise_server.api import body, files, messages
from tapwise_server.errors import UnavailableError
from tapwise_server.services import Services
from tapwise_server.serving.models import Models, WouldWaitError
from tapwise_server.store.versions import Version

_WAITING_THREADS = 32
_READY_SECONDS = 2
"""Enough to load a small model whose executables are there."""


def routes(services: Services, models: Models) -> APIRouter:
    router, max_body = APIRouter(prefix="/v2"), services.settings.max_body_mb << 20
    waiting_room = CapacityLimiter(_WAITING_THREADS)
    about = {"name": "tapwise", "version": metadata.version("tapwise"), "extensions": ["binary_tensor_data"]}

    def version_of(request: Request) -> Version:
        return models.resolve(request.path_params["name"], request.path_params.get("version"))

    def predictor(version: Version, may_wait: bool) -> Predictor:
        if (layout := services.bundles.layout(version)) is None:
            raise InputError(f"{version}: {NO_PROCESSING}")
        return Predictor(
            layout, partial(models.run, version, may_wait=may_wait), services.settings.max_pixels
        )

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
        graph, layout = services.bundles.graph(version), services.bundles.layout(version)
        return {
            "name": version.model,
            "versions": [str(number) for number in services.store.registry.numbers(version.model)],
            "platform": "tapwise_xla",
            "inputs": [messages.describe(spec) for spec in graph.inputs],
            "outputs": [messages.describe(spec) for spec in graph.outputs],
            "parameters": {
                "version": str(version.version),
                **({"formats": ",".join(layout.formats)} if layout else {}),
            },
        }

    @router.post("/models/{name}/infer")
    @router.post("/models/{name}/versions/{version}/infer")
    async def infer(request: Request) -> Response:
        raw = await body.read(request, max_body)

        def answer(may_wait: bool) -> Response:
            version = version_of(request)
            inflated = body.inflate(raw, request.headers.get("content-encoding"), max_body)
            if files.is_file(inflated, request.headers):
                return files.answer_body(
                    version, predictor(version, may_wait), inflated, request.headers.get("accept", "")
                )
            message, tail = messages.read(inflated, request.headers.get(messages.HEADER_LENGTH))
            if message and any(entry.datatype == "BYTES" for entry in message.inputs):
                content, length = files.answer_bytes(version, predictor(version, may_wait), message, tail)
            else:
                inference = messages.decode(services.bundles.graph(version), message, tail)
                results = models.run(version, inference.inputs, may_wait)
                content, length = messages.encode(version, inference, results)
            if length is None:
                return Response(content, media_type="application/json")
            return Response(
                content, headers={messages.HEADER_LENGTH: str(length)}, media_type="application/octet-stream"
            )

        try:
            return await run_in_threadpool(answer, False)
        except WouldWaitError:  # on threads of their own, or they would starve every other request
            return await to_thread.run_sync(answer, True, limiter=waiting_room)

    return router
