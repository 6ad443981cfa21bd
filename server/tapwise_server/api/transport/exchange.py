"""One HTTP request and its answer, in plain ASGI. A model's calls take this way, past the framework."""

import asyncio
import math
import time
import zlib
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from tapwise_server.api.transport.body import WINDOW_BITS, check_size
from tapwise_server.compat import Connection
from tapwise_server.errors import BusyError
from tapwise_server.serving.payloads import Chunks

WHOLE_ANSWER = "tapwise.whole_answer"
"""In a scope: a function that takes a call's answer as it is, in place of ASGI's copies."""
_ID = b"x-request-id"
_ONE_WRITE = 1 << 16
_SLICE = 1 << 20
_ENCODINGS = {name.encode(): name for name in WINDOW_BITS}


class Answer(NamedTuple):
    parts: Sequence[bytes | memoryview]
    headers: list[tuple[bytes, bytes]]

    def compressed(self, encoding: str) -> "Answer":
        stream = zlib.compressobj(1, wbits=WINDOW_BITS[encoding])
        parts = [*map(stream.compress, self.parts), stream.flush()]
        return Answer(parts, [*self.headers, (b"content-encoding", encoding.encode())])


class Budget:
    """The bytes of all the bodies in hand."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0
        self.refused_at = -math.inf


class Exchange:
    check: Callable[["Exchange"], Awaitable[None]] | None = None
    """Asked again before each further chunk of a body or a streamed answer. It raises to end the request."""
    is_receiving = False
    """Whether the application waits for the body."""
    received = 0
    _has_body = False
    is_event_stream = False

    def __init__(self, scope: Scope, receive: Receive, send: Send, made_id: str) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.connection, self.task = Connection.of(scope), asyncio.current_task()
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.header(_ID)
        self.id = (
            given if given and len(given) <= 128 and given.isascii() and given.isprintable() else made_id
        )
        self.status = self.held = 0

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")

    async def receive(self) -> Message:
        if self._has_body:
            return await self._receive()
        if self.received and self.check:
            await self.check(self)
        self.is_receiving = True
        try:
            message = await self._receive()
        finally:
            self.is_receiving = False
        self.received += len(message.get("body", b""))
        self._has_body = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message.get("headers", ()), (_ID, self.id.encode())]
            self.is_event_stream = any(v.startswith(b"text/event-stream") for _, v in message["headers"])
        elif message.get("more_body") and self.check:
            await self.check(self)
        await self._send(message)

    async def read(self, limit: int, budget: Budget) -> Chunks:
        """Call `release` afterwards, whatever happens."""
        if self.connection and (body := self.connection.whole_body(self.scope)) is not None:
            self._has_body, self.received = True, len(body)
            check_size(len(body), limit, "--max-body-mb")
            self.hold(len(body), budget)
            return Chunks([body] if body else [])
        expected, parts = int(self.headers.get(b"content-length", 0)), []
        while True:
            check_size(max(expected, self.held), limit, "--max-body-mb")
            self._check_room(max(expected, self.held), budget)
            message = await self.receive()
            if message["type"] != "http.request":
                raise ClientDisconnect
            if chunk := message.get("body"):
                parts.append(chunk)
                self.held += len(chunk)
                budget.held += len(chunk)
            if not message.get("more_body"):
                check_size(self.held, limit, "--max-body-mb")
                return Chunks(parts)

    def hold(self, size: int, budget: Budget) -> None:
        """Count the body as this large from now on, as once it is inflated."""
        self._check_room(size, budget)
        budget.held, self.held = budget.held + size - self.held, size

    def _check_room(self, size: int, budget: Budget) -> None:
        """A request that is alone always has room."""
        if (others := budget.held - self.held) and others + size > budget.limit:
            budget.refused_at = time.monotonic()
            raise BusyError(f"the requests in hand hold over {budget.limit} bytes; --max-queue-mb sets it")

    def release(self, budget: Budget) -> None:
        budget.held -= self.held

    def wanted_encoding(self) -> str | None:
        """Only if it is the one named. Most clients list several unasked, and tensors shrink slowly."""
        named = self.headers.get(b"accept-encoding")
        return _ENCODINGS.get(named.strip().lower()) if named else None

    async def answer(self, answer: Answer, *more: tuple[bytes, bytes]) -> None:
        """With `more` headers."""
        size = sum(map(len, answer.parts))
        headers = [*answer.headers, *more, (b"content-length", b"%d" % size), (_ID, self.id.encode())]
        self.status, connection = 200, self.connection
        if take := self.scope.get(WHOLE_ANSWER):
            take(Answer(answer.parts, headers))
            return
        if size <= _ONE_WRITE and connection and connection.answer_at_once(self.scope, headers, answer.parts):
            return
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        for view in (memoryview(part) for part in answer.parts):
            for start in range(0, len(view), _SLICE):
                part = view[start : start + _SLICE]
                body = part if connection else bytes(part)  # ASGI promises only to take bytes
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
        await self._send({"type": "http.response.body"})


class DisconnectWatch:
    """If the client goes, the block ends with `ClientDisconnect`, and its queued work is dropped."""

    __slots__ = ("_exchange", "_is_lost", "_receiving", "_task")

    def __init__(self, exchange: Exchange) -> None:
        """For a request whose body has been read."""
        self._exchange, self._is_lost, self._task = exchange, False, exchange.task

    def __enter__(self) -> None:
        if (connection := self._exchange.connection) is None:
            self._receiving = asyncio.create_task(self._until_lost())
        elif not connection.watch(self._lost):
            raise ClientDisconnect

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if (connection := self._exchange.connection) is None:
            self._receiving.cancel()
        else:
            connection.on_lost = None
        if kind is asyncio.CancelledError and self._is_lost and self._task and not self._task.uncancel():
            raise ClientDisconnect from None

    async def _until_lost(self) -> None:
        while (await self._exchange.receive())["type"] != "http.disconnect":
            pass
        self._lost()

    def _lost(self) -> None:
        self._is_lost = True
        if self._task:
            self._task.cancel()
