"""Every use of uvicorn's private parts. They speed up `tapwise serve`, and limit its connections."""

import asyncio
import fcntl
import json
import logging
import resource
import socket
import termios
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import uvicorn
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

_KEY = "tapwise.connection"
_AT_ONCE = 128
_PAUSE_SECONDS = 1
_TICKS_A_SWEEP = 5
"""uvicorn ticks ten times a second."""
_PROBE_SECONDS = 0.01
MAX_HEADER_BYTES = 1 << 16

log = logging.getLogger(__name__)


class Limits(NamedTuple):
    header_seconds: float = 20
    idle_seconds: float = 30
    connections: int = 4096


class _Resumed:
    """A transport for an answer whose first byte has been sent."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._sent = transport, 1

    def write(self, data: bytes) -> None:
        self._transport.write(data[self._sent :])
        self._sent = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, less the copies and the tasks that a model's calls cannot afford."""

    on_lost: Callable[[], None] | None = None
    _head_bytes = 0
    """Of a request's line and headers, until they are whole."""
    _answered_at: float | None = None
    """Of its last request, while no byte of the next has come."""
    _is_half_closed = False
    _unsent = 0

    @staticmethod
    def of(scope: Scope) -> "Connection | None":
        """None under any other ASGI server."""
        found: Connection | None = scope["state"].get(_KEY)
        return found

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.app_state = {**self.app_state, _KEY: self}
        self.opened_at = self._waiting_since = self._sent_at = time.monotonic()
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state = {}
        if self.on_lost:
            self.on_lost()

    def watch(self, on_lost: Callable[[], None]) -> bool:
        """False if it is lost already."""
        if self.transport.is_closing():
            return False
        self.on_lost = on_lost
        self.flow.resume_reading()  # or it would never be seen to close
        return True

    @property
    def is_idle(self) -> bool:
        """It has no request in hand, and no answer on its way."""
        has_request = self.cycle is not None and not self.cycle.response_complete
        return not (has_request or self.transport.is_closing() or self.transport.get_write_buffer_size())

    def cut(self) -> None:
        """At once. Closing would wait for a reader that may never come."""
        if self.cycle is not None:
            self.cycle.disconnected = True
        self.transport.abort()

    def sweep(self, limits: Limits, now: float) -> None:
        """Ends it if its client has stalled. The gateway watches a body that the application waits for."""
        if self._is_half_closed:
            self._cut_if_gone()
        unsent = self.transport.get_write_buffer_size()
        unsent = (unsent or self.flow.write_paused) and unsent + self._in_the_kernel() + 1
        if not unsent or unsent != self._unsent:
            self._unsent, self._sent_at = unsent, now
        elif now - self._sent_at > limits.idle_seconds:
            log.info("An answer was not read for %g s, so its connection is cut", limits.idle_seconds)
            self.cut()
        if self._answered_at is not None and now - self._answered_at > self.timeout_keep_alive:
            self.transport.close()
        elif self._answered_at is not None or not self.is_idle:
            self._waiting_since = now
        elif now - self._waiting_since > limits.header_seconds:
            if self._head_bytes and self.headers is not None:
                late = (
                    f"the request's headers took over {limits.header_seconds:g} s; --header-seconds sets it"
                )
                self.transport.write(refusal(408, late))
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        cycle, self._answered_at = self.cycle, None
        super().data_received(data)
        if self.cycle is not cycle:
            self._head_bytes = 0
        elif cycle is None or self.scope is not cycle.scope:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEADER_BYTES and self.is_idle:
                self.transport.write(refusal(431, f"the request's headers are over {MAX_HEADER_BYTES} bytes"))
                self.transport.close()

    def on_response_complete(self) -> None:
        """The sweep ends a silent connection, where uvicorn would set a timer for each request."""
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
        else:
            self._answered_at = time.monotonic()
            self.flow.resume_reading()

    def eof_received(self) -> bool | None:  # type: ignore[override]
        """A client that has only stopped sending looks like one that has gone, until a byte is sent to it."""
        cycle = self.cycle
        if cycle is None or cycle.more_body or cycle.response_complete or self.scheme == "https":
            return None
        if not self._is_half_closed:
            self._is_half_closed, cycle.keep_alive = True, False
            if not (cycle.response_started or self.pipeline):
                self.transport.write(b"H")  # as every answer starts
                cycle.transport = _Resumed(self.transport)  # type: ignore[assignment]
                self.loop.call_later(_PROBE_SECONDS, self._cut_if_gone)
        return True

    def _cut_if_gone(self) -> None:
        own = self.transport.get_extra_info("socket")
        if not self.transport.is_closing() and own.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.cut()

    def _in_the_kernel(self) -> int:
        """Unsent bytes. A slow reader drains megabytes of these before the transport's own buffer moves."""
        try:
            found = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        except (OSError, ValueError, AttributeError):  # it has just been closed
            return 0
        return int.from_bytes(found, "little")

    def on_body(self, body: bytes) -> None:
        if not self.cycle.body:  # empty bytes take a chunk as it is, and a bytearray copies it twice
            self.cycle.body = b""  # type: ignore[assignment]
        super().on_body(body)

    def whole_body(self, scope: Scope) -> bytes | None:
        """Takes the request's body, if all of it has come."""
        cycle = self.cycle
        if cycle.scope is not scope or cycle.more_body or cycle.disconnected:
            return None
        body, cycle.body = bytes(cycle.body), bytearray()
        cycle.message_event.clear()
        return body

    def answer_at_once(
        self, scope: Scope, headers: Iterable[tuple[bytes, bytes]], parts: Sequence[bytes | memoryview]
    ) -> bool:
        """A whole 200 in one write, with headers that need no check. False if it must go by ASGI."""
        cycle = self.cycle
        if cycle.scope is not scope or not cycle.keep_alive or cycle.disconnected or self.flow.write_paused:
            return False
        lines = b"\r\n".join(map(b": ".join, (*cycle.default_headers, *headers)))
        self.transport.write(b"".join([b"HTTP/1.1 200 OK\r\n", lines, b"\r\n\r\n", *parts]))
        cycle.response_started = cycle.response_complete = True
        self.on_response_complete()
        return True


