"""The application."""

from fastapi import FastAPI

from tapwise_server.api import errors, inference, jobs, registry, uploads
from tapwise_server.api.access import Access
from tapwise_server.services import Services
from tapwise_server.serving.models import Models


def create_app(services: Services, models: Models) -> FastAPI:
    # No /docs: FastAPI's page loads its scripts from the network.
    app = FastAPI(title="Tapwise", openapi_url=None)
    app.include_router(inference.routes(services, models))
    app.include_router(uploads.routes(services))
    app.include_router(registry.routes(services, models))
    app.include_router(jobs.routes(services, models.closing))
    app.add_middleware(Access, token=services.settings.token)
    errors.install(app)
    return app
