"""The routes of the Open Inference Protocol: health, metadata and infer."""

from importlib import metadata
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from tapwise_server.api import body, messages
from tapwise_server.serving.models import Model, Models


def routes(models: Models, max_body: int) -> APIRouter:
    router = APIRouter(prefix="/v2")
    about = {"name": "tapwise", "version": metadata.version("tapwise"), "extensions": ["binary_tensor_data"]}

    def model_of(request: Request) -> Model:
        return models.get(request.path_params["name"], request.path_params.get("version"))

    @router.get("")
    async def server_metadata() -> dict[str, Any]:
        return about

    @router.get("/health/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @router.get("/health/ready")
    async def ready() -> dict[str, bool]:
        return {"live": True, "ready": True}  # the server accepts no connection until its models are loaded

    @router.get("/models/{name}/ready")
    @router.get("/models/{name}/versions/{version}/ready")
    async def model_ready(request: Request) -> dict[str, Any]:
        return {"name": model_of(request).name, "ready": True}

    @router.get("/models/{name}")
    @router.get("/models/{name}/versions/{version}")
    async def model_metadata(request: Request) -> dict[str, Any]:
        model = model_of(request)
        return {
            "name": model.name,
            "versions": [model.version],
            "platform": "tapwise_xla",
            "inputs": [messages.describe(spec) for spec in model.bundle.graph.inputs],
            "outputs": [messages.describe(spec) for spec in model.bundle.graph.outputs],
        }

    @router.post("/models/{name}/infer")
    @router.post("/models/{name}/versions/{version}/infer")
    async def infer(request: Request) -> Response:
        model, raw = model_of(request), await body.read(request, max_body)

        def answer() -> Response:
            inflated = body.inflate(raw, request.headers.get("content-encoding"), max_body)
            inference = messages.decode(
                model.bundle.graph, inflated, request.headers.get(messages.HEADER_LENGTH)
            )
            content, length = messages.encode(model, inference, model.bundle.run(inference.inputs))
            if length is None:
                return Response(content, media_type="application/json")
            return Response(
                content, headers={messages.HEADER_LENGTH: str(length)}, media_type="application/octet-stream"
            )

        return await run_in_threadpool(answer)  # so that health answers during a compile

    return router
