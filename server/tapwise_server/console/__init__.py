"""The console: static pages that call the same API as any other client."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from tapwise_server.errors import NotFoundError

_FILES = {path.name: path for path in (Path(__file__).parent / "static").iterdir()}
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    @router.get("/console/{name}")
    async def page(name: str = "index.html") -> FileResponse:
        if (path := _FILES.get(name)) is None:
            raise NotFoundError(f"the console has no file {name[:80]!r}")
        return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])

    return router