def refusal(status: int, message: str) -> bytes:
    """A whole answer, for a connection that has no request to give the application."""
    body = json.dumps({"error": message}).encode()
    head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n" % len(body)
    return STATUS_LINE[status] + head + b"retry-after: 1\r\n" * (status == 503) + b"\r\n" + body


class Listener(uvicorn.Server):
    """uvicorn's server, with every waiting connection accepted at once.

    uvloop accepts one in each turn of the loop. Under load a health check would wait seconds behind others.
    """

    def __init__(
        self,
        config: uvicorn.Config,
        listening: socket.socket,
        on_shutdown: Callable[[], None],
        limits: Limits = Limits(),  # noqa: B008
        beside: AbstractAsyncContextManager[Any] | None = None,
    ) -> None:
        """`beside` is another server for the same event loop. It starts and drains with this one."""
        super().__init__(config)
        self._limits, self._beside = limits, beside or nullcontext()
        self.on_ready: Callable[[], object] = lambda: None
        self._socket, self._on_shutdown = listening, on_shutdown
        self._opening: set[asyncio.Task[None]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        await self._beside.__aenter__()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # the store and the database need some
        self._most = min(self._limits.connections, descriptors * 3 // 4)
        self._socket.setblocking(False)
        self._socket.listen(self.config.backlog)
        self._listen()
        self.on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_shutdown()
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        await asyncio.gather(super().shutdown([self._socket]), self._beside.__aexit__(None, None, None))

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_SWEEP == 0:
            now = time.monotonic()
            for connection in self._connections():
                connection.sweep(self._limits, now)
        return await super().on_tick(counter)

    def _connections(self) -> list[Connection]:
        return [each for each in self.server_state.connections if isinstance(each, Connection)]

    def _make_room(self) -> bool:
        """At the limit an idle connection goes, so that silent clients cannot keep all others out."""
        if len(self.server_state.connections) + len(self._opening) < self._most:
            return True
        idle = [each for each in self._connections() if each.is_idle]
        if idle:
            min(idle, key=lambda each: each.opened_at).transport.close()
        return bool(idle)

    def _listen(self) -> None:
        if not self.should_exit:
            asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(_AT_ONCE):
            try:
                accepted = self._socket.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # as when out of descriptors, which trying again at once would not mend
                log.warning("No connection can be accepted for now: %s", error)
                loop.remove_reader(self._socket.fileno())
                loop.call_later(_PAUSE_SECONDS, self._listen)
                return
            if not self._make_room():
                with accepted, suppress(OSError):
                    if not self.config.ssl:
                        busy = f"{self._most} connections are in use; --max-connections sets the limit"
                        accepted.send(refusal(503, busy), socket.MSG_DONTWAIT)
                        accepted.recv(MAX_HEADER_BYTES, socket.MSG_DONTWAIT)  # or closing would reset it
                continue
            self._opening.add(task := loop.create_task(self._open(accepted)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, accepted: socket.socket) -> None:
        protocol = partial(Connection, self.config, self.server_state, {})
        loop, tls = asyncio.get_running_loop(), self.config.ssl
        seconds = self._limits.header_seconds if tls else None
        try:
            await loop.connect_accepted_socket(protocol, accepted, ssl=tls, ssl_handshake_timeout=seconds)
        except OSError:  # its client has gone, or speaks no TLS
            accepted.close()
