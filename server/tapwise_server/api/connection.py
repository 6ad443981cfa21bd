"""uvicorn's HTTP protocol, less two copies of each body and one system call for each small answer."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HOLD_HEAD = "tapwise.hold_head"
"""In a request's state. Call it before an answer's head, and that goes out with the body."""


class _Transport:
    def __init__(self, inner: asyncio.Transport) -> None:
        self._inner, self._holds, self._head = inner, False, b""
        self.is_closing = inner.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def hold_head(self) -> None:
        self._holds = True

    def write(self, data: bytes) -> None:
        if self._holds:
            self._holds, self._head = False, data
        elif self._head:
            data, self._head = self._head + data, b""
            self._inner.write(data)
        else:
            self._inner.write(data)


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        joining: Any = _Transport(transport)
        self.app_state = {**self.app_state, HOLD_HEAD: joining.hold_head}
        super().connection_made(joining)

    def on_body(self, body: bytes) -> None:
        if (
            not self.cycle.body
        ):  # to empty bytes a chunk is added for nothing, and a bytearray copies it twice
            self.cycle.body = b""  # type: ignore[assignment]
        super().on_body(body)
