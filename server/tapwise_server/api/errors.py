"""Every error is `{"error": "..."}`, which is all that the inference protocol's clients can read."""

import errno
import json
from collections.abc import Mapping

import sqlalchemy as sa
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tapwise_export.errors import TooLargeError, summary
from tapwise_lowering.errors import TapwiseError
from tapwise_server.api.body import explain
from tapwise_server.errors import (
    ConflictError,
    NotAcceptableError,
    NotFoundError,
    ServingError,
    UnavailableError,
)
from tapwise_server.store.database import Outage

_STATUSES: dict[type[Exception], int] = {
    NotFoundError: 404,
    NotAcceptableError: 406,
    ConflictError: 409,
    TooLargeError: 413,
    ServingError: 500,
    UnavailableError: 503,
    TapwiseError: 400,
    ClientDisconnect: 400,
}
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def answer(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    headers = {"Retry-After": "2"} if status == 503 else headers
    return Response(json.dumps({"error": message}), status, headers, media_type="application/json")


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return answer(
            error.status_code, f"{error.detail}: {request.method} {request.url.path}", error.headers
        )
    if isinstance(error, RequestValidationError):
        return answer(400, explain(error.errors()[0]))
    if status := next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), None):
        return answer(status, str(error))
    cause = summary(error, lines=1)
    if getattr(error, "errno", None) in _NO_ROOM or (isinstance(error, Outage) and "disk is full" in cause):
        advice = "Nothing was stored. Free some space; `tapwise models collect` removes unused files."
        return answer(507, f"the server's disk is full ({cause}). {advice}")
    if isinstance(error, Outage):
        return answer(503, f"the database is unavailable: {cause}")
    if isinstance(error, sa.exc.DataError):
        return answer(400, f"a value of the request is not valid: {cause}")
    return answer(500, f"the server failed: {cause}")


def install(app: FastAPI) -> None:
    for kind in (
        *_STATUSES,
        *Outage,
        sa.exc.DataError,
        OSError,
        RequestValidationError,
        HTTPException,
        Exception,
    ):
        app.add_exception_handler(kind, _handle)
