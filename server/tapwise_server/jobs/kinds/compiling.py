"""The `compile` job: one version's executables for one target."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tapwise_export.compiler import shapes
from tapwise_export.compiler.builder import Builder
from tapwise_export.compiler.cache import FOLDER, FolderCache
from tapwise_export.compiler.program import Program
from tapwise_export.format.manifest import Manifest
from tapwise_export.format.validation import validate
from tapwise_export.hardware import devices, targets
from tapwise_export.hardware.targets import Target
from tapwise_lowering.errors import InputError
from tapwise_server.jobs import routing
from tapwise_server.jobs.compile_requests import KIND, Prepared, Request, spec_for
from tapwise_server.jobs.context import Context
from tapwise_server.jobs.executable_cache import PoolCache
from tapwise_server.jobs.queue import JobQueue, JobSpec
from tapwise_server.jobs.services import Services
from tapwise_server.jobs.yielding import give_way, giving_way
from tapwise_server.store.bundles import Bundles

__all__ = ["KIND", "Request", "prepare", "run"]


def prepare(submitted: Mapping[str, Any], services: Services) -> JobSpec:
    request = validate(Request, submitted)
    version = services.store.registry.get(request.model, request.version)
    services.bundles.require_xla(version, "compiled")
    if request.target_description is None:
        target = services.target if request.target is None else targets.named(request.target)
    elif request.target in (None, "cuda"):
        target = targets.described(request.target_description)
    else:
        raise InputError(f"a target_description goes with the target cuda, got {request.target[:80]!r}")
    sizes = version.shapes
    if request.shapes:
        sizes = shapes.resolve(services.bundles.outline(version).graph, version.sample_sizes, request.shapes)
    precision = request.precision or services.precision_for(target)
    served = target == services.target
    return spec_for(version, target, sizes, precision, request.backward, served=served, tune=request.tune)


def run(request: Mapping[str, Any], context: Context) -> dict[str, Any]:
    job = validate(Prepared, request)
    give_way(context)  # before it claims an executable, which an urgent job would then have to wait for
    version = context.store.registry.get(job.model, job.version)
    device = devices.for_job(context.lease, Target(job.target, job.target_description))
    folder = context.store.data_dir / FOLDER  # what `tapwise compile` has made there
    local = FolderCache(folder) if folder.is_dir() else None
    with Bundles(context.store).opened(version) as bundle:
        device, cache = replace(device, limit=job.memory_limit), PoolCache(context, version.graph)
        builder = Builder(
            bundle, device, cache, job.precision, job.rejected, job.tune, local, partial(giving_way, context)
        )
        if job.gradients:
            program = Program(bundle.graph, bundle.manifest.weights, job.gradients, job.precision)
            reports = [builder.build(program, sizes).to_json() | {"backward": None} for sizes in job.shapes]
        elif job.to_serve:
            undeclared = [sizes for sizes in bundle.serving_sizes if sizes not in job.shapes]
            backward = job.backward and not _is_quick(bundle.manifest)
            reports = builder.build_all(job.shapes, backward, context.progress, undeclared)
        else:
            reports = builder.build_all(job.shapes, job.backward, context.progress)
    result = {"model": version.model, "version": version.version, "target": device.target.name}
    every = [report for forward in reports for report in (forward, forward["backward"]) if report]
    if any(report["cross_compiled"] for report in every):
        result["replaced_by"] = _queue_on_device(request, device.target, len(every), context)
    return {**result, "executables": reports}


def _is_quick(manifest: Manifest) -> bool:
    """Such an export is for inference alone."""
    training = manifest.formats.get("training")
    return manifest.train_graph is None and training is not None and training.state == "not run"


def _queue_on_device(request: Mapping[str, Any], target: Target, steps: int, context: Context) -> str | None:
    """XLA tunes only with the device at hand, so a worker that has it compiles the same again."""
    job_queue, queue = JobQueue(context.store.database), routing.for_device(target)
    if queue not in job_queue.worker_registry.queues():
        return None
    with context.store.database.writing() as connection:
        connection.execute(context.fence).one()
        return job_queue.submit_in(
            connection, JobSpec(KIND, dict(request), queue, steps), f"after {context.attempt.job}"
        ).id
