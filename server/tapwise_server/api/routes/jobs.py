"""The routes of the pool: jobs, their events, and the workers."""

import asyncio
import json
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from operator import itemgetter
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Header, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.signature import check_names
from tapwise_server.api import access
from tapwise_server.api.protocol import schemas
from tapwise_server.api.routes import paging
from tapwise_server.api.transport import body
from tapwise_server.errors import NotFoundError
from tapwise_server.jobs.kinds import KINDS
from tapwise_server.jobs.queue import JobQueue
from tapwise_server.jobs.records import ACTIVE, Job, State
from tapwise_server.jobs.services import Services
from tapwise_server.store.database import Outage

MAX_KEY = 200
_POLL_SECONDS = 0.1
_SLOW_POLL_SECONDS, _SLOW_AFTER_SECONDS = 0.5, 5
_KEEP_ALIVE_SECONDS = 10
_EVENTS_AT_ONCE = 500


def routes(services: Services, closing: threading.Event) -> APIRouter:
    router, job_queue = APIRouter(prefix="/api/v1", tags=["jobs"]), services.job_queue

    @router.post("/jobs", response_model=Job, openapi_extra=schemas.json_body("JobRequest"))
    def submit_job(request: Request, submitted: body.Json) -> Any:
        """A repeated `Idempotency-Key` header gives the same job. An export job needs the scope admin."""
        if not isinstance(submitted, dict) or not isinstance(submitted.get("kind"), str):
            raise InputError(f"expected a JSON object with a kind, which is one of {', '.join(KINDS)}")
        check_names("kind", [submitted["kind"]], KINDS, complete=False)
        access.require(request.scope, KINDS[submitted["kind"]].scope)
        key = submitted.pop("idempotency_key", request.headers.get("idempotency-key"))
        if key is not None:
            if not (isinstance(key, str) and 0 < len(key) <= MAX_KEY and key.isprintable()):
                raise InputError(f"the idempotency key must be text of 1 to {MAX_KEY} characters")
            key = f"user {key}"
            if job := job_queue.earlier(key, submitted):  # before the checks, since an alias may have moved
                return job
        fields = {name: value for name, value in submitted.items() if name != "kind"}
        return job_queue.submit(KINDS[submitted["kind"]].prepare(fields, services), key, submitted)

    @router.get("/jobs", response_model=schemas.Page[Job])
    def list_jobs(
        limit: paging.Limit = paging.DEFAULT, after: paging.Number = None, state: str | None = None
    ) -> Any:
        """Newest first."""
        check_names("state", [state] if state is not None else [], get_args(State), complete=False)
        return paging.page(job_queue.newest(limit + 1, after, state), limit, lambda job: job.number)

    @router.get("/jobs/{job}", response_model=Job)
    def get_job(job: str) -> Any:
        """With its progress, and its result or error."""
        return job_queue.get(job)

    @router.post("/jobs/{job}/cancel", response_model=Job)
    def cancel_job(job: str) -> Any:
        """Ends its process. A training job loses the steps after its `checkpoint_step`."""
        return job_queue.cancel(job)

    @router.post("/jobs/{job}/resume", response_model=Job)
    def resume_job(request: Request, job: str) -> Any:
        """Queues a failed or cancelled job again. Training goes on from its checkpoint."""
        access.require(request.scope, KINDS[job_queue.get(job).kind].scope)
        return job_queue.resume(job)

    @router.get("/jobs/{job}/events", **schemas.streams("text/event-stream", {}))
    def job_events(
        job: str,
        after: paging.Number = None,
        last_event_id: Annotated[int | None, Header(ge=0, lt=2**31)] = None,
    ) -> StreamingResponse:
        """Server-sent events, until the job ends."""
        stream = _events(job_queue, job_queue.get(job).id, last_event_id or after or 0, closing)
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(stream, headers=headers, media_type="text/event-stream")

    @router.get("/workers", response_model=schemas.Page[schemas.Worker])
    def list_workers(limit: paging.Limit = paging.DEFAULT, after: str = "") -> Any:
        """The living ones."""
        found = [worker for worker in job_queue.worker_registry.living() if worker["id"] > after]
        return paging.page(sorted(found, key=itemgetter("id")), limit, itemgetter("id"))

    return router


async def _events(
    job_queue: JobQueue, job_id: str, after: int, closing: threading.Event
) -> AsyncIterator[str]:
    """The stored events after a number, and those that follow, until the job has ended."""
    waiting, spoke = None, (opened := time.monotonic())
    while not closing.is_set():
        with suppress(*Outage):
            try:
                job = await run_in_threadpool(job_queue.get, job_id)
            except NotFoundError:  # retention has removed it
                return
            while after < job.events:
                if not (found := await run_in_threadpool(job_queue.events, job_id, after, _EVENTS_AT_ONCE)):
                    break
                for event in found:
                    after, waiting = event.number, event.data["waiting"]
                    data = {**event.data, "at": event.at}
                    yield f"id: {after}\nevent: {event.type}\ndata: {json.dumps(data)}\n\n"
            if job.state not in ACTIVE:
                return
            if after == job.events and job.waiting not in (None, waiting):
                waiting = job.waiting  # a reason that is worked out is not stored, and so has no id
                data = {"state": job.state, "progress": job.progress, "waiting": waiting}
                yield f"event: waiting\ndata: {json.dumps(data)}\n\n"
        if time.monotonic() - spoke > _KEEP_ALIVE_SECONDS:
            spoke = time.monotonic()
            yield ": alive\n\n"
        await asyncio.sleep(
            _POLL_SECONDS if time.monotonic() - opened < _SLOW_AFTER_SECONDS else _SLOW_POLL_SECONDS
        )
