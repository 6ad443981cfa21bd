"""Processes of their own: for servers on loopback, for workers and for contenders."""

import multiprocessing
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import psutil

from tapwise_export.allocator import keep_freed_memory

T = TypeVar("T")
LOG = "tapwise.log"
"""In a server's or a worker's folder."""


@contextmanager
def _started(folder: Path, verb: str, *arguments: str | Path) -> Iterator[tuple[psutil.Process, str]]:
    """The process of a `tapwise` command, and the first line that it prints."""
    command = [sys.executable, "-m", "tapwise", verb, "--data-dir", folder / "data", *arguments]
    folder.mkdir(parents=True, exist_ok=True)
    with (
        (folder / LOG).open("a") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"`tapwise {verb}` did not start:\n{(folder / LOG).read_text()[-4000:]}")
            yield psutil.Process(process.pid), line
        finally:
            process.terminate()


@contextmanager
def serving(folder: Path, *arguments: str | Path) -> Iterator[tuple[psutil.Process, str]]:
    """A server with its data under `folder`, and its URL."""
    with _started(folder, "serve", "--host", "127.0.0.1", "--port", "0", *arguments) as (process, line):
        yield process, line.split()[-1]


@contextmanager
def working(folder: Path, count: int, *arguments: str) -> Iterator[dict[str, psutil.Process]]:
    """Workers for the server that has its data under `folder`, by their ids."""
    with ExitStack() as held:
        running = (held.enter_context(_started(folder, "worker", *arguments)) for _ in range(count))
        yield {line.split()[1]: process for process, line in running}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def new_process() -> ProcessPoolExecutor:
    """For a contender. It is spawned, and has Tapwise's allocator settings."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep_freed_memory)


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with new_process() as process:
        return process.submit(function, *arguments).result()


def peak_memory(pid: int | str) -> int:
    """Bytes. Not getrusage's peak, which a process inherits from its parent."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
