"""Processes of their own: for servers on loopback, for workers and for contenders."""

import multiprocessing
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


@contextmanager
def _started(*arguments: str | Path) -> Iterator[tuple[psutil.Process, str]]:
    """The process of a `tapwise` command, and the first line that it prints."""
    command = [sys.executable, "-m", "tapwise", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            assert process.stdout is not None
            yield psutil.Process(process.pid), process.stdout.readline()
        finally:
            process.terminate()


@contextmanager
def serving(folder: Path, *arguments: str | Path) -> Iterator[tuple[psutil.Process, str]]:
    """A server with its data under `folder`, and its URL."""
    options = ["--host", "127.0.0.1", "--port", "0"]
    with _started("serve", *options, "--data-dir", folder / "data", *arguments) as (process, line):
        if not line:
            raise SystemExit("the server did not start")
        yield process, line.split()[-1]


@contextmanager
def working(folder: Path, count: int, *arguments: str) -> Iterator[dict[str, psutil.Process]]:
    """Workers for the server that has its data under `folder`, by their ids."""
    with ExitStack() as held:
        running = (
            held.enter_context(_started("worker", "--data-dir", folder / "data", *arguments))
            for _ in range(count)
        )
        yield {line.split()[1]: process for process, line in running}


def new_process() -> ProcessPoolExecutor:
    """For a contender. It is spawned, and has Tapwise's allocator settings."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep_freed_memory)


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with new_process() as process:
        return process.submit(function, *arguments).result()


def peak_memory(pid: int | str) -> int:
    """Bytes. Not getrusage's peak, which a process inherits from its parent."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
