"""Runs an executable, and compares its results with the best reference that the bundle has."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise_export.compiler.local import LocalCompiler
from tapwise_export.compiler.program import Program
from tapwise_export.compiler.report import Verdict
from tapwise_export.compiler.runnable import Bound, Executable
from tapwise_export.errors import BrokenExecutableError, summary
from tapwise_export.format.manifest import GRAD, ONNX, Manifest
from tapwise_export.format.storage import Arrays
from tapwise_export.format.stored_bundle import StoredBundle
from tapwise_export.reference import gradient_samples, probes
from tapwise_export.reference.comparison import relative_error, tolerance_of
from tapwise_lowering.ir.signature import shape_at
from tapwise_lowering.options import EMULATED, FULL

if TYPE_CHECKING:
    from tapwise_export.reference.onnx_session import Session

TIES = 1e-4
"""The share of values that may differ outright: an argmax or a threshold tips on the last bit."""
REDUCED_TOLERANCE, REDUCED_TIES = 0.25, 0.05
"""Reduced precision is the user's choice, so these only tell it from garbage."""


class Reference(NamedTuple):
    arguments: Arrays
    expected: Arrays | None
    note: str
    scale: Arrays | None = None
    """Of gradients: all of them, since one that is zero but for rounding is judged by the others."""


def has_verified_onnx(manifest: Manifest) -> bool:
    status = manifest.formats.get("onnx")
    return ONNX in manifest.files and status is not None and status.state == "verified"


class ReadAhead:
    """Reads a check's weights and opens its ONNX file on a thread, as while the executable is compiled.

    Nothing runs at the shape yet, since the compile may still find it too large.
    """

    def __init__(self, bundle: StoredBundle, program: Program, sizes: Mapping[str, int]) -> None:
        thread = ThreadPoolExecutor(1, "tapwise-read-ahead")
        self.weights = thread.submit(_weights, bundle, program)
        is_needed = (
            not program.gradients and sizes != bundle.sample_sizes and has_verified_onnx(bundle.manifest)
        )
        self.session = thread.submit(_session, bundle) if is_needed else None
        thread.shutdown(wait=False)


def _weights(bundle: StoredBundle, program: Program) -> list[Any]:
    return [*bundle.weight_reader()(program.weight_names).values()]


def _session(bundle: StoredBundle) -> "Session":
    from tapwise_export.format.onnx.bundled import check_files  # slow to import
    from tapwise_export.reference.onnx_session import Session

    check_files(bundle.path, bundle.manifest.files)
    return Session(bundle.path / ONNX)


@contextmanager
def running() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        raise BrokenExecutableError(f"it does not run: {summary(error, lines=1)}") from error


def check(
    bundle: StoredBundle,
    program: Program,
    sizes: Mapping[str, int],
    executable: Executable,
    runs: int = 1,
    ahead: ReadAhead | None = None,
) -> Verdict:
    """Raises `BrokenExecutableError` if it fails to run, or gives other results."""
    ahead = ahead or ReadAhead(bundle, program, sizes)
    weights = ahead.weights.result()
    with running():
        run = executable.bind(weights, {})
    return check_bound(bundle, program, sizes, *[run] * runs, session=ahead.session)


def check_bound(
    bundle: StoredBundle,
    program: Program,
    sizes: Mapping[str, int],
    *runs: Bound,
    session: "Future[Session] | None" = None,
) -> Verdict:
    """`runs` are replicas, or one of them again. All must give the same bits."""
    arguments, expected, note, scale = _reference(bundle, program, sizes, session)
    given = [arguments[name] for name in program.given_names]
    with running():
        actual = dict(zip(program.results, runs[0](*given), strict=True))
        for again in runs[1:]:
            for (name, first), result in zip(actual.items(), again(*given), strict=True):
                if result.tobytes() != first.tobytes():
                    raise BrokenExecutableError(f"its {name!r} is not the same on every run")
    if expected is None:
        return Verdict(ran=True, checked=False, note=note)
    if program.gradients:
        return _compare_gradients(gradient_samples.of(actual), scale or expected, note, program.precision)
    verdicts = [
        _compare(name, actual[name], theirs, note, program.precision, bundle.manifest.tolerance_override)
        for name, theirs in expected.items()
    ]
    return max(verdicts, key=lambda verdict: verdict.error or 0)


