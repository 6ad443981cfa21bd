"""The gRPC service. It hands each call to the gateway, for HTTP's own tokens, limits, metrics and logs."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from starlette.types import Message, Scope

from tapwise_lowering.errors import InputError, TapwiseError
from tapwise_server.api import errors
from tapwise_server.api.gateway import RPC_METHOD, Gateway
from tapwise_server.api.rpc import translation
from tapwise_server.api.rpc.definitions import MESSAGES, SERVICE
from tapwise_server.api.transport.exchange import WHOLE_ANSWER, Answer, Exchange
from tapwise_server.compat import MAX_HEADER_BYTES
from tapwise_server.errors import StalledError
from tapwise_server.settings import Settings

Context = grpc.aio.ServicerContext[bytes, bytes]
_Code = grpc.StatusCode
_CODES = {
    400: _Code.INVALID_ARGUMENT,
    401: _Code.UNAUTHENTICATED,
    403: _Code.PERMISSION_DENIED,
    404: _Code.NOT_FOUND,
    408: _Code.DEADLINE_EXCEEDED,
    409: _Code.FAILED_PRECONDITION,
    413: _Code.RESOURCE_EXHAUSTED,
    429: _Code.UNAVAILABLE,  # as Triton's full queue, and the one code that clients retry
    503: _Code.UNAVAILABLE,
}
_FORWARDED = ("authorization", "traceparent", "tracestate", "x-request-id")
_STREAM = "ModelStreamInfer"
IN_FLIGHT_A_STREAM = 32
_LOOK_SECONDS = 0.25
_MAX_DETAILS = 1000
"""Characters. Clients refuse trailers of more than 8 KiB, and a character may take nine bytes there."""


class _RefusedError(Exception):
    def __init__(self, status: int, body: bytes) -> None:
        self.details, self.status = str(json.loads(body)["error"]), status
        super().__init__(self.details)


class _Service:
    def __init__(self, gateway: Gateway, settings: Settings, host: str, closing: threading.Event) -> None:
        self._gateway, self._settings, self._host, self._closing = gateway, settings, host, closing

    def handler(self) -> grpc.GenericRpcHandler:
        """A stream is the same on the wire as one message, and lets its token be checked first."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            rpc: grpc.stream_unary_rpc_method_handler(partial(self._unary, rpc)) for rpc in translation.UNARY
        }
        methods[_STREAM] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _unary(self, rpc: str, _: object, context: Context) -> bytes:
        try:
            if rpc not in ("ServerLive", "ServerReady"):
                await self._admit(rpc, context)
            answer = await self._call(rpc, self._parsed(rpc, await self._read(context)), context)
        except _RefusedError as refusal:
            if rpc == "ModelReady" and refusal.status in (404, 503):  # as Triton: not ready, and no error
                return b""
            await context.abort(_CODES.get(refusal.status, _Code.INTERNAL), refusal.details[:_MAX_DETAILS])
        return answer

    async def _stream(self, _: object, context: Context) -> None:
        """Its requests run side by side, and are answered in order. A bad one does not end the stream."""
        calls: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue(IN_FLIGHT_A_STREAM)

        async def read(group: asyncio.TaskGroup) -> None:
            while isinstance(data := await context.read(), bytes):
                await calls.put(group.create_task(self._streamed(data, context)))
            await calls.put(None)

        async def write() -> None:
            while call := await calls.get():
                await context.write(await call)

        try:
            await self._admit(_STREAM, context)
            async with asyncio.TaskGroup() as group:
                reading, writing = group.create_task(read(group)), group.create_task(write())
                while not (await asyncio.wait([writing], timeout=_LOOK_SECONDS))[0]:
                    await self._admit(_STREAM, context)
                    if self._closing.is_set() and reading.cancel():  # those in hand are still answered
                        await calls.put(None)
        except* _RefusedError as raised:
            refusal: Any = raised.exceptions[0]
            context.set_code(_CODES.get(refusal.status, _Code.INTERNAL))
            context.set_details(refusal.details[:_MAX_DETAILS])

    async def _streamed(self, data: bytes, context: Context) -> bytes:
        message, reply = None, MESSAGES["ModelStreamInferResponse"]()
        try:
            message = self._parsed("ModelInfer", data)
            reply.infer_response = await self._call("ModelInfer", message, context)
        except _RefusedError as refusal:
            reply.error_message = refusal.details
            reply.infer_response = MESSAGES["ModelInferResponse"](
                id=message and message.id
            ).SerializeToString()
        return bytes(reply.SerializeToString())

    async def _admit(self, rpc: str, context: Context) -> None:
        """Whether the caller has a token at all. The gateway checks its scope, once the path is known."""
        scope = self._scope(rpc, translation.Request("GET", "/v2"), context)
        try:
            await self._gateway.access.check(Exchange(scope, _never, _nowhere, ""))
        except TapwiseError as error:
            raise self._refused(error) from None

    async def _read(self, context: Context) -> bytes:
        """gRPC tells nothing of a message until it is whole, so its whole time is limited."""
        try:
            async with asyncio.timeout(seconds := self._settings.deadline_seconds):
                data = await context.read()
        except TimeoutError:
            late = f"the request took over {seconds:g} s to arrive; --deadline-seconds sets the limit"
            raise self._refused(StalledError(late)) from None
        if not isinstance(data, bytes):
            raise self._refused(InputError("the call has no request message"))
        return data

    def _parsed(self, rpc: str, data: bytes) -> Any:
        try:
            return MESSAGES[f"{rpc}Request"].FromString(data)
        except DecodeError as error:
            raise self._refused(InputError(f"the request is no {rpc}Request: {error}")) from None

    async def _call(self, rpc: str, message: Any, context: Context) -> bytes:
        try:
            request = translation.request(rpc, message)
        except TapwiseError as error:
            raise self._refused(error) from None
        status, parts, answers = 200, [], list[Answer]()
        scope, left = self._scope(rpc, request, context), list(request.parts) or [b""]
        scope[WHOLE_ANSWER] = answers.append

        async def receive() -> Message:
            if not left:  # a call that is cancelled has its task cancelled
                return await _never()
            return {"type": "http.request", "body": left.pop(0), "more_body": bool(left)}

        async def send(sent: Message) -> None:
            nonlocal status
            status = sent.get("status", status)
            parts.append(sent.get("body", b""))

        await self._gateway(scope, receive, send)
        if status != 200:
            raise _RefusedError(status, b"".join(parts))
        return translation.response(rpc, answers[0] if answers else Answer(parts, []))

    def _scope(self, rpc: str, request: translation.Request, context: Context) -> Scope:
        given: Any = context.invocation_metadata() or ()
        headers = [(key.encode(), value.encode()) for key, value in given if key in _FORWARDED]
        if (seconds := context.time_remaining()) is not None:
            headers.append((b"request-timeout", b"%f" % max(seconds, 1e-6)))
        return {
            "type": "http",
            "method": request.method,
            "path": request.path,
            "query_string": b"",
            "headers": [*headers, *request.headers],
            "server": (self._host, 0),
            "state": {},
            RPC_METHOD: f"{SERVICE}/{rpc}",
        }

    def _refused(self, error: Exception) -> _RefusedError:
        """For what never reaches the gateway."""
        response = errors.response(error, {})
        self._gateway.count(response.status_code)
        return _RefusedError(response.status_code, bytes(response.body))


