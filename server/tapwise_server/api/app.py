"""The application. Every error is `{"error": "..."}`, which is all that the protocol's clients can read."""

import json

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tapwise_export.errors import summary
from tapwise_lowering.errors import TapwiseError
from tapwise_server.api import inference
from tapwise_server.errors import NotFoundError, TooLargeError
from tapwise_server.serving.models import Models

_STATUSES: dict[type[Exception], int] = {
    NotFoundError: 404,
    TooLargeError: 413,
    TapwiseError: 400,
    ClientDisconnect: 400,
}


async def _answer_error(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        status, message, headers = (
            error.status_code,
            f"{error.detail}: {request.method} {request.url.path}",
            error.headers,
        )
    else:
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
        message = f"the server failed: {summary(error, lines=1)}" if status == 500 else str(error)
    return Response(json.dumps({"error": message}), status, headers, media_type="application/json")


def create_app(models: Models, max_body: int) -> FastAPI:
    # No /docs: FastAPI's page loads its scripts from the network.
    app = FastAPI(title="Tapwise", openapi_url=None)
    app.include_router(inference.routes(models, max_body))
    for kind in (*_STATUSES, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app
