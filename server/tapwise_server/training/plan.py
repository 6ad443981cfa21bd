"""A recipe, checked against its model and data. All that can be refused before training is refused here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax import ShapeDtypeStruct

from tapwise_export.bundle import Bundle
from tapwise_export.format.manifest import Manifest
from tapwise_export.hardware.devices import Device
from tapwise_export.media.formats import MAX_PIXELS
from tapwise_export.media.spec import ProcessingSpec
from tapwise_lowering import boundary
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir import guards, signature
from tapwise_lowering.ir.dtypes import dtype_named, is_float
from tapwise_lowering.ir.graph import Graph
from tapwise_lowering.options import Options
from tapwise_server.datasets import batches
from tapwise_server.datasets.batches import Part
from tapwise_server.datasets.contents import Contents
from tapwise_server.datasets.keys import LABEL
from tapwise_server.datasets.tensor_feed import Bound, TensorFeed
from tapwise_server.training import graphs, losses, metrics, parts, terms
from tapwise_server.training.parts import Parts
from tapwise_server.training.recipe import MAX_STEPS, Loss, Recipe
from tapwise_server.training.step import Objective, Step, sizes_of

_VALIDATIONS = 20
"""By default, no more than about this many in a job."""


class Subject(NamedTuple):
    """A bundle without its tensors."""

    manifest: Manifest
    graph: Graph
    train_graph: Graph | None
    processing_spec: ProcessingSpec | None

    @classmethod
    def of(cls, bundle: Bundle) -> "Subject":
        training = bundle.train_graph if bundle.manifest.train_graph else None
        return cls(bundle.manifest, bundle.graph, training, bundle.processing_spec)


@dataclass(frozen=True)
class Plan:
    step: Step
    parts: Parts
    steps: int
    validation_batch: int

    @property
    def recipe(self) -> Recipe:
        return self.step.recipe

    @property
    def steps_an_epoch(self) -> int:
        return batches.steps_an_epoch(len(self.parts.training.rows), self.recipe)

    @property
    def validate_every(self) -> int:
        # People think of patience in epochs, and give a job that stops early far more than it needs.
        epochs = 1 if self.recipe.early_stop else max(1, self.steps // self.steps_an_epoch // _VALIDATIONS)
        return self.recipe.validate_every or epochs * self.steps_an_epoch

    @property
    def batch_sizes(self) -> list[int]:
        return _batch_sizes(len(self.parts.training.rows), self.recipe, self.steps)

    def step_for(self, device: Device) -> Step:
        return self.step.with_options(fuses_attention=device.fuses_attention)

    def filled_to(self, rows: int) -> int:
        """The least batch of the inference graph that holds these rows."""
        assert self.step.validation is not None
        assert self.parts.validation is not None
        return _least_batch(self.step.validation.graph, self.parts.validation, rows) or self.validation_batch


def make(
    recipe: Recipe,
    subject: Subject,
    data: Contents,
    other: Contents | None = None,
    max_pixels: int = MAX_PIXELS,
) -> Plan:
    graph = _graph(recipe, subject)
    recipe = replace(recipe, loss=terms.completed(recipe, graph, subject.processing_spec, data))
    found = parts.of(recipe, graph, subject.processing_spec, data, other, max_pixels)
    rows = len(found.training.rows)
    steps = recipe.steps or (recipe.epochs or 1) * batches.steps_an_epoch(rows, recipe)
    if steps > MAX_STEPS:
        raise InputError(f"epochs: that is {steps:,} steps, and the limit is {MAX_STEPS:,}")
    full, *short = _batch_sizes(rows, recipe, steps)
    training, _ = _objective(graph, recipe.loss, subject.processing_spec, found.training, full)
    for size in short:
        try:
            _objective(graph, recipe.loss, subject.processing_spec, found.training, size)
        except InputError as error:
            raise InputError(
                f"{rows} rows leave a last batch of {size}, which is never padded. {error}"
            ) from None
    validation, size = None, 0
    if found.validation is not None:
        validation, size = _validation(recipe, subject, graph, found.validation)
    elif asked := _needing_validation(recipe):
        raise InputError(f"`{asked}` needs `validation`: a dataset, or a share such as 0.1")
    # Fast math was verified on the graph for inference.
    options = Options(precision=recipe.precision, fast_math=subject.graph.shortcuts)
    learned = _learned(recipe, subject.manifest, training)
    groups = _groups(recipe, subject.manifest)
    return Plan(Step(recipe, training, validation, learned, options, groups), found, steps, size)


def _needing_validation(recipe: Recipe) -> str | None:
    uses = {
        "early_stop": recipe.early_stop,
        "publish: if_better": recipe.publish == "if_better",
        "keep: best": recipe.keep == "best",
        "validate_every": recipe.validate_every,
    }
    return next((name for name, is_used in uses.items() if is_used), None)


def _graph(recipe: Recipe, subject: Subject) -> Graph:
    if recipe.mode == "eval":
        return subject.graph
    if subject.train_graph is None:
        raise InputError(
            f"the model has no training graph: {subject.manifest.formats['training'].reason.rstrip('.')}. "
            "With `mode: eval` it is trained as it infers: no dropout, and batch norm's statistics stay."
        )
    return (
        graphs.with_frozen_batch_norm(subject.train_graph)
        if recipe.freeze_batch_norm
        else subject.train_graph
    )


def _batch_sizes(rows: int, recipe: Recipe, steps: int) -> list[int]:
    reaches_end = steps >= batches.steps_an_epoch(rows, recipe)
    short = rows % recipe.batch_size if reaches_end and rows > recipe.batch_size else 0
    return [min(rows, recipe.batch_size), *[short] * bool(short)]


def _objective(
    graph: Graph, wanted: tuple[Loss, ...], spec: ProcessingSpec | None, part: Part, rows: int
) -> tuple[Objective, list[str]]:
    """Also the metrics that it gives."""
    batch = part.batch(rows)
    try:
        sizes = sizes_of(graph, batch)
    except InputError as error:
        raise InputError(f"a batch of {rows} does not fit the model: {error}") from None
    outputs = {s.name: ShapeDtypeStruct(signature.shape_at(s, sizes), s.dtype) for s in graph.outputs}
    found = tuple(terms.term(loss, spec, outputs[str(loss.output)], batch) for loss in wanted)
    counted = boundary.eval_shape(lambda *arrays: metrics.counts(found, *arrays), outputs, batch)
    if isinstance(part.feed, TensorFeed) and not part.feed.bounds:
        part.feed.bounds += [
            _bound(term, outputs[term.output], batch) for term in found if term.loss.name in losses.ON_CLASSES
        ]
    return Objective(graph, found), metrics.names(counted)


def _bound(term: losses.Term, y: ShapeDtypeStruct, batch: Mapping[str, ShapeDtypeStruct]) -> Bound:
    label = batch[LABEL + term.column]
    classes = 1 if term.class_axis is None else y.shape[term.class_axis]
    are_ids = classes > 1 and (label.ndim < y.ndim or label.shape[term.class_axis or 1] == 1)
    return Bound(term.column, classes - 1 if are_ids else 1, term.ignored)


def _least_batch(graph: Graph, part: Part, rows: int) -> int | None:
    axis, row = graph.inputs[0].shape[0], part.row
    for size in [axis] if isinstance(axis, int) else range(rows, rows + guards.SEARCH_DISTANCE):
        try:
            signature.bind(graph, {spec.name: (size, *row[spec.name].shape) for spec in graph.inputs})
        except InputError:
            continue
        return size
    return None


def _validation(recipe: Recipe, subject: Subject, trained: Graph, part: Part) -> tuple[Objective, int]:
    """In eval mode a model may lack its side outputs, and then often names its main one differently."""
    graph, first = subject.graph, trained.outputs[0].name
    names = {first: graph.outputs[0].name} | {spec.name: spec.name for spec in graph.outputs}
    wanted = tuple(replace(loss, output=names[loss.output]) for loss in recipe.loss if loss.output in names)
    if not wanted:
        raise InputError("validation: in eval mode the model has none of the outputs that the losses take")
    size = _least_batch(graph, part, recipe.batch_size) or _least_batch(graph, part, 1) or recipe.batch_size
    try:
        objective, known = _objective(graph, wanted, subject.processing_spec, part, size)
    except InputError as error:
        raise InputError(f"validation: {error}") from None
    rest = len(part.rows) % size
    if rest and _least_batch(graph, part, rest) != rest and any(loss.name == "model" for loss in wanted):
        raise InputError(
            f"validation: the model's own loss needs whole batches of {size}, and {rest} rows are left"
        )
    if recipe.metric not in known:
        raise InputError(f"metric: this job measures {', '.join(known)}, and not {recipe.metric}")
    return objective, size


def _parameters(manifest: Manifest) -> dict[str, Sequence[str]]:
    """Each one's aliases."""
    return {name: w.aliases for name, w in manifest.weights.items() if w.role in ("parameter", "frozen")}


def _groups(recipe: Recipe, manifest: Manifest) -> dict[str, int]:
    groups: dict[str, int] = {}
    for number, group in enumerate(recipe.optimizer.groups):
        place = f"optimizer.groups.{number}.match"
        if not (own := graphs.matched_by(place, group.match, _parameters(manifest)) - groups.keys()):
            raise InputError(
                f"{place}: earlier groups take every parameter that {group.match[0]!r} matches. "
                "A parameter belongs to the first group that matches it, so put the narrower group first."
            )
        groups |= dict.fromkeys(own, number)
    return groups


def _learned(recipe: Recipe, manifest: Manifest, objective: Objective) -> dict[str, Any]:
    weights = manifest.weights
    frozen = graphs.matched_by("freeze", recipe.freeze, _parameters(manifest))
    behind = graphs.weights_behind(objective.graph, [term.output for term in objective.terms]) - frozen
    dtypes = {n: dtype_named(w.dtype) for n, w in weights.items() if w.role == "parameter" and n in behind}
    if not (learned := {name: dtype for name, dtype in dtypes.items() if is_float(dtype)}):
        raise InputError("nothing is left to learn: every parameter that the loss depends on is frozen")
    return learned
