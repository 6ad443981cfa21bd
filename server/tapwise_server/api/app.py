"""The routes and the gateway, put together."""

from functools import cache, partial
from importlib import metadata

from fastapi import APIRouter
from fastapi_offline import FastAPIOffline

from tapwise_server.api import errors, openapi
from tapwise_server.api.access import Access
from tapwise_server.api.gateway import Gateway
from tapwise_server.api.routes import (
    datasets,
    inference,
    jobs,
    operations,
    registry,
    status,
    tensorboard,
    uploads,
)
from tapwise_server.api.routes.calls import Calls
from tapwise_server.jobs.services import Services
from tapwise_server.serving.model_cache import ModelCache
from tapwise_server.serving.scheduler import Scheduler


def build_app(services: Services, models: ModelCache, pages: APIRouter) -> Gateway:
    settings = services.settings
    app = FastAPIOffline(
        title="Tapwise",
        version=metadata.version("tapwise"),
        description="Export, compile, serve and train models. Each route names the scope of its token.",
        redoc_url=None,
        static_url="/docs/static",
        swagger_ui_parameters={"validatorUrl": None},  # by default, a badge from the network
        redirect_slashes=False,
    )
    app.state.settings = settings
    app.include_router(inference.routes(services, models))
    app.include_router(uploads.routes(services))
    app.include_router(registry.routes(services, models))
    app.include_router(jobs.routes(services, models.shutdown.begun))
    app.include_router(datasets.routes(services))
    app.include_router(tensorboard.routes(services))
    app.include_router(operations.routes(services, models.metrics))
    app.include_router(status.routes(services, models))
    app.include_router(pages)
    app.openapi = cache(partial(openapi.document, app))  # type: ignore[method-assign]
    errors.install(app)
    calls = Calls(Scheduler(models, settings), settings)
    access = Access(services, models.lookups)
    return Gateway(app, calls, access, models.metrics, settings)
