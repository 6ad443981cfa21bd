"""Sees one attempt through, from the queue to the job's next state."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

from opentelemetry.trace import SpanKind

from tapwise_export.errors import summary
from tapwise_export.hardware.leases import DeviceBusyError, Lease, leased
from tapwise_export.hardware.machine import Accelerator
from tapwise_lowering.errors import InputError
from tapwise_server import tracing
from tapwise_server.errors import StoreError
from tapwise_server.jobs import memory, routing, seats, supervisor
from tapwise_server.jobs.child import Task
from tapwise_server.jobs.gang import Gangs
from tapwise_server.jobs.records import Attempt, Job
from tapwise_server.jobs.seats import Host
from tapwise_server.jobs.transitions import Transitions
from tapwise_server.jobs.worker_registry import WorkerRegistry
from tapwise_server.settings import Settings
from tapwise_server.store import checkpoints
from tapwise_server.store.database import Outage
from tapwise_server.store.store import Store

P = ParamSpec("P")
T = TypeVar("T")
DEVICE_WAIT_SECONDS = 30
"""Then the job goes back to its queue, if another worker, whose device may be free, could take it."""
_RETRY_SECONDS = 0.5
_OUTAGE_SECONDS = 5
_GRACE_SECONDS = {"crash": 2, "lost": 4}
"""When one host of a job ends, the others fail too. They hold back, so that the job gets the first cause."""

log = logging.getLogger(__name__)


class JobExecutor:
    def __init__(
        self,
        worker: str,
        settings: Settings,
        store: Store,
        transitions: Transitions,
        gangs: Gangs,
        accelerators: Mapping[str, list[Accelerator]],
    ) -> None:
        self._worker, self._settings, self._store = worker, settings, store
        self._jobs, self._gangs, self._accelerators = transitions, gangs, accelerators
        self.stopping = threading.Event()

    def execute(self, attempt: Attempt) -> None:
        """Returns only once the job has ended or has a later attempt, or it would be lost."""
        try:
            with ExitStack() as held:
                job = _retrying(self._jobs.current, attempt)
                if job is None:
                    return
                device = routing.device_of(job.queue)
                cards = self._accelerators.get(device.platform) if device else None
                if self.stopping.is_set():
                    _retrying(self._jobs.hand_back, attempt, "its worker is stopping", delay=1)
                elif seats.needed_by(job) > 1 and not _retrying(self._gangs.may_gather, attempt, job):
                    return
                elif not cards:
                    self._start(job, attempt, None)
                elif lease := self._take(cards, job, attempt, held):
                    self._start(job, attempt, lease)
        except InputError as error:  # it asks for more cards than there are
            _retrying(self._jobs.update, attempt, state="failed", error=str(error), error_type="bad_input")
        except Exception as error:
            log.exception("Job %s could not be run", attempt.job)
            reason = f"the worker could not run the job: {summary(error)}"
            _retrying(self._jobs.update, attempt, state="failed", error=reason)

    def _take(self, cards: list[Accelerator], job: Job, attempt: Attempt, held: ExitStack) -> Lease | None:
        deadline, reason = time.monotonic() + DEVICE_WAIT_SECONDS, None
        while self._wanted(attempt) and not (time.monotonic() > deadline and self._others_serve(job.queue)):
            try:
                return held.enter_context(leased(cards, memory.demand_of(job)))
            except DeviceBusyError as busy:
                if str(busy) != reason:
                    _retrying(self._jobs.update, attempt, waiting=(reason := str(busy)))
            time.sleep(_RETRY_SECONDS)
        _retrying(self._jobs.hand_back, attempt, "its device is in use", waiting=reason)
        return None

    def _others_serve(self, queue: str) -> bool:
        living = _retrying(WorkerRegistry(self._store.database).living)
        return any(queue in worker["queues"] for worker in living if worker["id"] != self._worker)

    def _start(self, job: Job, attempt: Attempt, lease: Lease | None) -> None:
        if seats.needed_by(job) == 1:
            if started := _retrying(self._jobs.start, attempt, self._worker):
                self._run(started, attempt, lease, None)
        elif (rank := _retrying(self._gangs.sit, attempt)) is not None:
            try:
                if started := self._wait_for_gang(attempt):
                    host = _retrying(self._gangs.host, attempt, started, rank, self._settings.peer_address)
                    self._run(started, attempt, lease, host)
            finally:
                _retrying(self._gangs.leave, attempt)

    def _wait_for_gang(self, attempt: Attempt) -> Job | None:
        """The job once it runs, or None if the attempt ends first."""
        while (job := _retrying(self._jobs.current, attempt)) and job.state == "queued":
            if self.stopping.wait(_RETRY_SECONDS):
                _retrying(self._jobs.hand_back, attempt, "its worker is stopping")
            else:
                _retrying(self._gangs.may_gather, attempt, job)
        return job

    def _run(self, job: Job, attempt: Attempt, lease: Lease | None, host: Host | None) -> None:
        log.info("Job %s (%s) started", job.id, job.kind)
        with tracing.span(f"job {job.kind}", {"traceparent": job.traceparent or ""}, SpanKind.CONSUMER):
            kind, value, error_type, needed = self._supervise(job, attempt, lease, host)
            about = {"id": job.id, "attempt": attempt.number, "worker": self._worker, "outcome": kind}
            tracing.describe(
                {f"tapwise.job.{name}": each for name, each in about.items()}
                | {"tapwise.model": job.request.get("model")},
                None if kind == "result" else value,
            )
        log.info("Job %s ended: %s", job.id, {"result": "succeeded"}.get(kind) or value or kind)
        if kind == "memory" and (request := lease and memory.asking_for_more(job, lease, needed)):
            _retrying(self._jobs.hand_back, attempt, "it needs more device memory", request=request)
        elif kind in ("error", "memory"):
            _retrying(self._jobs.update, attempt, state="failed", error=value, error_type=error_type)
        elif kind in ("crash", "lost"):
            if host:
                self._wait_while_wanted(attempt, _GRACE_SECONDS[kind])
            _retrying(
                self._jobs.crashed, attempt, f"on the worker {self._worker}, {value}" if host else value
            )
        elif kind == "outage":
            _retrying(self._jobs.hand_back, attempt, value, delay=_OUTAGE_SECONDS, waiting=value)
        elif kind == "interrupted":
            _retrying(self._jobs.hand_back, attempt, "its worker is stopping")
        elif _speaks_for_job(host):
            _retrying(self._jobs.update, attempt, state="succeeded", result=value)
            with suppress(*Outage, StoreError):  # a later collection gets them
                checkpoints.forget_unused(self._store)

    def _supervise(
        self, job: Job, attempt: Attempt, lease: Lease | None, host: Host | None
    ) -> supervisor.Outcome:
        stage, since = "starting", time.monotonic()

        def update(fields: dict[str, Any]) -> None:
            nonlocal stage, since
            if (told := fields.get("progress", {}).get("stage", stage)) != stage:
                tracing.stage(stage, since, time.monotonic())
                stage, since = told, time.monotonic()
            if _speaks_for_job(host):
                with suppress(*Outage):  # the limits must hold while the database is away
                    self._jobs.update(attempt, **fields)

        with self._store.scratch.folder() as folder:
            task = Task(self._settings, job, lease, folder / "log", host)
            outcome = supervisor.supervise(task, update, partial(self._wanted, attempt))
            tracing.stage(stage, since, time.monotonic())
            if outcome.kind in ("error", "crash") and task.log.exists():
                log.warning("Job %s wrote:\n%s", job.id, task.log.read_text(errors="replace")[-4000:])
        if outcome.kind != "result":
            self._store.scratch.sweep()  # what a killed child left
        # A service manager's SIGTERM reaches the child too, which is no fault of the job's.
        stopped = outcome.kind in ("crash", "lost") and self.stopping.wait(_RETRY_SECONDS)
        return supervisor.Outcome("interrupted") if stopped else outcome

    def _wanted(self, attempt: Attempt) -> bool:
        try:
            return not self.stopping.is_set() and self._jobs.current(attempt) is not None
        except Outage:
            return True

    def _wait_while_wanted(self, attempt: Attempt, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._wanted(attempt) and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)


def _speaks_for_job(host: Host | None) -> bool:
    return host is None or host.rank == 0


def _retrying(action: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """For as long as the database is away."""
    while True:
        try:
            return action(*arguments, **options)
        except Outage:
            time.sleep(_RETRY_SECONDS)