async def _never() -> Message:
    return await asyncio.Future[Message]()


async def _nowhere(_: Message) -> None:
    """A check of access sends nothing."""


@asynccontextmanager
async def serving(
    gateway: Gateway, settings: Settings, address: tuple[str, int], closing: threading.Event
) -> AsyncIterator[None]:
    """On the running event loop. At the end of the block, the calls in hand get their time to finish."""
    options = {
        "grpc.max_receive_message_length": min(settings.max_body_mb << 20, 2**31 - 1),
        "grpc.max_send_message_length": -1,
        "grpc.http2.max_frame_size": 2**24 - 1,  # the most; a tensor in frames of 16 KiB takes more CPU
        "grpc.absolute_max_metadata_size": MAX_HEADER_BYTES,
        "grpc.max_metadata_size": MAX_HEADER_BYTES,
        "grpc.max_allowed_incoming_connections": settings.max_connections,
        "grpc.server_handshake_timeout_ms": int(settings.header_seconds * 1000),
        "grpc.max_connection_idle_ms": 75_000,
        # A peer that answers no ping is cut, and its calls with it.
        "grpc.keepalive_time_ms": int(settings.idle_seconds * 1000),
        "grpc.keepalive_timeout_ms": int(settings.idle_seconds * 1000),
        "grpc.http2.ping_timeout_ms": int(settings.idle_seconds * 1000),
        "grpc.so_reuseport": 0,  # or a second server on the port would take half of the calls
    }
    host, port = address
    server = grpc.aio.server(
        handlers=[_Service(gateway, settings, host, closing).handler()],
        options=list(options.items()),
        maximum_concurrent_rpcs=settings.max_connections,
    )
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    if certificate := settings.tls_cert:
        pair = (settings.tls_key or certificate).read_bytes(), certificate.read_bytes()
        server.add_secure_port(target, grpc.ssl_server_credentials([pair]))
    else:
        server.add_insecure_port(target)
    await server.start()
    try:
        yield
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(settings.drain_seconds)
