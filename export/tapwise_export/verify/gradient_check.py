"""Compares the backward pass with the source's."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from jax import Array

from tapwise_export.allocator import give_back
from tapwise_export.compiler.local import compile_once
from tapwise_export.compiler.program import Gradients, Program
from tapwise_export.errors import ExportError, VerificationError
from tapwise_export.format.manifest import GRAD, GRADIENT_SAMPLES, Check, Status
from tapwise_export.format.storage import Arrays
from tapwise_export.overlap import started
from tapwise_export.reference import gradient_samples
from tapwise_export.reference.comparison import TOLERANCES, compare, relative_error
from tapwise_export.verify import divergence, finite_differences, widening
from tapwise_export.verify.source import Capture, Differentiable
from tapwise_export.verify.verifier import Verifier, cause_from
from tapwise_lowering.errors import TapwiseError
from tapwise_lowering.rules.aten.resize_and_pad import TAP_OPS

_STEP = 1e-7
_DIFFERENCE_TOLERANCE = 1e-4


def _noise(like: Arrays, names: Sequence[str]) -> Arrays:
    random = np.random.default_rng(0)
    return {name: random.standard_normal(like[name].shape).astype(like[name].dtype) for name in names}


def check_backward(
    verifier: Verifier, gradients: Gradients, form: Callable[[Arrays], Arrays]
) -> tuple[Status, Arrays]:
    """`form` takes the inputs and the `grad.` of each output. Also returns what to add to the sample."""
    source, probe = verifier.source, verifier.sample
    if not isinstance(source, Differentiable):
        return finite_differences.check_backward(verifier, gradients, form)
    grads = _noise(probe.expected, gradients.of)
    incoming = {GRAD + name: grad for name, grad in grads.items()}
    with started(form, probe.inputs | incoming) as ours:
        try:
            expected = source.gradients(probe.inputs, grads, gradients.wrt)
        except ExportError as error:
            return Status("not run", str(error)), {}
        give_back()
        actual = ours()
    reference = incoming | {
        GRADIENT_SAMPLES + name: values for name, values in gradient_samples.of(actual).items()
    }
    try:
        check = compare("the backward pass", actual, expected, probe.sizes, verifier.tolerance)
        return Status("verified", checks=[check]), reference
    except VerificationError as error:
        gap, mismatch = max(relative_error(actual[name], expected[name]) for name in expected), str(error)
    del actual, expected, ours  # each is as large as the weights
    give_back()
    return _without_rounding(source, verifier, gradients, mismatch, gap), reference


def _without_rounding(
    source: Differentiable, verifier: Verifier, gradients: Gradients, mismatch: str, gap: float
) -> Status:
    """One ReLU that rounds to the other side moves a deep model's float32 gradient by percents, between
    PyTorch's own layouts too. So rounding is ruled out before a mismatch counts as a fault.
    """
    if not math.isfinite(gap):
        with cause_from(lambda: _cause(source, verifier.capture) or ""):
            raise VerificationError(mismatch)
    try:
        how, check = _check_in_float64(source, verifier, gradients)
    except ExportError as second:
        raise VerificationError(f"{mismatch} In float64: {second}") from second
    return Status("verified", f"{how}; the stored module is {gap:.1e} from autograd", [check])


def _backward(capture: Capture, inputs: Arrays, grads: Arrays, wrt: Sequence[str]) -> Callable[[], Arrays]:
    """Compiled with none of the passes, as the stored module is."""
    program = Program(capture.graph, capture.roles, Gradients(tuple(grads), tuple(wrt)))
    values = capture.weights | inputs | {GRAD + name: grad for name, grad in grads.items()}

    def widely(*arrays: Array) -> Any:
        pairs = zip(arrays, program.arguments, strict=True)
        return program.jit("cpu")(*(array.astype(spec.dtype) for array, spec in pairs))

    run = compile_once(widely, *(values[spec.name] for spec in program.arguments))
    return lambda: dict(zip(wrt, run(), strict=True))


def _compare_in_float64(wide: Callable[[], Capture], actual: Arrays, expected: Arrays) -> Check:
    """A model that casts to float32 inside keeps that much rounding. Only a capture shows that."""
    try:
        return compare("the backward pass", actual, expected, {}, TOLERANCES["float64"])
    except VerificationError:
        if not any(node.dtype == np.float32 for node in wide().graph.nodes):
            raise
    return compare("the backward pass", actual, expected, {}, TOLERANCES["float32"])


def _widened_graph(source: Differentiable, verifier: Verifier, gradients: Gradients) -> Check:
    """This spares a second capture, unless the model names float32 itself."""
    probe = verifier.sample
    inputs, grads = widening.arrays(probe.inputs), widening.arrays(_noise(probe.expected, gradients.of))
    with started(_backward, widening.capture(verifier.capture), inputs, grads, gradients.wrt) as compiled:
        expected = source.in_float64().gradients(inputs, grads, gradients.wrt)
        give_back()
        run = compiled()
    with started(run) as actual:  # only now, since each side takes several times the model's memory
        return _compare_in_float64(lambda: source.in_float64().capture(), actual(), expected)


def _check_in_float64(source: Differentiable, verifier: Verifier, gradients: Gradients) -> tuple[str, Check]:
    if isinstance(source, divergence.Stepwise):
        with suppress(TapwiseError):
            return "in float64", _widened_graph(source, verifier, gradients)
    wide = source.in_float64()
    grads = _noise(wide.run(wide.sample), gradients.of)
    expected = wide.gradients(wide.sample, grads, gradients.wrt)
    capture = wide.capture()
    actual = _backward(capture, wide.sample, grads, gradients.wrt)()
    try:
        return "in float64", _compare_in_float64(lambda: capture, actual, expected)
    except VerificationError as mismatch:
        # Finite differences would also pass a model that means its gradient not to be the derivative.
        if cause := _cause(wide, capture):
            raise VerificationError(f"{mismatch}\n{cause}") from None
        return "in float64, by finite differences of the source", _check_by_finite_difference(
            source, actual, grads
        )


def _cause(source: Differentiable, capture: Capture) -> str | None:
    """Why the gradients differ. None if that may be the source's own fault in a resize."""
    if not isinstance(source, divergence.Stepwise):
        return None
    if own := source.own_gradients():
        return (
            f"The model has a backward pass of its own in {', '.join(own)}, and capture keeps only the "
            "forward one. Make that a custom op and give it a rule (tapwise.register_rule, with "
            "jax.custom_vjp)."
        )
    resizes = 0
    for node, sentence in divergence.in_gradients(capture, source.steps(source.sample)):
        if node.op not in TAP_OPS:
            return sentence
        resizes += 1
    return None if resizes else "No node's derivative differs, so look for a hook that changes a gradient."


def _check_by_finite_difference(source: Differentiable, actual: Arrays, grads: Arrays) -> Check:
    """For the few resizes whose backward in PyTorch is not the transpose of its own forward."""
    direction = _noise(actual, list(actual))

    def loss(step: float) -> float:
        moved = source.in_float64({name: step * d for name, d in direction.items()})
        outputs = moved.run(moved.sample)
        return sum(float(np.vdot(outputs[name], grad)) for name, grad in grads.items())

    ours = sum(float(np.vdot(actual[name], d)) for name, d in direction.items())
    theirs = (loss(_STEP) - loss(-_STEP)) / (2 * _STEP)
    return compare(
        "the backward pass", {"slope": np.array(ours)}, {"slope": np.array(theirs)}, {}, _DIFFERENCE_TOLERANCE
    )
