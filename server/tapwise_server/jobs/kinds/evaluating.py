"""The `evaluate` job: a version's scores on a dataset. They are kept with the version."""

import math
import time
from collections.abc import Mapping
from typing import Any

from tapwise_export.errors import naming
from tapwise_export.format.validation import validate
from tapwise_server.datasets.contents import Contents
from tapwise_server.evaluation import planning
from tapwise_server.evaluation.evaluation import Evaluation
from tapwise_server.evaluation.options import Options
from tapwise_server.jobs import routing
from tapwise_server.jobs.context import Context
from tapwise_server.jobs.kinds import running
from tapwise_server.jobs.queue import JobSpec
from tapwise_server.jobs.services import Services
from tapwise_server.store.bundles import Bundles
from tapwise_server.store.datasets import Datasets
from tapwise_server.store.versions import Version

KIND = "evaluate"
_REPORT_SECONDS = 2


class Request(Options, running.Request):
    dataset: str


class Prepared(Request, extra="ignore"):
    device: str
    precision: str
    max_pixels: int


def prepare(submitted: Mapping[str, Any], services: Services) -> JobSpec:
    request = validate(Request, submitted)
    version = services.store.registry.get(request.model, request.version)
    target, precision = running.placed(request, version, services)
    pinned = {
        "model": version.model,
        "version": version.version,
        "device": target.name,
        "precision": precision,
        "max_pixels": services.settings.max_pixels,
    }
    job = validate(Prepared, request.model_dump() | pinned)
    total = _plan(job, version, services.bundles, services.datasets).total
    return JobSpec(
        KIND, job.model_dump(mode="json", exclude_none=True), routing.for_prediction(target), total
    )


def _plan(job: Prepared, version: Version, bundles: Bundles, datasets: Datasets) -> Evaluation:
    contents = Contents(**datasets.contents(job.dataset))
    with naming(str(version)):
        return planning.plan(job, *bundles.outline(version), version.sample_sizes, contents, job.max_pixels)


def run(request: Mapping[str, Any], context: Context) -> dict[str, Any]:
    job, store, reported_at = validate(Prepared, request), context.store, -math.inf
    version, datasets = store.registry.get(job.model, job.version), Datasets(store)
    evaluation = _plan(job, version, Bundles(store), datasets)

    def report(done: int, total: int) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            reported_at = time.monotonic()
            context.advance({"step": done, "total": total, "stage": "evaluating"})

    with (
        store.scratch.folder(f"a copy of dataset {job.dataset}") as folder,
        running.loaded(version, job.device, job.precision, context) as model,
    ):
        result = {
            "dataset": job.dataset,
            **evaluation.run(model, datasets.fetch(job.dataset, folder), folder, report),
        }
    with store.database.writing() as connection:
        connection.execute(context.fence).one()
        store.scores.record(connection, version, kind=KIND, job=context.attempt.job, **result)
    context.progress(evaluation.total, evaluation.total, "done")
    return {"model": version.model, "version": version.version, **result}
