"""The process that runs one job."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from tapwise_export.allocator import keep_freed_memory
from tapwise_export.errors import (
    DoesNotFitError,
    OutOfMemoryError,
    OverBudgetError,
    TooLargeError,
    device_memory_for,
    summary,
)
from tapwise_export.hardware import cuda_plugin
from tapwise_export.hardware.devices import CPU
from tapwise_export.hardware.leases import Lease
from tapwise_lowering.errors import InputError, TapwiseError
from tapwise_server import tracing
from tapwise_server.errors import StoreError
from tapwise_server.jobs import routing
from tapwise_server.jobs.context import Context
from tapwise_server.jobs.distributed import HostLostError
from tapwise_server.jobs.records import Attempt, Job
from tapwise_server.jobs.seats import Host
from tapwise_server.settings import Settings
from tapwise_server.store.database import Outage
from tapwise_server.store.store import Store

PRELOAD = [
    __name__,
    "tapwise_server.jobs.kinds",
    "tapwise_server.jobs.preload",
    "tapwise_server.training.loop",
    "psycopg",
]
"""Imported once, by the process that the children are forked from, so that a job starts at once."""
_BACKGROUND_NICENESS = 5
_ERROR_TYPES = {DoesNotFitError: "too_large", TooLargeError: "too_large", InputError: "bad_input"}


@dataclass(frozen=True)
class Task:
    settings: Settings
    job: Job
    lease: Lease | None
    log: Path
    host: Host | None = None


def main(task: Task, pipe: Connection) -> None:
    """Sends ("update", fields) any number of times, and then how the job ended, as an `Outcome`."""
    _isolate(task)
    try:
        with device_memory_for("this job"):
            pipe.send(("result", _run(task, pipe)))
    except (OverBudgetError, OutOfMemoryError) as error:
        pipe.send(("memory", str(error), "too_large", getattr(error, "needed", None)))
    except Outage as error:
        pipe.send(("outage", f"the database failed: {summary(error, lines=1)}"))
    except HostLostError as error:
        pipe.send(("lost", str(error)))
    except StoreError as error:
        pipe.send(("outage", str(error)))
    except (TapwiseError, OSError) as error:
        error_type = next((name for kind, name in _ERROR_TYPES.items() if isinstance(error, kind)), None)
        pipe.send(("error", str(error), error_type))
    except Exception as error:
        traceback.print_exc()
        pipe.send(("error", summary(error)))


def _run(task: Task, pipe: Connection) -> Any:
    from tapwise_server.jobs.kinds import KINDS

    job = task.job
    if job.kind not in KINDS:
        raise TapwiseError(f"this worker's release knows no {job.kind} jobs. Upgrade it, and resume the job.")
    tracing.follow(job.traceparent)
    attempt = Attempt(job.id, job.delivery)
    context = Context(
        Store(task.settings), attempt, task.lease, lambda f: pipe.send(("update", f)), task.host
    )
    return KINDS[job.kind].run(job.request, context)


def _isolate(task: Task) -> None:
    keep_freed_memory()  # before any thread, whose own arena would give its memory back after every step
    gc.freeze()  # or each full collection walks all that was imported, and so copies its shared pages
    os.setsid()  # a group of its own, which takes the compiler's helpers with it
    with task.log.open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    faulthandler.enable()
    threading.Thread(target=_end_with_worker, daemon=True).start()
    with suppress(OSError):  # if the machine runs out of memory, this goes before the worker or a server
        Path("/proc/self/oom_score_adj").write_text("1000")
    on_card = task.lease is not None and task.lease.cards[0].target.platform != "cpu"
    if not (on_card or task.job.queue.endswith(routing.URGENT)):
        os.nice(_BACKGROUND_NICENESS)
        with suppress(OSError):  # where Linux schedules each session as a group, only the group's counts
            Path("/proc/self/autogroup").write_text(str(_BACKGROUND_NICENESS))
    if not on_card:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if routing.device_of(task.job.queue) == CPU.target:
        cuda_plugin.leave_unloaded()


def _end_with_worker() -> None:
    if worker := multiprocessing.parent_process():
        wait([worker.sentinel])
        os.killpg(0, signal.SIGKILL)
