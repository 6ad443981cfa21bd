"""What every request passes: its id, the check of access, its way to a route, and its line in the log."""

import asyncio
import logging
import re
import secrets
import time
from itertools import count

from opentelemetry.trace import SpanKind
from starlette.types import ASGIApp, Receive, Scope, Send

from tapwise_server import logs, tracing
from tapwise_server.api import errors
from tapwise_server.api.access import Access, caller
from tapwise_server.api.routes.calls import Calls
from tapwise_server.api.transport.exchange import Exchange
from tapwise_server.api.watchdog import Watchdog
from tapwise_server.errors import ForbiddenError, UnauthorizedError
from tapwise_server.serving.metrics import Metrics
from tapwise_server.settings import Settings

_CALL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/(infer|backward)")
_GONE = 499
_TRACE_HEADERS = ("traceparent", "tracestate")
RPC_METHOD = "tapwise.rpc_method"
"""In the scope of a request that came over gRPC."""
_REFUSALS_A_SECOND, _LONGEST_REFUSAL_SECONDS = 200, 1

log = logging.getLogger("tapwise_server.requests")


class Gateway:
    def __init__(
        self, routes: ASGIApp, calls: Calls, access: Access, metrics: Metrics, settings: Settings
    ) -> None:
        self._routes, self._calls, self.access, self._log_all = routes, calls, access, settings.access_log
        self._watchdog = Watchdog(access, calls.budget, settings.idle_seconds)
        self._responses, self._successes = metrics.responses, metrics.responses[200,]
        self._prefix, self._numbers = secrets.token_hex(6), count()
        self._next_refusal = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, f"{self._prefix}-{next(self._numbers)}")
        logs.request_id.set(exchange.id)
        call = _CALL.fullmatch(scope["path"]) if scope["method"] == "POST" else None
        if tracing.tracer is None or scope["path"].startswith("/v2/health/"):
            await self._handle(exchange, call)
            return
        parent = {name: value for name in _TRACE_HEADERS if (value := exchange.header(name.encode()))}
        with tracing.span(scope["method"], parent, SpanKind.SERVER) as span:
            try:
                await self._handle(exchange, call)
            finally:
                route = (
                    f"/v2/models/{{name}}/{call[3]}" if call else getattr(scope.get("route"), "path", None)
                )
                span.update_name(scope.get(RPC_METHOD) or f"{scope['method']} {route or ''}".strip())
                _describe(exchange, route)

    async def _handle(self, exchange: Exchange, call: re.Match[str] | None) -> None:
        scope, started = exchange.scope, time.monotonic()
        try:
            await self.access.check(exchange)
            watched = self._watchdog.watch(exchange, bool(call) or scope["method"] == "GET")
            try:
                if call:
                    await self._calls(exchange, *call.groups())
                else:
                    exchange.check = self.access.check
                    await self._routes(scope, exchange.receive, exchange.send)
            except asyncio.CancelledError:
                if watched.error is None or exchange.task is None or exchange.task.uncancel():
                    raise
                raise watched.error from None
            finally:
                self._watchdog.forget(exchange)
        except Exception as error:
            exchange.check = None
            if exchange.status and isinstance(error.__cause__, UnauthorizedError | ForbiddenError):
                error = error.__cause__  # Starlette wraps what is raised once an answer has begun
            if errors.is_unforeseen(error):
                log.exception("%s %s failed", scope["method"], scope["path"])
            if not exchange.status:
                refusal = errors.response(error, scope)
                await self._pace(error, refusal.status_code)
                await refusal(scope, exchange.receive, exchange.send)
            elif exchange.status == 200:
                await _break_off(exchange, error)
        finally:
            self._record(exchange, bool(call), time.monotonic() - started)

    async def _pace(self, error: Exception, status: int) -> None:
        """Clients that come straight back after a 429 would otherwise take all of the server's time."""
        if status == 429:
            error.__traceback__ = None  # it holds the request's body
            now = time.monotonic()
            wait = min(max(self._next_refusal - now, 0), _LONGEST_REFUSAL_SECONDS)
            self._next_refusal = now + wait + 1 / _REFUSALS_A_SECOND
            await asyncio.sleep(wait)

    def count(self, status: int) -> None:
        (self._successes if status == 200 else self._responses[status,]).count += 1

    def _record(self, exchange: Exchange, is_call: bool, seconds: float) -> None:
        scope, status = exchange.scope, exchange.status or _GONE
        self.count(status)
        if self._log_all or status >= 400 or not (is_call or scope["method"] == "GET"):
            fields = {"method": scope["method"], "path": scope["path"][:300], "status": status}
            fields |= {
                "ms": round(seconds * 1000, 3),
                "token": token.name if (token := caller(scope)) else None,
                "error": scope.get(errors.MESSAGE),
            }
            log.log(logging.ERROR if status == 500 else logging.INFO, "request", extra={"fields": fields})


async def _break_off(exchange: Exchange, error: Exception) -> None:
    """In mid-answer, only a cut connection can tell the client. A stream of events may end anywhere."""
    exchange.scope[errors.MESSAGE] = str(error)
    if exchange.is_event_stream and isinstance(error, UnauthorizedError | ForbiddenError):
        await exchange.send({"type": "http.response.body", "body": b": the token is no longer valid\n\n"})
    elif exchange.connection:
        exchange.connection.cut()
    else:
        raise error


def _describe(exchange: Exchange, route: str | None) -> None:
    scope, status = exchange.scope, exchange.status or _GONE
    attributes = {
        "http.request.method": scope["method"],
        "http.route": route,
        "http.response.status_code": status,
        "url.path": scope["path"][:300],
        "rpc.method": scope.get(RPC_METHOD),
        "tapwise.request_id": exchange.id,
    }
    tracing.describe(attributes, scope.get(errors.MESSAGE) if status >= 500 else None)
