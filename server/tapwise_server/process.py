"""Starting a server: its socket, its models and uvicorn."""

import ipaddress
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import uvicorn

from tapwise_export.compiler import LocalCompiler
from tapwise_lowering.errors import InputError
from tapwise_server.api.app import create_app
from tapwise_server.serving.models import Models


class Server:
    """Takes its port first, so that a port in use is reported before the models compile."""

    def __init__(
        self, bundles: Sequence[Path], host: str = "127.0.0.1", port: int = 8000, max_body_mb: int = 256
    ) -> None:
        try:
            family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            self._socket = socket.create_server((host, port), family=family)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"cannot listen on {host} port {port}: {error}. Choose another --host or --port."
            ) from None
        # Accepted connections inherit this. Without it a small answer waits 40 ms for an ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.models = Models(LocalCompiler())
        try:
            self.models.load(bundles)
        except BaseException:
            self._socket.close()
            raise
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(create_app(self.models, max_body_mb << 20), log_level="warning")
        )

    @property
    def url(self) -> str:
        host, port = self._socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback

    def run(self) -> None:
        """Serve until SIGINT or SIGTERM, then finish the requests in flight."""
        self._uvicorn.run([self._socket])

    @contextmanager
    def in_background(self) -> Iterator[str]:
        """Serve from a thread for the length of the block, which gets the URL."""
        url, thread = self.url, threading.Thread(target=self.run, name="tapwise-server")
        thread.start()
        try:
            yield url
        finally:
            self._uvicorn.should_exit = True
            thread.join()
