"""A training job's executables, from the cache where another job has compiled the same."""

import pickle
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tapwise_export.compiler import executable, keys, serialization
from tapwise_export.compiler.cache import ExecutableCache
from tapwise_export.compiler.report import Verdict
from tapwise_export.errors import BrokenExecutableError
from tapwise_export.hardware.devices import Device
from tapwise_lowering import boundary

TRAINING = "training"
_WHAT, _REMEDY = "the training step", "Lower batch_size and raise accumulate"
_VERDICT = Verdict(ran=False, checked=False, note="a job checks the version that it publishes")


@dataclass
class StepCompiler:
    """Takes what `boundary.trace` gives."""

    device: Device
    cache: ExecutableCache | None = None
    precision: str = "full"
    compiled: int = 0
    """How many executables the cache did not have."""

    def __call__(self, traced: Any) -> Any:
        if self.cache is None:
            return self._compile(traced)
        key = keys.step_key(traced, self.device)
        with self.cache.claim(key):
            if report := self.cache.find(key):
                self.device.check_budget(report.peak_memory_bytes, _WHAT, _REMEDY)
                with suppress(BrokenExecutableError):  # it is compiled again, and counted
                    executable.check_hash(payload := self.cache.read(report), report)
                    with executable.loading():
                        return boundary.call(serialization.loaded, pickle.loads(payload), self.device.handles)
            started = time.perf_counter()
            compiled = self._compile(traced)
            payload = pickle.dumps(serialization.serialized(compiled))
            seconds, peak = time.perf_counter() - started, executable.peak_memory(compiled)
            report = executable.new_report(key, payload, self.device, TRAINING, self.precision, seconds, peak)
            self.cache.put(payload, replace(report, verdict=_VERDICT))
        self.device.check_budget(peak, _WHAT, _REMEDY)
        return compiled

    def _compile(self, traced: Any) -> Any:
        self.compiled += 1
        return executable.compile_traced(self.device, _WHAT, _REMEDY, traced)
