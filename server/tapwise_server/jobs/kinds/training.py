"""The `train` job: from a version and a dataset to the model's next version."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import sqlalchemy as sa

from tapwise_export.bundle import Bundle
from tapwise_export.compiler import executable
from tapwise_export.compiler.program import Program
from tapwise_export.compiler.steps import StepCompiler
from tapwise_export.format.validation import validate
from tapwise_export.hardware import devices, targets
from tapwise_export.hardware.devices import Device
from tapwise_export.hardware.targets import Target
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import dtype_named
from tapwise_server.datasets.batches import Part
from tapwise_server.datasets.contents import Contents
from tapwise_server.jobs import distributed, routing
from tapwise_server.jobs.context import Context
from tapwise_server.jobs.executable_cache import PoolCache
from tapwise_server.jobs.memory import NEEDED
from tapwise_server.jobs.queue import JobSpec
from tapwise_server.jobs.services import Services
from tapwise_server.store.bundles import Bundles
from tapwise_server.store.checkpoints import Checkpoints
from tapwise_server.store.datasets import Datasets
from tapwise_server.store.versions import Version
from tapwise_server.training import head
from tapwise_server.training import plan as planning
from tapwise_server.training.early_stopping import gain
from tapwise_server.training.loop import REPORT_SECONDS, Loop, Trained
from tapwise_server.training.microbatched import Microbatched
from tapwise_server.training.plan import Plan, Subject
from tapwise_server.training.recipe import Recipe
from tapwise_server.training.trainer import Trainer

KIND = "train"


def prepare(submitted: Mapping[str, Any], services: Services) -> JobSpec:
    recipe = validate(Recipe, submitted)
    version = services.store.registry.get(recipe.model, recipe.version)
    services.bundles.require_xla(version, "trained")
    # A job shares the server's GPU, but could never have its TPU.
    target = targets.named(recipe.device or ("cuda" if services.target.platform == "cuda" else "cpu"))
    target.check_precision(recipe.precision)
    if recipe.hosts > 1 and target.platform == "tpu":
        raise InputError("hosts: a job can span machines with CPUs or GPUs, but not the hosts of a TPU slice")
    recipe = replace(recipe, model=version.model, version=version.version, device=target.name)
    manifest, graph, processing_spec = services.bundles.outline(version)
    subject = Subject(manifest, graph, services.bundles.train_graph(version), processing_spec)
    if recipe.head:
        subject = head.outline(subject, version.sample_sizes, recipe.head.classes)
    plan = _plan(recipe, subject, services.datasets, services.settings.max_pixels)
    executable.check_dtypes(Program(plan.step.training.graph, subject.manifest.weights), target)
    if recipe.compile_only and not target.means_attached:
        queue = routing.for_compiler(target.platform)
    else:
        queue = routing.for_training(target)
    request = {**asdict(recipe), "max_pixels": services.settings.max_pixels}
    return JobSpec(KIND, request, queue, 1 if recipe.compile_only else plan.steps)


def datasets_of(request: Mapping[str, Any]) -> list[str]:
    return [request["dataset"], *[request["validation"]] * isinstance(request["validation"], str)]


def _plan(recipe: Recipe, subject: Subject, datasets: Datasets, max_pixels: int) -> Plan:
    other = Contents(**datasets.contents(recipe.validation)) if isinstance(recipe.validation, str) else None
    return planning.make(recipe, subject, Contents(**datasets.contents(recipe.dataset)), other, max_pixels)


def run(request: Mapping[str, Any], context: Context) -> dict[str, Any]:
    store = context.store
    recipe = validate(
        Recipe, {name: value for name, value in request.items() if name not in ("max_pixels", NEEDED)}
    )
    parent = store.registry.get(recipe.model, recipe.version)
    target = Target(str(recipe.device))
    with ExitStack() as held:
        with distributed.joined(context):
            device = devices.for_job(context.lease, target, 1 if recipe.compile_only else recipe.devices)
            handles = distributed.handles(device, context)
            bundle, fresh = held.enter_context(_starting_point(recipe, parent, context))
            plan = _plan(recipe, Subject.of(bundle), Datasets(store), request["max_pixels"])
            if recipe.compile_only:
                return _compile_only(plan, bundle, device, context)
            # Hosts compile side by side, and a GPU's autotuner shares its work out among them.
            cache = None if context.host else PoolCache(context, parent.graph)
            compiler = StepCompiler(device, cache, recipe.precision)
            trainer = Trainer(plan.step_for(device), handles, compiler)
            loop = _train(plan, bundle, trainer, request, context)
            if not trainer.mesh.is_first_host:
                return {}
            trained, scaling = loop.trained(bundle.weights), trainer.loss_scaling()
        context.advance({"step": loop.step, "total": plan.steps, "stage": "checking the new version"})
        candidate = _is_candidate(recipe, trained.notes["validation"], loop.baseline)
        version, check = _publish(plan, parent, bundle, trained, candidate, context)
    return {
        "model": version.model,
        "version": version.version,
        "parent": parent.version,
        "candidate": candidate,
        "check": check,
        **{name: trained.notes[name] for name in ("step", "loss", "validation")},
        "parent_validation": None if recipe.head else loop.baseline,
        "new_weights": fresh,
        "last_step": loop.step,
        "stopped_early": loop.step < plan.steps,
        **scaling,
        "hosts": recipe.hosts,
        "devices": len(handles),
        "compiled": compiler.compiled,
    }


@contextmanager
def _starting_point(recipe: Recipe, parent: Version, context: Context) -> Iterator[tuple[Bundle, list[str]]]:
    """The bundle to train, and the names of its weights that were made afresh."""
    with Bundles(context.store).opened(parent) as bundle:
        if recipe.head is None:
            yield bundle, []
            return
        with context.store.scratch.folder("the model with its new classes") as folder:
            yield head.replace(bundle, recipe.head.classes, recipe.seed, folder)


def _train(
    plan: Plan, bundle: Bundle, trainer: Trainer, request: Mapping[str, Any], context: Context
) -> Loop:
    datasets, ids = Datasets(context.store), datasets_of(request)
    checkpoints = Checkpoints(context.store, context.attempt.job, context.fence)
    progress = {"step": (checkpoints.notes("last") or {}).get("step", 0), "total": plan.steps}
    with ExitStack() as held:
        folder = held.enter_context(context.store.scratch.folder())
        readers = []
        for part, dataset in ((plan.parts.training, ids[0]), (plan.parts.validation, ids[-1])):
            if part is not None:
                scratch = held.enter_context(context.store.scratch.folder())
                _check_labels(part, datasets.fetch(dataset, folder), scratch, progress, context)
                readers.append(held.enter_context(part.feed.opened(datasets.fetch(dataset, folder), scratch)))
        loop = Loop(plan, trainer, readers, checkpoints, context.advance)
        loop.run(bundle.weights)
    return loop


def _check_labels(part: Part, path: Path, scratch: Path, progress: dict[str, int], context: Context) -> None:
    """Each host checks its share of them."""
    told_at = time.monotonic()

    def tell(done: int, total: int) -> None:
        nonlocal told_at
        if time.monotonic() - told_at > REPORT_SECONDS:
            told_at = time.monotonic()
            context.advance({**progress, "stage": f"checking the labels: {done / total:.0%}"})

    own = part.rows[context.host.rank :: context.host.among] if context.host else part.rows
    replace(part, rows=own).check(path, scratch, tell)


def _is_candidate(recipe: Recipe, measured: Any, baseline: Any) -> bool:
    if recipe.publish == "if_better":
        return gain(recipe.metric, measured, baseline) <= 0
    return recipe.publish == "candidate"


def _publish(
    plan: Plan, parent: Version, bundle: Bundle, trained: Trained, candidate: bool, context: Context
) -> tuple[Version, Any]:
    from tapwise_server.training import publishing  # no server needs its imports

    def record_scores(connection: sa.Connection, version: Version, _: object) -> None:
        if (part := plan.parts.validation) is not None:
            context.store.scores.record(
                connection,
                version,
                dataset=datasets_of(asdict(plan.recipe))[-1],
                split="validation",
                kind=KIND,
                job=context.attempt.job,
                metrics=trained.notes["validation"],
                samples=len(part.rows),
            )

    with context.store.scratch.folder("the trained bundle") as folder:
        status = publishing.write(bundle, trained.weights, plan.parts.class_names, folder)
        version = Bundles(context.store).publish(
            parent.model,
            folder,
            parent.shapes,
            parent=parent.version,
            job=context.attempt.job,
            fence=context.fence,
            candidate=candidate,
            alongside=record_scores,
        )
    return version, asdict(status)


def _compile_only(plan: Plan, bundle: Bundle, device: Device, context: Context) -> dict[str, Any]:
    """For one device, and its share of a batch."""
    context.progress(0, 1, f"the training step for {device.target.name}")
    full, started = plan.batch_sizes[0], time.perf_counter()
    count = plan.recipe.hosts * (plan.recipe.devices or 1)
    rows = full if full % count else full // count
    trainer = Trainer(plan.step_for(device), device.handles, StepCompiler(device))
    weights = bundle.manifest.weights.items()
    trainer.outline({name: jax.ShapeDtypeStruct(w.shape, dtype_named(w.dtype)) for name, w in weights})
    compiled = trainer.prepare(plan.parts.training.batch(rows))
    context.progress(1, 1, "done")
    is_microbatched = isinstance(compiled, Microbatched)
    main, working = (compiled.update, compiled.working_bytes) if is_microbatched else (compiled, 0)
    peak = executable.peak_memory(main)
    return {
        "model": plan.recipe.model,
        "target": device.target.name,
        "fits": True,
        "ran": False,
        "rows": rows,
        "peak_memory_bytes": peak and peak + working,
        "device_memory_bytes": device.memory,
        "estimated_seconds": None if is_microbatched else executable.estimated_seconds(compiled),
        "compile_seconds": time.perf_counter() - started,
    }
