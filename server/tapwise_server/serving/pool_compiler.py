"""A server's `Compiler`: it compiles nothing, and takes each executable from the pool."""

import logging
import math
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tapwise_export.bundle import Bundle
from tapwise_export.compiler import Executable
from tapwise_export.compiling import checks, executable, keys
from tapwise_export.compiling.report import Report
from tapwise_export.errors import BrokenExecutableError, TooLargeError
from tapwise_export.program import Program
from tapwise_server.errors import ServingError, UnavailableError
from tapwise_server.jobs.kinds.compiling import order_for
from tapwise_server.jobs.records import ACTIVE, Job
from tapwise_server.services import Services
from tapwise_server.store.database import Outage
from tapwise_server.store.versions import Version

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 10
"""A job waits for a moment while the server's own worker starts, which is no news."""

log = logging.getLogger(__name__)


@dataclass
class PoolCompiler:
    services: Services
    version: Version
    bundle: Bundle
    closing: threading.Event
    wait_seconds: float = math.inf

    @property
    def device(self) -> Any:
        return self.services.device.handle

    def compile(self, program: Program, sizes: Mapping[str, int]) -> Executable:
        program = replace(program, precision=self.services.settings.precision)
        key = keys.executable_key(program, sizes, self.services.target)
        report = self.services.executables.find(key) or self._order(key, program, sizes, {})
        try:
            return self._load(report, program, sizes)
        except BrokenExecutableError as error:
            log.warning("An executable of %s is compiled again, because %s", self.version, error)
            report = self._order(key, program, sizes, {report.sha256: str(error)})
        try:
            return self._load(report, program, sizes)
        except BrokenExecutableError as error:
            raise ServingError(
                f"{self.version} is not served: its executable failed twice: {error}"
            ) from None

    def _load(self, report: Report, program: Program, sizes: Mapping[str, int]) -> Executable:
        loaded = executable.load(self.services.executables.read(report), report, self.services.device)
        if sizes == self.bundle.sample_sizes or not report.verdict.ran:
            checks.check(self.bundle, program, sizes, loaded)
        return loaded

    def _order(
        self, key: str, program: Program, sizes: Mapping[str, int], rejected: dict[str, str]
    ) -> Report:
        target, backward = self.services.target, program.gradients is not None
        order = order_for(
            self.version, target, [sizes], program.precision, backward, urgent=True, rejected=rejected
        )
        job = self._finished(self.services.board.join_or_submit(order))
        if executable.DOES_NOT_FIT in (job.error or "") and sizes != self.bundle.sample_sizes:
            raise TooLargeError(f"{self.version}: {job.error}")
        if job.state != "succeeded":
            raise ServingError(
                f"{self.version} could not be compiled: job {job.id}: {job.error or job.state}"
            )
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

    def _finished(self, job: Job) -> Job:
        started, told = time.monotonic(), None
        while job.state in ACTIVE:
            waited = time.monotonic() - started
            if self.closing.wait(_POLL_SECONDS) or waited > self.wait_seconds:
                raise still_compiling(self.version, job.waiting)
            with suppress(*Outage):
                job = self.services.board.get(job.id)
            if job.state == "queued" and job.waiting not in (None, told) and waited > _QUIET_SECONDS:
                log.warning("%s waits for job %s: %s", self.version, job.id, told := job.waiting)
        return job


def still_compiling(version: Version, why: str | None) -> UnavailableError:
    why = why or "its job goes on, so try again"
    return UnavailableError(f"{version} is not yet compiled for this shape: {why}")
