"""The `train` job: from a version and a dataset to the model's next version."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import jax

from tapwise_export.bundle import Bundle
from tapwise_export.compiler import executable
from tapwise_export.compiler.program import Program
from tapwise_export.compiler.steps import StepCompiler
from tapwise_export.format.validation import validate
from tapwise_export.hardware import devices, targets
from tapwise_export.hardware.devices import Device
from tapwise_export.hardware.targets import Target
from tapwise_lowering.ir.dtypes import dtype_named
from tapwise_server.datasets.contents import Contents
from tapwise_server.jobs import routing
from tapwise_server.jobs.context import Context
from tapwise_server.jobs.executable_cache import PoolCache
from tapwise_server.jobs.memory import NEEDED
from tapwise_server.jobs.queue import JobSpec
from tapwise_server.jobs.services import Services
from tapwise_server.store.bundles import Bundles
from tapwise_server.store.checkpoints import Checkpoints
from tapwise_server.store.datasets import Datasets
from tapwise_server.store.versions import Version
from tapwise_server.training import plan as planning
from tapwise_server.training.loop import Loop, Trained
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
    recipe = replace(recipe, model=version.model, version=version.version, device=target.name)
    manifest, graph, processing_spec = services.bundles.outline(version)
    subject = Subject(manifest, graph, services.bundles.train_graph(version), processing_spec)
    plan = _plan(recipe, subject, services.datasets, services.settings.max_pixels)
    executable.check_dtypes(Program(plan.step.training.graph, manifest.weights), target)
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
    device = devices.for_job(
        context.lease, Target(str(recipe.device)), 1 if recipe.compile_only else recipe.devices
    )
    with Bundles(store).opened(parent) as bundle:
        plan = _plan(recipe, Subject.of(bundle), Datasets(store), request["max_pixels"])
        if recipe.compile_only:
            return _compile_only(plan, bundle, device, context)
        compiler = StepCompiler(device, PoolCache(context, parent.graph), recipe.precision)
        trainer = Trainer(plan.step_for(device), device.handles, compiler)
        trained = _train(plan, bundle, trainer, request, context)
        context.advance({"step": plan.steps, "total": plan.steps, "stage": "checking the new version"})
        version, check = _publish(plan, parent, bundle, trained, context)
    result = {"model": version.model, "version": version.version, "parent": parent.version, "check": check}
    result |= {name: trained.notes[name] for name in ("step", "loss", "validation")}
    return {**result, **trainer.loss_scaling(), "devices": device.count, "compiled": compiler.compiled}


def _train(
    plan: Plan, bundle: Bundle, trainer: Trainer, request: Mapping[str, Any], context: Context
) -> Trained:
    datasets, ids = Datasets(context.store), datasets_of(request)
    with ExitStack() as held:
        folder = held.enter_context(context.store.scratch.folder())
        readers = []
        for part, dataset in ((plan.parts.training, ids[0]), (plan.parts.validation, ids[-1])):
            if part is not None:
                scratch = held.enter_context(context.store.scratch.folder())
                readers.append(held.enter_context(part.feed.opened(datasets.fetch(dataset, folder), scratch)))
        checkpoints = Checkpoints(context.store, context.attempt.job, context.fence)
        return Loop(plan, trainer, readers, checkpoints, context.advance).run(bundle.weights)


def _publish(
    plan: Plan, parent: Version, bundle: Bundle, trained: Trained, context: Context
) -> tuple[Version, Any]:
    from tapwise_server.training import publishing  # no server needs its imports

    with context.store.scratch.folder("the trained bundle") as folder:
        status = publishing.write(bundle, trained.weights, plan.parts.class_names, folder)
        version = Bundles(context.store).publish(
            parent.model,
            folder,
            parent.shapes,
            parent=parent.version,
            job=context.attempt.job,
            fence=context.fence,
        )
    return version, asdict(status)


def _compile_only(plan: Plan, bundle: Bundle, device: Device, context: Context) -> dict[str, Any]:
    """For one device, and its share of a batch."""
    context.progress(0, 1, f"the training step for {device.target.name}")
    full, count, started = plan.batch_sizes[0], plan.recipe.devices or 1, time.perf_counter()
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
