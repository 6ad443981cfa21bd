"""Compares the graph with its source, and finds the shapes at which the two agree."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax

from tapwise_export.compiler.local import LocalCompiler, run_once
from tapwise_export.errors import ExportError, VerificationError, summary
from tapwise_export.format.manifest import Check, Status
from tapwise_export.format.storage import Arrays
from tapwise_export.overlap import started
from tapwise_export.reference import probes
from tapwise_export.reference.comparison import compare, describe
from tapwise_export.reference.probes import Probe, Sizes
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_export.verify import accepted_sizes, ties
from tapwise_export.verify.source import Capture, Source
from tapwise_export.verify.ties import Ties
from tapwise_lowering import boundary
from tapwise_lowering.interpreter import Result, interpret
from tapwise_lowering.ir import guards, signature
from tapwise_lowering.ir.expressions import Expr
from tapwise_lowering.ir.graph import Graph
from tapwise_lowering.options import Candidate, Pick

Form = Callable[[Probe], Arrays]
"""One exported form of the model, run on a probe's inputs."""


_NO_FAST_MATH = "with plain convolutions, since the faster forms round too much for this model"


def _boldest(_: Hashable, candidates: Sequence[Candidate], __: Sequence[Any]) -> Candidate:
    """The strategy that rounds most. A larger input may get it even though this one would not."""
    return next((each for each in candidates if each.name.endswith("winograd 4")), candidates[0])


def _plainest(_: Hashable, candidates: Sequence[Candidate], __: Sequence[Any]) -> Candidate:
    """The strategy that is quickest to compile."""
    return next((each for each in candidates if each.name == "direct"), candidates[0])


@contextmanager
def cause_from(search: Callable[[], str]) -> Iterator[None]:
    """Adds to a VerificationError what a search for its cause finds."""
    try:
        yield
    except VerificationError as mismatch:
        try:
            found = search()
        except Exception as error:  # the mismatch is what the user must see
            found = f"The search for the first node that differs failed: {summary(error, lines=1)}"
        raise VerificationError(f"{mismatch}\n{found}".rstrip()) from None


@contextmanager
def _running(form: Form, among: Sequence[Probe]) -> Iterator[list[tuple[Probe, Callable[[], Arrays]]]]:
    with ExitStack() as stack:
        yield [(probe, stack.enter_context(started(form, probe))) for probe in among]


