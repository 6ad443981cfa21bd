"""Gets each executable from a cache or compiles it, and checks it before it counts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from tapwise_export.allocator import collecting_rarely
from tapwise_export.compiler import checks, executable, keys
from tapwise_export.compiler.cache import ExecutableCache
from tapwise_export.compiler.program import Gradients, Program
from tapwise_export.compiler.report import Report, Verdict
from tapwise_export.errors import BrokenExecutableError, CompileError, gibibytes
from tapwise_export.format.stored_bundle import StoredBundle
from tapwise_export.hardware.devices import Device
from tapwise_export.reference.comparison import describe
from tapwise_lowering.errors import InputError

Progress = Callable[[int, int, str], None]
"""Takes the steps done, their total, and what is in hand."""


@dataclass(frozen=True)
class Builder:
    bundle: StoredBundle
    device: Device
    cache: ExecutableCache
    precision: str = "full"
    rejected: Mapping[str, str] = field(default_factory=dict)
    """The hashes of executables that failed elsewhere → how."""
    tune: bool = False
    """Whether to time each kernel's strategies. The result replaces a stored one that was not timed."""
    beside: ExecutableCache | None = None
    """Another cache. An executable from it is checked and copied, in place of a compile."""
    while_compiling: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Around each compile itself, during which no cache is used."""

    def __post_init__(self) -> None:
        if self.tune and not self.device.attached:
            raise InputError(f"tuning needs the device, and {self.device.target.name} is not attached here")

    def build_all(
        self,
        shapes: Sequence[Mapping[str, int]],
        backward: bool,
        progress: Progress,
        forward_only: Sequence[Mapping[str, int]] = (),
    ) -> list[dict[str, Any]]:
        """One report for each shape: that of the forward pass, with the other's under `backward`."""
        if not self.bundle.manifest.is_compiled:
            raise CompileError("this bundle runs on ONNX Runtime, so it has nothing to compile")
        graph, weights = self.bundle.graph, self.bundle.manifest.weights
        gradients = Gradients.everything(graph, weights)
        forward = Program(graph, weights, None, self.precision)
        # Every forward pass first, since a server may be waiting for one.
        steps = [(forward, sizes) for sizes in (*shapes, *forward_only)]
        if backward and gradients.of and gradients.wrt:
            steps += [(replace(forward, gradients=gradients), sizes) for sizes in shapes]
        self.device.target.check_precision(self.precision)
        executable.check_dtypes(forward, self.device.target)
        reports: list[dict[str, Any]] = []
        for program, sizes in steps:
            where = f" at {describe(sizes)}" if sizes else ""
            progress(len(reports), len(steps), f"{program.direction} for {self.device.target.name}{where}")
            reports.append(self.build(program, sizes).to_json())
        progress(len(steps), len(steps), "done")
        count = len(shapes) + len(forward_only)
        return [
            {**first, "backward": other} for first, other in zip_longest(reports[:count], reports[count:])
        ]

    def build(self, program: Program, sizes: Mapping[str, int]) -> Report:
        key = keys.executable_key(program, sizes, self.device.target)
        seen = self.cache.find(key)
        outcome = self._reuse(seen, program, sizes)
        if isinstance(outcome, Report):
            return outcome
        with self.cache.claim(key):
            if (latest := self.cache.find(key)) != seen:  # another request compiled it meanwhile
                outcome = self._reuse(latest, program, sizes)
            if isinstance(outcome, Report):
                return outcome
            return self._adopt(key, program, sizes) or self._compile(program, sizes, outcome)

    def _adopt(self, key: str, program: Program, sizes: Mapping[str, int]) -> Report | None:
        if self.beside is None:
            return None
        found = replace(self, cache=self.beside)._reuse(self.beside.find(key), program, sizes)
        if not isinstance(found, Report):
            return None
        return replace(self.cache.put(self.beside.read(found), replace(found, cached=False)), cached=True)

    def _reuse(self, found: Report | None, program: Program, sizes: Mapping[str, int]) -> Report | str | None:
        """The stored executable's report if it will do, and otherwise what is wrong with it."""
        if found is None:
            return None
        if found.cross_compiled and self.device.attached:
            return "the stored one was compiled without the device"
        if self.tune and not found.tuned:
            return "the stored one was not tuned"
        try:
            if found.sha256 in self.rejected:
                raise BrokenExecutableError(self.rejected[found.sha256])
            payload = self.cache.read(found)
            executable.check_hash(payload, found)
            if self.device.attached:
                found = self._checked(payload, found, program, sizes)
        except BrokenExecutableError as error:
            return f"the stored one failed: {error}"
        return replace(found, cached=True, recompiled_because=None)

    @collecting_rarely()
    def _compile(self, program: Program, sizes: Mapping[str, int], because: str | None) -> Report:
        ahead = checks.ReadAhead(self.bundle, program, sizes) if self.device.attached else None
        # The second try has no fast math, which may be what these weights or this shape cannot bear.
        for plain in (False, True):
            with self.while_compiling():
                payload, report = executable.compile_program(program, sizes, self.device, self.tune, plain)
            try:
                report = self._checked(payload, report, program, sizes, ahead)
                break
            except BrokenExecutableError as error:
                because = f"the first one failed: {error}"
                if plain:
                    raise CompileError(
                        f"the {program.direction} executable for {report.target} failed twice, "
                        f"so it is not kept: {error}"
                    ) from None
        return self.cache.put(payload, replace(report, recompiled_because=because))

    def _checked(
        self,
        payload: bytes,
        report: Report,
        program: Program,
        sizes: Mapping[str, int],
        ahead: checks.ReadAhead | None = None,
    ) -> Report:
        if not self.device.attached:
            return replace(report, verdict=checks.with_emulated_error(report.verdict, self.bundle, program))
        if (peak := report.peak_memory_bytes or 0) > (budget := self.device.budget or peak):
            note = f"it needs {gibibytes(peak)}, and its job had {gibibytes(budget)}; it is checked at load"
            return report if report.verdict.ran else replace(report, verdict=Verdict(False, False, note))
        loaded = executable.load(payload, report, self.device)
        return replace(
            report, verdict=checks.check(self.bundle, program, sizes, loaded, self.device.check_runs, ahead)
        )
