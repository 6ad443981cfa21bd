"""A server compiles nothing: it takes each executable from the pool."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from tapwise_export.bundle import Bundle
from tapwise_export.compiler import keys
from tapwise_export.compiler.cached import CachedCompiler
from tapwise_export.compiler.local import Need, Terms
from tapwise_export.compiler.program import Program
from tapwise_export.compiler.report import Report
from tapwise_export.compiler.runnable import Bound
from tapwise_export.errors import BrokenExecutableError, TooLargeError
from tapwise_lowering.errors import InputError
from tapwise_server.errors import ServingError, UnavailableError
from tapwise_server.jobs.compile_requests import spec_for
from tapwise_server.jobs.queue import JobSpec
from tapwise_server.jobs.records import ACTIVE, Job
from tapwise_server.jobs.services import Services
from tapwise_server.serving.metrics import VersionMetrics
from tapwise_server.serving.shutdown import Shutdown
from tapwise_server.store.database import Outage
from tapwise_server.store.versions import Version

_POLL_SECONDS = 0.025
_QUIET_SECONDS = 10
"""A job waits for a moment while the server's own worker starts, which is no news."""

log = logging.getLogger(__name__)


@dataclass
class PoolCompiler(CachedCompiler):
    bundle: Bundle
    services: Services
    version: Version
    shutdown: Shutdown
    metrics: VersionMetrics
    compile_seconds: float = math.inf
    """What the forward pass that was loaded last took to compile."""

    def get(self, need: Need) -> tuple[list[Bound], int]:
        try:
            return super().get(need)
        except BrokenExecutableError as error:
            raise ServingError(f"{self.version} is not served: {error}") from None

    def find(self, key: str) -> Report | None:
        if report := self.services.executables.find(key):
            self.metrics.found_in_pool()
        return report

    def has(self, sizes: Mapping[str, int]) -> bool:
        """Whether the pool has the forward pass at these sizes."""
        return self.services.executables.find(keys.at_sizes(self._forward_key, sizes)) is not None

    @cached_property
    def _forward_key(self) -> str:
        program = Program(
            self.bundle.graph, self.bundle.manifest.weights, None, self.services.settings.precision
        )
        return keys.program_key(program, self.device.target)

    def read(self, report: Report) -> bytes:
        if report.direction == "forward":
            self.compile_seconds = report.compile_seconds
        return self.services.executables.read(report)

    def build(self, key: str, need: Need, rejected: Mapping[str, str]) -> Report:
        target, program, terms = self.device.target, need.program, need.terms
        spec = partial(
            spec_for,
            self.version,
            target,
            [need.sizes],
            program.precision,
            backward=False,
            served=True,
            rejected=rejected,
            gradients=program.gradients,
            memory_limit=terms.limit,
        )
        job = self._finished(spec, terms)
        if job.error_type and terms.limit is not None:  # the request's shape is at fault
            raise (TooLargeError if job.error_type == "too_large" else InputError)(
                f"{self.version}: {job.error}"
            )
        if job.state == "cancelled":
            raise still_compiling(self.version, f"job {job.id} was cancelled")
        if job.state != "succeeded" or job.result is None:
            raise ServingError(f"{self.version} could not be compiled: job {job.id}: {job.error}")
        self.metrics.compiles.inc()
        if report := self.services.executables.find(key):
            return report
        ours, theirs = keys.toolchain(target.platform), job.result["executables"][0]["toolchain"]
        differences = [
            f"{n} {theirs.get(n)!r}, not {value!r}" for n, value in ours.items() if theirs.get(n) != value
        ]
        raise ServingError(
            f"worker {job.worker} compiled {self.version} with {'; '.join(differences) or 'another key'}. "
            "Workers need the same installation as the server."
        )

    def _finished(self, spec: Callable[..., JobSpec], terms: Terms) -> Job:
        job_queue, started, told = self.services.job_queue, time.monotonic(), None
        job = job_queue.join_or_submit(spec(urgent=(is_urgent := terms.is_urgent())))
        while job.state in ACTIVE:
            terms.waiting(job.waiting)
            if self.shutdown.is_over or (self.shutdown.begun.is_set() and self._is_unserved(job)):
                raise still_compiling(self.version, job.waiting)
            is_held_up = job.state == "queued" and job.waiting not in (None, told)
            if is_held_up and time.monotonic() - started > _QUIET_SECONDS:
                log.warning("%s waits for job %s: %s", self.version, job.id, told := job.waiting)
            time.sleep(_POLL_SECONDS if time.monotonic() - started < _QUIET_SECONDS else 10 * _POLL_SECONDS)
            with suppress(*Outage):
                job = job_queue.get(job.id)
                # It may be behind hours of work.
                if job.state == "queued" and not is_urgent and terms.is_urgent():
                    job, is_urgent = job_queue.join_or_submit(spec(urgent=True)), True
        return job

    def _is_unserved(self, job: Job) -> bool:
        """No live worker could take it. A job that is only behind another may yet end during a shutdown."""
        try:
            return job.queue not in self.services.job_queue.worker_registry.queues()
        except Outage:
            return False


def still_compiling(version: Version, why: str | None) -> UnavailableError:
    why = why or "its job goes on, so try again"
    return UnavailableError(f"{version} is not yet compiled for this shape: {why}")
