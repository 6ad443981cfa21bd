"""Keeps one worker running beside a server, so that `serve` alone is the whole system."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from tapwise_server.settings import Settings

_CHECK_SECONDS = 1
_STOP_SECONDS = 15

log = logging.getLogger(__name__)


@contextmanager
def embedded_worker(
    settings: Settings, environment: Mapping[str, str] = os.environ, wanted: threading.Event | None = None
) -> Iterator[None]:
    """Given `wanted`, the worker starts only once that is set."""
    stop = threading.Event()
    supervisor = threading.Thread(
        target=_keep_running, args=(settings, environment, wanted, stop), name="tapwise-embedded-worker"
    )
    supervisor.start()
    try:
        yield
    finally:
        stop.set()
        if wanted:
            wanted.set()
        supervisor.join()


def _keep_running(
    settings: Settings, environment: Mapping[str, str], wanted: threading.Event | None, stop: threading.Event
) -> None:
    if wanted:
        wanted.wait()
    while not stop.is_set():
        worker = subprocess.Popen(
            [sys.executable, "-m", "tapwise_server.jobs"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={**environment, "JAX_PLATFORMS": "cpu", "PYTHONSAFEPATH": "1"},
            start_new_session=True,  # Ctrl-C is for the server, which then stops it
        )
        assert worker.stdin is not None
        with suppress(BrokenPipeError), worker.stdin:
            worker.stdin.write(settings.model_dump_json().encode() + b"\n")
            worker.stdin.flush()
            while not stop.wait(_CHECK_SECONDS) and worker.poll() is None:
                pass
        try:
            status = worker.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            worker.kill()
            status = worker.wait()
        if not stop.is_set():
            log.warning("The server's worker ended with status %s, and is started again", status)
