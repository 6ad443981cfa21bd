"""The process of `tapwise serve`: the application on its own socket, under an extended uvicorn."""

import gc
import ipaddress
import resource
import socket
import ssl
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn

from tapwise_lowering.errors import InputError
from tapwise_server.asgi import running
from tapwise_server.compat import Limits, Listener
from tapwise_server.settings import Settings
from tapwise_server.store.store import Store
from tapwise_server.store.tokens import Tokens, own_secret

if TYPE_CHECKING:
    from tapwise_server.api.gateway import Gateway

_KEEP_ALIVE_SECONDS = 75
"""Longer than a load balancer's usual 60, so that it never sends on a connection that is being closed."""
_NEW_OBJECTS = 10_000
"""Between two collections. At Python's own 700, the requests in flight would set one off every few."""


class Server:
    """Making one loads the bundles, and `run` then serves."""

    def __init__(self, settings: Settings, bundles: Sequence[Path] = (), shapes: Sequence[str] = ()) -> None:
        _check_tls(settings)
        self._scheme = "https" if settings.tls_cert else "http"
        with ExitStack() as held:
            self._socket = held.enter_context(_listen(settings, settings.port, "--port"))
            self.grpc_address: str | None = None
            if settings.grpc_port is not None:  # held from now on, so that a port in use is refused at once
                reserved = held.enter_context(_listen(settings, settings.grpc_port, "--grpc-port"))
                self.grpc_address = _address(reserved)
            app, self.models, self.versions = held.enter_context(running(settings, bundles, shapes))
            config = uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                lifespan="off",
                ws="none",
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=int(settings.drain_seconds) + 2,
                ssl_certfile=settings.tls_cert,
                ssl_keyfile=settings.tls_key,
            )
            limits = Limits(settings.header_seconds, settings.idle_seconds, settings.max_connections)
            beside = self._grpc(app, settings, reserved) if self.grpc_address else None
            # Told of the shutdown, or a stream of events would hold the server open.
            self._uvicorn = Listener(config, self._socket, self.models.shutdown.begin, limits, beside)
            self._held = held.pop_all()

    @property
    def url(self) -> str:
        return f"{self._scheme}://{_address(self._socket)}"

    @asynccontextmanager
    async def _grpc(self, app: "Gateway", settings: Settings, reserved: socket.socket) -> AsyncIterator[None]:
        from tapwise_server.api.rpc.service import serving  # a server without it need not load gRPC

        address = reserved.getsockname()[:2]
        reserved.close()  # gRPC takes no open socket
        async with serving(app, settings, address, self.models.shutdown.begun):
            yield

    def run(self, ready: Callable[[], object] = lambda: None) -> None:
        """Serve until SIGINT or SIGTERM, finish the requests in flight, and release everything."""
        self._uvicorn.on_ready = ready
        with self._held:
            self._uvicorn.run()

    @contextmanager
    def in_background(self) -> Iterator[str]:
        """Serve from a thread for the length of the block, which gets the URL."""
        url, ready = self.url, threading.Event()
        (thread := threading.Thread(target=self.run, args=[ready.set], name="tapwise-server")).start()
        try:
            while thread.is_alive() and not ready.wait(0.1):
                pass
            yield url
        finally:
            self._uvicorn.should_exit = True
            thread.join()


def tune_process() -> None:
    """For a process that does nothing but serve."""
    gc.freeze()  # a full collection of all that was imported would stall every request for 100 ms
    gc.set_threshold(_NEW_OBJECTS, 10, 10)  # the older generations as is usual, not as during the imports
    sys.setswitchinterval(0.001)  # a finished run waits this long for the event loop to let go
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # the usual 1,024 would limit its connections


def _check_tls(settings: Settings) -> None:
    if settings.tls_cert is None:
        if settings.tls_key is not None:
            raise InputError("--tls-key needs --tls-cert")
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
            settings.tls_cert, settings.tls_key, password=""
        )
    except OSError as error:
        raise InputError(
            f"cannot use the certificate {settings.tls_cert} with the key {settings.tls_key or 'in it'}: "
            f"{error.strerror}. Expected PEM files, and a key with no password."
        ) from None


def _has_token(settings: Settings) -> bool:
    if own_secret(settings):
        return True
    store = Store(settings)
    try:
        store.prepare()
        return bool(Tokens(store.database).by_digest())
    finally:
        store.database.engine.dispose()


def _address(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(settings: Settings, port: int, option: str) -> socket.socket:
    host = settings.host
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or _has_token(settings)):
            raise InputError(
                f"{host} is not loopback, so anyone who reaches it could replace the models. Make a token "
                "with `tapwise tokens create`, or set TAPWISE_TOKEN to a secret of at least 16 characters."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {host} port {port}: {error}. Choose another --host or {option}."
        ) from None
    # Accepted connections inherit this. Without it a small answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
