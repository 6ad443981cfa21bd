"""Runs a job in a child process, within limits on time and memory."""

import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from tapwise_server.jobs import child
from tapwise_server.jobs.child import Task
from tapwise_server.jobs.context import RENEWS

_POLL_SECONDS = 0.2
_LOG_TAIL = 1 << 16


class Outcome(NamedTuple):
    kind: Literal["update", "result", "error", "memory", "outage", "crash", "lost", "interrupted"]
    value: Any = None
    error_type: str | None = None
    needed: int | None = None
    """Of a device's memory, by a job that had too little and knows."""


def warm_up() -> None:
    """Start the process that children are forked from, and wait until it has imported what they need."""
    os.environ["PYTHONSAFEPATH"] = "1"  # the working folder may hold a file with a module's name
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(child.PRELOAD)
    first = context.Process(target=int)
    first.start()
    first.join()


def supervise(task: Task, update: Callable[[dict[str, Any]], None], wanted: Callable[[], bool]) -> Outcome:
    context = multiprocessing.get_context("forkserver")  # which opens no device, so a child can
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=child.main, args=(task, sender), daemon=True)
    with receiver:
        with sender:
            process.start()
        try:
            return _watch(task, process, receiver, update, wanted)
        finally:
            _kill(process)


def _watch(
    task: Task,
    process: BaseProcess,
    receiver: Connection,
    update: Callable[[dict[str, Any]], None],
    wanted: Callable[[], bool],
) -> Outcome:
    seconds = task.settings.job_seconds
    megabytes = task.settings.job_memory_mb or psutil.virtual_memory().total * 3 // 4 >> 20
    deadline = time.monotonic() + seconds
    while wanted():
        if receiver.poll(_POLL_SECONDS):
            try:
                message = Outcome(*receiver.recv())
            except (EOFError, OSError):
                process.join(5)
                return Outcome("crash", _cause(process.exitcode, task.log))
            if message.kind != "update":
                return message
            if message.value.pop(RENEWS, False):
                deadline = time.monotonic() + seconds
            update(message.value)
        if time.monotonic() > deadline:
            return Outcome(
                "error", f"the job ran past its limit of {seconds:g} s. The worker's --job-seconds sets it."
            )
        if _resident(process) > megabytes << 20:
            return Outcome(
                "error",
                f"the job took more than its limit of {megabytes} MiB. The worker's --job-memory-mb sets it.",
            )
    return Outcome("interrupted")


def _resident(process: BaseProcess) -> int:
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(process.pid)
        for member in (root, *root.children(recursive=True)):
            total += member.memory_info().rss
    return total


def _kill(process: BaseProcess) -> None:
    if process.pid is not None:
        with suppress(ProcessLookupError):  # it has no group yet, or none any more
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()
    process.close()


def _cause(status: int | None, log: Path) -> str:
    if status is not None and status < 0:
        name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
        how = f"it was killed by {name}" + " (the system may be out of memory)" * (status == -signal.SIGKILL)
    else:
        how = f"it exited with status {status}"
    lines = []
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL))
        lines = file.read().replace(b"\0", b"").decode(errors="replace").strip().splitlines()
    lines = [
        line for line in lines if not line.startswith("[Gloo] Rank")
    ]  # which only says that it connected
    # A failed check of XLA's starts with F and the date. Stack traces follow it.
    fatal = [line for line in lines if re.match(r"F\d{4} |LLVM ERROR|Fatal|terminate called", line)]
    return how + "".join(f": {line.strip()[:400]}" for line in fatal[:1] or lines[-1:])
