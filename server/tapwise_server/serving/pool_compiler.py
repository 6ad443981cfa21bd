"""A server compiles nothing: it takes each executable from the pool."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tapwise_export.bundle import Bundle
from tapwise_export.compiling import checks, executable, keys
from tapwise_export.compiling.footprint import beside_weights, check_limit
from tapwise_export.compiling.report import Report
from tapwise_export.errors import BrokenExecutableError, TooLargeError
from tapwise_export.program import Program
from tapwise_export.runnable import Bound, Executable
from tapwise_lowering.errors import InputError
from tapwise_server.errors import ServingError, UnavailableError
from tapwise_server.jobs.kinds.compiling import order_for
from tapwise_server.jobs.records import ACTIVE, Job
from tapwise_server.services import Services
from tapwise_server.serving.meters import Tally
from tapwise_server.serving.shutdown import Shutdown
from tapwise_server.store.database import Outage
from tapwise_server.store.versions import Version

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 10
"""A job waits for a moment while the server's own worker starts, which is no news."""

log = logging.getLogger(__name__)


class Need(NamedTuple):
    program: Program
    sizes: Mapping[str, int]
    limit: int | None
    """Of memory, for a shape that a request chose and nobody declared."""
    urgent: bool
    waiting: Callable[[str | None], None]
    """Told while a job is in hand, with why it waits if it does."""
    bind: Callable[[Executable], Bound]
    """Gives an executable the version's weights."""


@dataclass(frozen=True)
class PoolCompiler:
    services: Services
    version: Version
    bundle: Bundle
    shutdown: Shutdown
    tally: Tally

    def get(self, need: Need) -> tuple[Bound, Report]:
        key = keys.executable_key(need.program, need.sizes, self.services.target)
        if report := self.services.executables.find(key):
            self.tally.in_pool.inc()
        report = report or self._order(key, need, {})
        needed = beside_weights(report.peak_memory_bytes, need.program) - report.prepared_bytes
        check_limit(needed, need.limit, f"{self.version} at {report.shapes}")
        try:
            return self._load(report, need), report
        except BrokenExecutableError as error:
            log.warning("An executable of %s is compiled again, because %s", self.version, error)
            report = self._order(key, need, {report.sha256: str(error)})
        try:
            return self._load(report, need), report
        except BrokenExecutableError as error:
            raise ServingError(
                f"{self.version} is not served: its executable failed twice: {error}"
            ) from None

    def _load(self, report: Report, need: Need) -> Bound:
        loaded = executable.load(self.services.executables.read(report), report, self.services.device)
        with checks.running():
            run = need.bind(loaded)
        if need.sizes == self.bundle.sample_sizes or not report.verdict.ran:
            checks.check_bound(self.bundle, need.program, need.sizes, run)
        return run

    def _order(self, key: str, need: Need, rejected: dict[str, str]) -> Report:
        target, program = self.services.target, need.program
        order = order_for(
            self.version,
            target,
            [need.sizes],
            program.precision,
            backward=False,
            urgent=need.urgent,
            rejected=rejected,
            gradients=program.gradients,
            memory_limit=need.limit,
        )
        job = self._finished(self.services.board.join_or_submit(order), need)
        if job.error_type and need.limit is not None:  # the request's shape is at fault
            raise (TooLargeError if job.error_type == "too_large" else InputError)(
                f"{self.version}: {job.error}"
            )
        if job.state == "cancelled":
            raise still_compiling(self.version, f"job {job.id} was cancelled")
        if job.state != "succeeded":
            raise ServingError(f"{self.version} could not be compiled: job {job.id}: {job.error}")
        self.tally.compiles.inc()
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

    def _finished(self, job: Job, need: Need) -> Job:
        started, told = time.monotonic(), None
        while job.state in ACTIVE:
            need.waiting(job.waiting)
            stuck = job.state == "queued" and job.waiting is not None
            if self.shutdown.is_over or (stuck and self.shutdown.begun.is_set()):
                raise still_compiling(self.version, job.waiting)
            if stuck and job.waiting != told and time.monotonic() - started > _QUIET_SECONDS:
                log.warning("%s waits for job %s: %s", self.version, job.id, told := job.waiting)
            time.sleep(_POLL_SECONDS if time.monotonic() - started < _QUIET_SECONDS else 5 * _POLL_SECONDS)
            with suppress(*Outage):
                job = self.services.board.get(job.id)
        return job


def still_compiling(version: Version, why: str | None) -> UnavailableError:
    why = why or "its job goes on, so try again"
    return UnavailableError(f"{version} is not yet compiled for this shape: {why}")
