"""Every error is `{"error": "..."}`, which is all that the inference protocol's clients can read."""

import json

import sqlalchemy as sa
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from tapwise_export.errors import DoesNotFitError, OutOfMemoryError, TooLargeError, summary
from tapwise_export.format.validation import explain
from tapwise_lowering.errors import TapwiseError
from tapwise_server import errors
from tapwise_server.store.database import Outage
from tapwise_server.store.writing import NO_ROOM, WriteError

MESSAGE = "tapwise.error"
"""Where a request's scope keeps what it was told, for the log."""
MAX_MESSAGE = 4000
_STATUSES: dict[type[Exception], int] = {
    errors.UnauthorizedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.NotAcceptableError: 406,
    errors.StalledError: 408,
    errors.ConflictError: 409,
    TooLargeError: 413,
    DoesNotFitError: 413,
    errors.BusyError: 429,
    errors.ServingError: 500,
    errors.UnavailableError: 503,
    OutOfMemoryError: 503,
    TapwiseError: 400,
    ClientDisconnect: 499,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "2"},
}
_FORESEEN = (*_STATUSES, *Outage, sa.exc.DataError, RequestValidationError, HTTPException)


def is_unforeseen(error: Exception) -> bool:
    return not isinstance(error, _FORESEEN) and getattr(error, "errno", None) not in NO_ROOM


def response(error: Exception, scope: Scope) -> Response:
    status, message = _described(error, scope)
    scope[MESSAGE] = message = message[:MAX_MESSAGE]
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)
    return Response(json.dumps({"error": message}), status, headers, media_type="application/json")


def _described(error: Exception, scope: Scope) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, f"{error.detail}: {scope['method']} {scope['path']}"
    if isinstance(error, RequestValidationError):
        return 400, explain(error.errors()[0])
    if status := next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), None):
        return status, str(error) or "the client has gone"
    cause = str(error) if isinstance(error, WriteError) else summary(error, lines=1)
    if is_database := isinstance(error, Outage) and "disk is full" in cause:
        cause = f"cannot write to the database: {cause}"
    if is_database or getattr(error, "errno", None) in NO_ROOM:
        advice = "Nothing was stored. Free some space; `tapwise models collect` removes unused files."
        return 507, f"the server's disk is full ({cause}). {advice}"
    if isinstance(error, Outage):
        return 503, f"the database is unavailable: {cause}"
    if isinstance(error, sa.exc.DataError):
        return 400, f"a value of the request is not valid: {cause}"
    return 500, f"the server failed: {cause}"


async def _handle(request: Request, error: Exception) -> Response:
    return response(error, request.scope)


def install(app: FastAPI) -> None:
    for kind in (*_FORESEEN, Exception):
        app.add_exception_handler(kind, _handle)
