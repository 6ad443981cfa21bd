"""Writes model.onnx, and compares ONNX Runtime's results with the source's."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from tapwise_export.errors import ExportError, VerificationError, summary
from tapwise_export.format.manifest import Status
from tapwise_export.reference.onnx_session import MissingKernel, Reference, Session
from tapwise_export.reference.probes import Probe
from tapwise_export.verify import divergence
from tapwise_export.verify.verifier import Form, Verifier
from tapwise_export.writers.onnx import writer
from tapwise_export.writers.onnx.draft import Draft, Original
from tapwise_export.writers.onnx.saving import save
from tapwise_export.writers.onnx.shape_guards import add_guards

_NAME = "ONNX Runtime"


class Converted(NamedTuple):
    model: ir.Model | str
    """Or why the bundle has none."""
    initializers: dict[str, str]
    """The weight that each initializer holds."""
    is_original: bool = False


def convert(verifier: Verifier) -> Converted:
    """Apart from the check, so that an op with no ONNX form fails before anything is compiled."""
    with _writing():
        given = verifier.source.to_onnx()
        if isinstance(given, str):
            return Converted(given, {})
        if isinstance(given, Original):
            return Converted(given.model, dict(given.stored_names), is_original=True)
        return Converted(*writer.finish(given, verifier.capture.graph))


def write_and_check(verifier: Verifier, converted: Converted, path: Path) -> Status:
    if isinstance(model := converted.model, str):
        return Status("absent", model)
    with _writing():
        if not converted.is_original:
            return _write_guarded(model, verifier, path)
        save(model, path)
        checks = verifier.check("the bundle's ONNX file", _form(Reference(path)), verifier.required)
        return Status("verified", checks=checks)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except (VerificationError, OSError):
        raise
    except Exception as error:  # the converter, the checker and the runtime share no base class
        raise ExportError(
            f"the ONNX file could not be written: {summary(error)} "
            'To export without it, pass --formats stablehlo (formats=("stablehlo",)).'
        ) from error


def _form(session: Session | Reference) -> Form:
    return lambda probe: session.run(probe.inputs)


def _write_guarded(model: ir.Model, verifier: Verifier, path: Path) -> Status:
    renamed = writer.renamed_outputs(verifier.capture.graph)

    def write(admitted: Sequence[Probe]) -> Form:
        guarded = model.clone()  # which shares the weights
        add_guards(guarded, verifier.capture.graph, verifier.guards_admitting(admitted))
        save(guarded, path, json.dumps(renamed) if renamed else None)
        onnx.checker.check_model(path)
        return _form(Session(path))

    try:
        form = write(verifier.admitted)
    except MissingKernel as error:  # such as a float64 Conv
        with suppress(MissingKernel):
            write([])
        return Status("not run", f"{_NAME} cannot load it: {summary(error)}")
    # All at once, so that the runtime's memory is not held while other checks have their turns.
    matches = verifier.matching(_NAME, form, [*verifier.required, *verifier.admitted])
    if len(matches) == len(verifier.required) + len(verifier.admitted):
        return Status("verified", checks=[check for _, check in matches])
    del form
    matches = [match for match in matches if any(match[0] is probe for probe in verifier.admitted)]
    form = write([probe for probe, _ in matches])  # which admits only the sizes at which it was verified
    checks = verifier.check(_NAME, form, verifier.required, partial(_locate, verifier, path))
    return Status("verified", checks=checks + [check for _, check in matches])


def _locate(verifier: Verifier, path: Path, probe: Probe) -> str:
    """Writes the model again over the file that failed, with each node's value as an output."""
    draft = verifier.source.to_onnx()
    if not isinstance(draft, Draft) or draft.steps is None:
        return ""
    model, names = writer.standardize(draft), {step.node.name for step in draft.steps(probe.inputs)}
    graph = model.graph
    graph.outputs.extend(
        [v for node in graph for v in node.outputs if v.name in names and v.dtype and not v.is_graph_output()]
    )
    save(model, path)
    inputs = {str(value.name): x for value, x in zip(graph.inputs, probe.inputs.values(), strict=True)}
    return divergence.among(Session(path).run(inputs), draft.steps(probe.inputs), verifier.tolerance)
