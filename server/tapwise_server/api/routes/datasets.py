"""The routes of datasets, and of the checkpoints and outputs that jobs on them leave."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from tapwise_export.media import provenance
from tapwise_server.api.protocol import schemas
from tapwise_server.api.routes import paging
from tapwise_server.api.routes.registry import attachment
from tapwise_server.api.transport import body
from tapwise_server.datasets import contents, report, sources
from tapwise_server.datasets.layouts import Selection
from tapwise_server.datasets.roles import Task
from tapwise_server.errors import ConflictError, DamagedError, NotFoundError
from tapwise_server.jobs.kinds import KINDS, predicting
from tapwise_server.jobs.records import ACTIVE, Job
from tapwise_server.jobs.services import Services
from tapwise_server.store.checkpoints import Checkpoints
from tapwise_server.store.datasets import Dataset
from tapwise_server.store.outputs import Outputs


def routes(services: Services) -> APIRouter:
    router = APIRouter(prefix="/api/v1", tags=["training"])
    datasets, job_queue = services.datasets, services.job_queue
    limit = services.settings.max_upload_mb << 20

    @router.post("/datasets", response_model=Dataset, openapi_extra=schemas.FILE_BODY)
    async def upload_dataset(request: Request) -> Any:
        """The body is a safetensors, npz or zip file. Its SHA-256 is its id."""

        def add(path: Path) -> Dataset:
            found = contents.of(path, services.settings.max_dataset_files, limit)
            return datasets.add(path, asdict(found), found.summary())

        async with body.saved(request, services.store.scratch, limit) as path:
            return await run_in_threadpool(add, path)

    @router.get("/datasets", response_model=schemas.Page[Dataset])
    def list_datasets(limit: paging.Limit = paging.DEFAULT, after: paging.Name = "") -> Any:
        """By id."""
        return paging.page(datasets.after(after, limit + 1), limit, lambda found: found.id)

    @router.get("/datasets/{dataset}", response_model=Dataset)
    def get_dataset(dataset: str, verify: bool = False) -> Any:
        """Its columns, or how many files each folder holds. With `verify`, a damaged copy answers 404."""
        if verify:
            try:
                datasets.check(dataset)
            except DamagedError as error:
                raise NotFoundError(str(error)) from None
        return datasets.get(dataset)

    @router.get("/datasets/{dataset}/layout", response_model=report.Report)
    def get_layout(
        dataset: str,
        inputs: Annotated[list[str] | None, Query(alias="input", description="As in a job.")] = None,
        label: Annotated[str | None, Query(description="As in a job.")] = None,
        skip_unpaired: bool = False,
        task: Annotated[Task | None, Query(description="What the labels are. Default: by the files.")] = None,
        masks: Annotated[int, Query(ge=1, description="How many to read of each split.")] = report.MASKS,
    ) -> Any:
        """The pairs, splits and classes that a job would find in it."""
        if (found := contents.Contents(**datasets.contents(dataset))).format != "files":
            return report.Report(columns=found.columns)
        selection = Selection(tuple(inputs) if inputs else None, label, skip_unpaired=skip_unpaired)
        with (
            services.store.scratch.folder() as folder,
            sources.of_zip(datasets.fetch(dataset, folder)) as files,
        ):
            return report.of(found, files, selection, task, masks, services.settings.max_pixels)

    @router.delete("/datasets/{dataset}", response_model=Dataset)
    def delete_dataset(dataset: str) -> Any:
        """Refused while a queued or running job uses it."""
        found = datasets.get(dataset)
        for job in (job for kind in KINDS for job in job_queue.active(kind)):
            if dataset in (job.request.get("dataset"), job.request.get("validation")):
                raise ConflictError(f"job {job.id} uses this dataset. Cancel it, or wait for it.")
        datasets.delete(dataset)
        return found

    @router.get("/jobs/{job}/checkpoint", **schemas.streams("application/octet-stream"))
    def download_checkpoint(job: str, role: Literal["last", "best"] = "last") -> StreamingResponse:
        """Of a training job that has not succeeded, as safetensors."""
        chunks = Checkpoints(services.store, job_queue.get(job).id).chunks(role)
        return attachment(chunks, f"{job}-{role}.safetensors", "application/octet-stream")

    @router.delete("/jobs/{job}/checkpoint", response_model=Job)
    def delete_checkpoints(job: str) -> Any:
        """A failed or cancelled job then starts over if it is resumed."""
        if (found := job_queue.get(job)).state in ACTIVE:
            raise ConflictError(f"job {found.id} is {found.state}. Cancel it first.")
        Checkpoints(services.store, found.id).forget()
        return found

    @router.get("/jobs/{job}/output", **schemas.streams("application/zip"))
    def download_output(job: str) -> StreamingResponse:
        """Of a predict job that has succeeded: each result under its input's path, and the manifest."""
        if (found := job_queue.get(job)).kind == predicting.KIND and found.state != "succeeded":
            raise ConflictError(f"job {found.id} is {found.state}; its output comes once it has succeeded")
        if not (outputs := Outputs(services.store, found.id)).states():
            raise NotFoundError(
                f"job {found.id} has no output: it is no predict job, or its output was deleted"
            )
        return attachment(outputs.zipped(provenance.NAME), f"{found.id}.zip", "application/zip")

    @router.delete("/jobs/{job}/output", response_model=Job)
    def delete_output(job: str) -> Any:
        """A failed or cancelled job then starts over if it is resumed."""
        if (found := job_queue.get(job)).state in ACTIVE:
            raise ConflictError(f"job {found.id} is {found.state}. Cancel it first.")
        Outputs(services.store, found.id).forget()
        return found

    return router
