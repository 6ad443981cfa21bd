"""Starting a server: its socket, its device, its store, its worker, its models and uvicorn."""

import ipaddress
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import uvicorn

from tapwise_export.compiling import devices, hardware
from tapwise_export.compiling.ownership import owned
from tapwise_export.compiling.targets import Target
from tapwise_lowering.errors import InputError
from tapwise_server.api.app import create_app
from tapwise_server.jobs.companion import companion
from tapwise_server.services import Services
from tapwise_server.serving import folders
from tapwise_server.serving.models import Models
from tapwise_server.settings import Settings


class Server:
    """Making one loads the bundles, and `run` then serves. Whatever can be refused at once comes first."""

    def __init__(self, settings: Settings, bundles: Sequence[Path] = (), shapes: Sequence[str] = ()) -> None:
        Target(settings.device).check_precision(settings.precision)
        with ExitStack() as held:
            self._socket = held.enter_context(_listen(settings))
            given = folders.open_folders(bundles, shapes)
            device = devices.CPU
            if settings.device != "cpu":
                accelerator = hardware.require_attached(settings.device)
                held.enter_context(owned(accelerator, "tapwise serve"))
                device = devices.open_accelerator(accelerator)
            services = Services(settings, device)
            held.callback(services.store.database.engine.dispose)
            if settings.worker:
                held.enter_context(companion(settings))
            models = Models(services)
            held.callback(models.close)
            self.versions = [folders.register(folder, services) for folder in given]
            loads = [models.load(v, folder.shapes) for v, folder in zip(self.versions, given, strict=True)]
            for version, load in zip(self.versions, loads, strict=True):
                load.result()
                models.prefer(version)
            self._uvicorn = _Uvicorn(
                uvicorn.Config(create_app(services, models), log_level="warning"), models.closing
            )
            self._held = held.pop_all()

    @property
    def url(self) -> str:
        host, port = self._socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self) -> None:
        """Serve until SIGINT or SIGTERM, finish the requests in flight, and release everything."""
        with self._held:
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


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, closing: threading.Event) -> None:
        super().__init__(config)
        self._closing = closing

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._closing.set()  # or a stream of events would hold the server open
        await super().shutdown(sockets)


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (settings.token or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(
                f"{host} is not loopback, so anyone who reaches it could replace the models. "
                "Set TAPWISE_TOKEN to a secret of at least 16 characters."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {host} port {port}: {error}. Choose another --host or --port."
        ) from None
    # Accepted connections inherit this. Without it a small answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
