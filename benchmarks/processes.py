"""Servers and workers as processes of their own, on loopback."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil


@contextmanager
def started(*arguments: str | Path) -> Iterator[tuple[psutil.Process, str]]:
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
    with started(
        "serve", "--host", "127.0.0.1", "--port", "0", "--data-dir", folder / "data", *arguments
    ) as (process, line):
        if not line:
            raise SystemExit("the server did not start")
        yield process, line.split()[-1]


def peak_memory(pid: int | str) -> int:
    """Bytes. Not getrusage's peak, which a process inherits from its parent."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