def with_emulated_error(verdict: Verdict, bundle: StoredBundle, program: Program) -> Verdict:
    """For reduced precision on a device that is not here: the same rounding on the CPU, on the sample."""
    if program.precision == FULL:
        return verdict
    stand_in = replace(program, precision=EMULATED.get(program.precision, program.precision))
    sizes = bundle.sample_sizes
    measured = check(bundle, stand_in, sizes, LocalCompiler().compile(stand_in, sizes))
    if not measured.checked:
        return verdict
    note = f"{verdict.note}; the error is that of {program.precision} on the CPU, against {measured.note}"
    return replace(measured, ran=False, checked=False, note=note)


def _reference(
    bundle: StoredBundle, program: Program, sizes: Mapping[str, int], session: "Future[Session] | None"
) -> Reference:
    at_sample, graph = sizes == bundle.sample_sizes, program.graph
    inputs = (
        bundle.sample_inputs if at_sample else probes.inputs_at(graph.inputs, bundle.sample_inputs, sizes)
    )
    if program.gradients:
        grads, expected = bundle.sample_gradients
        wanted = {name: values for name, values in expected.items() if name in program.gradients.wrt}
        if at_sample and wanted and grads.keys() == {GRAD + name for name in program.gradients.of}:
            return Reference(inputs | grads, wanted, "the gradients that export verified", expected)
        ones = {GRAD + spec.name: np.ones(shape_at(spec, sizes), spec.dtype) for spec in graph.outputs}
        return Reference(inputs | ones, None, "the bundle has no gradients for this shape")
    if at_sample:
        return Reference(inputs, bundle.sample_outputs, f"{bundle.manifest.sample_source} on the sample")
    if not has_verified_onnx(bundle.manifest):
        return Reference(inputs, None, "only the sample's shape has a reference, with no verified ONNX file")
    try:
        opened = session.result() if session else _session(bundle)
        return Reference(inputs, opened.run(inputs), "ONNX Runtime on the ONNX file")
    except Exception as error:  # ONNX Runtime's errors share no base
        return Reference(inputs, None, f"the ONNX file gives no reference: {summary(error, lines=1)}")


def _compare(
    name: str, ours: NDArray[Any], theirs: NDArray[Any], note: str, precision: str, override: float | None
) -> Verdict:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        raise BrokenExecutableError(
            f"it gives {name!r} as {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        )
    tolerance, ties = tolerance_of(theirs, override), TIES
    if precision != FULL:
        tolerance, ties = max(tolerance, REDUCED_TOLERANCE if tolerance else 0), REDUCED_TIES
    error = relative_error(ours, theirs)
    if tolerance < error < math.inf:
        a, b = (np.nan_to_num(array.astype(np.complex128), posinf=0, neginf=0) for array in (ours, theirs))
        tipped = np.abs(a - b) > tolerance * max(1, np.abs(b).max())
        if 0 < tipped.sum() <= ties * tipped.size:
            error = relative_error(ours[~tipped], theirs[~tipped])
            note += f", but for {tipped.sum()} of {tipped.size} values of {name!r}"
    if error > tolerance:
        raise BrokenExecutableError(
            f"its {name!r} is {error:.2e} from {note}, and the tolerance is {tolerance:g}"
        )
    return Verdict(True, True, note, error, tolerance)


def _compare_gradients(actual: Arrays, expected: Arrays, note: str, precision: str) -> Verdict:
    name, error = gradient_samples.distance(expected | actual, expected)
    tolerance = gradient_samples.TOLERANCE if precision == FULL else None
    if not math.isfinite(error) or error > (tolerance or math.inf):
        raise BrokenExecutableError(f"its gradient of {name!r} is {error:.2e} from {note}")
    return Verdict(True, True, note, error, tolerance)