@dataclass
class Verifier:
    source: Source
    capture: Capture
    tolerance: float | None
    required: list[Probe] = field(init=False)
    """The sample first. Every form must match on all of these."""
    admitted: list[Probe] = field(default_factory=list, init=False)
    """Those outside capture's guards at which `graph` found the graph exact."""
    ties: Ties = field(default=Ties(), init=False)
    """What `graph` found, if the model is quantised."""

    def __post_init__(self) -> None:
        graph, sample = self.capture.graph, self.source.sample
        sizes = signature.axis_sizes(graph.inputs, {name: array.shape for name, array in sample.items()})
        self.required = [Probe(sizes, sample, self.source.run(sample))]
        if any(map(probes.is_flat, sample.values())):
            self.required.append(self.probe(sizes))
        try:
            self._add_other_sizes()
        except ExportError as failure:
            self.capture = accepted_sizes.narrow(self.capture, sizes, self.probe, failure)
            self._add_other_sizes()

    def _add_other_sizes(self) -> None:
        if second := next(probes.other_sizes(self.capture.graph, self.capture.traced), None):
            self.required.append(self.probe(second))

    @property
    def widest_tolerance(self) -> float | None:
        """What later checks of the bundle must accept, if not each dtype's own."""
        return max(self.ties.tolerances.values(), default=self.tolerance)

    @property
    def sample(self) -> Probe:
        return self.required[0]

    def probe(self, sizes: Sizes) -> Probe:
        inputs = probes.inputs_at(self.capture.graph.inputs, self.source.sample, sizes)
        try:
            return Probe(sizes, inputs, self.source.run(inputs))
        except ExportError as error:
            raise ExportError(f"at {describe(sizes)}, {error}") from error

    def check(
        self,
        name: str,
        form: Form,
        among: Sequence[Probe],
        locate: Callable[[Probe], str] | None = None,
        found: Ties | None = None,
    ) -> list[Check]:
        """`locate` says where a form that fails parts from the source. By default the graph is searched."""
        checks = []
        with _running(form, among) as runs:
            for probe, outputs in runs:
                with cause_from(partial(locate or self._locate, probe)):
                    checks.append(self._compare(name, outputs(), probe, found or self.ties))
        return checks

    def _compare(self, name: str, actual: Arrays, probe: Probe, found: Ties) -> Check:
        checks = [
            compare(name, actual, {output: y}, probe.sizes, found.tolerances.get(output, self.tolerance))
            for output, y in probe.expected.items()
        ]
        return max(checks, key=lambda check: check.error / (check.tolerance or 1))

    def _measure_ties(self, capture: Capture, among: Sequence[Probe], training: bool = False) -> Ties:
        """A tolerance of the user's own stands."""
        return ties.measure(self.source, capture, among, training) if self.tolerance is None else Ties()

    def _locate(self, probe: Probe, platform: str | None = None, training: bool = False) -> str:
        return self.source.locate(probe.inputs, self.tolerance, platform, training)

    def excluded_probes(self, empty: bool = True) -> list[Probe]:
        """Probes at sizes that the guards refuse although the source runs there."""
        graph, traced, found = self.capture.graph, self.capture.traced, []
        tried = [probe.sizes for probe in self.required]
        for change in probes.excluded_sizes(graph, traced):
            sizes = {**traced, **change}
            if guards.broken(self.capture.limits, sizes) or (0 in change.values() and not empty):
                continue
            if sizes not in tried and guards.broken(graph.guards, sizes):
                tried.append(sizes)
                try:
                    probe = self.probe(sizes)
                    declared = {spec.name: signature.shape_at(spec, sizes) for spec in graph.outputs}
                except (ExportError, ArithmeticError):
                    continue
                if declared == {name: array.shape for name, array in probe.expected.items()}:
                    found.append(probe)
        return found

    def matching(self, name: str, form: Form, among: Sequence[Probe]) -> list[tuple[Probe, Check]]:
        """Those of the optional probes at which a form equals the source."""
        matches = []
        with _running(form, among) as runs:
            for probe, outputs in runs:
                # Outside its guards a graph may fail in any way; the size just stays refused.
                with suppress(Exception):
                    matches.append((probe, self._compare(name, outputs(), probe, self.ties)))
        return matches

    def guards_admitting(self, verified: Sequence[Probe]) -> tuple[Expr, ...]:
        """The graph's guards, widened to the sizes of probes that were verified."""
        widened, traced = self.capture.graph.guards, self.capture.traced
        for probe in sorted([*self.required, *verified], key=lambda probe: 0 in probe.sizes.values()):
            changed = [axis for axis, size in probe.sizes.items() if size != traced[axis]]
            widened = guards.admit(widened, probe.sizes, changed)
        return widened

    def graph(self, fast_math: bool = True, quick: bool = False) -> tuple[Graph, Status]:
        """Verify the graph under XLA. Returns it with its guards widened to the admitted probes.

        With `quick`, no compile is optimised, and an empty batch is not tried.
        """

        def form(graph: Graph, pick: Pick, probe: Probe) -> Arrays:
            # The sample runs as a user's call will. At other sizes, only the graph is in question.
            compiler = LocalCompiler() if probe is self.sample and not quick else LocalCompiler(True, pick)
            runner = LoadedModel.of_graph(graph, self.capture.roles, self.capture.weights, compiler)
            return runner.call(probe.inputs, probe.sizes)

        graph, bold = replace(self.capture.graph, shortcuts=True), []
        if fast_math:
            bold = self.matching("XLA", partial(form, graph, _boldest), self.required)
        checks = [check for _, check in bold]
        self.ties = self._measure_ties(self.capture, self.required)
        if len(bold) < len(self.required):
            graph, locate = self.capture.graph, partial(self._locate, platform="cpu")
            checks = self.check("XLA", partial(form, graph, _plainest), self.required, locate)
        matches = self.matching("XLA", partial(form, graph, _plainest), self.excluded_probes(empty=not quick))
        self.admitted, checks = [probe for probe, _ in matches], checks + [check for _, check in matches]
        remarks = [_NO_FAST_MATH * (fast_math and not graph.shortcuts), self.ties.describe()]
        status = Status("verified", "; ".join(filter(None, [*remarks, *self.capture.remarks])), checks)
        return replace(graph, guards=self.guards_admitting(self.admitted)), status

    def training(self, capture: Capture) -> Status:
        """Compare one call in training mode: its outputs, and the buffers that it leaves."""
        graph = capture.graph
        inputs = probes.inputs_at(graph.inputs, self.source.sample, capture.traced)

        def call(weights: Any, arrays: Any) -> Result:
            return interpret(graph, weights, arrays, jax.random.key(0))

        if graph.random:
            boundary.eval_shape(call, capture.weights, list(inputs.values()))  # every rule must still apply
            return Status("not run", "it draws random numbers, so it cannot be compared with the source")
        with started(run_once, call, capture.weights, list(inputs.values())) as ours:
            outputs, buffers = self.source.run_training(inputs)
            result = ours()
        actual = (
            dict(zip((spec.name for spec in graph.outputs), result.outputs, strict=True)) | result.updates
        )
        expected = outputs | {name: buffers[name] for name in graph.updates}
        probe, locate = Probe(capture.traced, inputs, expected), partial(self._locate, training=True)
        found = self._measure_ties(capture, [probe], training=True)
        checks = self.check("the training graph", lambda _: actual, [probe], locate, found)
        return Status("verified", found.describe(), checks)
