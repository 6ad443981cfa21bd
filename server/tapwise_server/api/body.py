"""Reads a request's body, within a limit that holds before and after decompression."""

import json
import zlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ValidationError

from tapwise_export.archive import CHUNK
from tapwise_export.errors import TooLargeError
from tapwise_lowering.errors import InputError

Message = TypeVar("Message", bound=BaseModel)
MAX_JSON = 1 << 20
"""For every JSON body but an inference request."""
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


def _check_size(size: int, limit: int, option: str | None = "--max-body-mb") -> None:
    if size > limit:
        setter = f"; {option} sets it" if option else ""
        raise TooLargeError(f"the request's body is over the limit of {limit} bytes{setter}")


async def _chunks(request: Request, limit: int, option: str | None) -> AsyncIterator[bytes]:
    _check_size(int(request.headers.get("content-length", 0)), limit, option)
    size = 0
    async for chunk in request.stream():
        _check_size(size := size + len(chunk), limit, option)
        yield chunk


async def read(request: Request, limit: int, option: str | None = "--max-body-mb") -> bytes:
    """The raw bytes, whatever the Content-Type: tritonclient sends none."""
    return b"".join([chunk async for chunk in _chunks(request, limit, option)])


async def save(request: Request, path: Path, limit: int) -> None:
    pending = bytearray()
    with path.open("wb") as file:
        async for chunk in _chunks(request, limit, "--max-upload-mb"):
            pending += chunk
            if len(pending) >= CHUNK:
                await run_in_threadpool(file.write, pending)
                pending.clear()
        file.write(pending)


async def read_json(request: Request) -> Any:
    return parse(await read(request, MAX_JSON, None))


def parse(text: bytes, advice: str = "") -> Any:
    try:
        return json.loads(text)  # the standard parser, since clients write NaN and Infinity bare
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}.{advice}") from None


def validate(kind: type[Message], data: Any) -> Message:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise InputError(explain(error.errors()[0])) from None


def explain(problem: Mapping[str, Any]) -> str:
    """One of pydantic's errors, in a sentence."""
    place = ".".join(map(str, problem["loc"])) or "the request"
    if problem["type"] in ("missing", "extra_forbidden"):
        return f"{place} is {'missing' if problem['type'] == 'missing' else 'not a known field'}"
    message = "Input should be a JSON object" if problem["type"] == "model_type" else problem["msg"]
    return f"{place}: {message.removeprefix('Input ')}, got {repr(problem['input'])[:60]}"


def inflate(body: bytes, encoding: str | None, limit: int) -> bytes:
    encoding = (encoding or "identity").lower()
    if encoding == "identity":
        return body
    if encoding not in _WINDOW_BITS:
        raise InputError(f"Content-Encoding: expected gzip or deflate, got {encoding!r}")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        inflated = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InputError(f"the body is not valid {encoding}: {error}") from None
    _check_size(len(inflated), limit)
    if not stream.eof:
        raise InputError(f"the {encoding} body is cut short")
    return inflated
