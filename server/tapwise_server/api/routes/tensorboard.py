"""The route that gives a training job's curves to TensorBoard."""

from collections.abc import Iterator

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from tapwise_server.api.protocol import schemas
from tapwise_server.api.protocol.tensorboard import EventFile
from tapwise_server.api.routes.registry import attachment
from tapwise_server.errors import NotFoundError
from tapwise_server.jobs.kinds import training
from tapwise_server.jobs.services import Services

_EVENTS_AT_ONCE = 500
_MEDIA_TYPE = "application/octet-stream"


def routes(services: Services) -> APIRouter:
    router, job_queue = APIRouter(prefix="/api/v1", tags=["training"]), services.job_queue

    def chunks(file: EventFile, job: str) -> Iterator[bytes]:
        yield file.header
        after = 0
        while found := job_queue.events(job, after, _EVENTS_AT_ONCE):
            yield b"".join(file.records({**event.data, "at": event.at}) for event in found)
            after = found[-1].number

    @router.get("/jobs/{job}/tensorboard", **schemas.streams(_MEDIA_TYPE))
    def download_tensorboard_events(job: str) -> StreamingResponse:
        """A TensorBoard event file with a training job's curves so far."""
        if (found := job_queue.get(job)).kind != training.KIND:
            raise NotFoundError(f"job {found.id} is of the kind {found.kind}, and only training has curves")
        file = EventFile(found.id, found.created_at)
        return attachment(chunks(file, found.id), file.name, _MEDIA_TYPE)

    return router
