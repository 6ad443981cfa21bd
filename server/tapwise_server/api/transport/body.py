"""Reads a request's body, within limits that hold before and after decompression."""

import json
import re
import shutil
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from tapwise_export.errors import TooLargeError
from tapwise_export.format.archive import CHUNK
from tapwise_export.format.validation import check_storable
from tapwise_lowering.errors import InputError
from tapwise_server.serving.payloads import Chunks
from tapwise_server.store.scratch import Scratch

MAX_JSON = 1 << 20
"""For every JSON body but an inference request."""
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_NOT_BRACKETS = bytes(set(range(256)) - set(b'[]{}"'))

Loads = Callable[[bytes], Any]


def check_size(size: int, limit: int, option: str | None, what: str = "the request's body") -> None:
    if size > limit:
        setter = f"; {option} sets it" if option else ""
        raise TooLargeError(f"{what} is over the limit of {limit} bytes{setter}")


async def _chunks(request: Request, limit: int, option: str | None) -> AsyncIterator[bytes]:
    check_size(int(request.headers.get("content-length", 0)), limit, option)
    size = 0
    async for chunk in request.stream():
        check_size(size := size + len(chunk), limit, option)
        yield chunk


def refuse_form(content_type: str) -> None:
    if content_type.lower().startswith("multipart/"):
        raise InputError("send the file itself as the body, as in `curl --data-binary @FILE`, and not a form")


@asynccontextmanager
async def saved(request: Request, scratch: Scratch, limit: int) -> AsyncIterator[Path]:
    """The body as a file, alone in a folder that lasts as long as the block."""
    refuse_form(request.headers.get("content-type", ""))
    pending = bytearray()
    with scratch.folder("the upload") as folder:
        with (path := folder / "upload").open("wb") as file:
            async for chunk in _chunks(request, limit, "--max-upload-mb"):
                pending += chunk
                if len(pending) >= CHUNK:
                    await run_in_threadpool(file.write, pending)
                    pending.clear()
            file.write(pending)
        yield path
        await run_in_threadpool(shutil.rmtree, folder)  # gigabytes take a while to delete


async def _read_json(request: Request) -> Any:
    """Whatever the Content-Type: tritonclient sends none. An empty body is an empty object."""
    text = b"".join([chunk async for chunk in _chunks(request, MAX_JSON, None)])
    return parse_storable(text or b"{}", request.app.state.settings.max_json_depth)


Json = Annotated[Any, Depends(_read_json)]


def parse_storable(text: bytes, max_depth: int, what: str = "the body") -> Any:
    check_storable(data := parse(text, max_depth, what=what), what)
    return data


def parse(
    text: bytes, max_depth: int, advice: str = "", what: str = "the body", loads: Loads = json.loads
) -> Any:
    """The standard parser knows JSON's encodings: UTF-8, UTF-16 and UTF-32, with or without a BOM."""
    if _is_deeper(text, max_depth):
        raise InputError(f"{what} is nested deeper than the limit of {max_depth}; --max-json-depth sets it")
    try:
        return loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}.{advice}") from None


def _is_deeper(text: bytes, limit: int) -> bool:
    if text.count(b"[") + text.count(b"{") <= limit:
        return False
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(re.sub(rb'"[^"]*"', b"", text.translate(None, _NOT_BRACKETS)), np.uint8)
    steps = np.isin(marks, list(b"[{")).astype(np.int8) - np.isin(marks, list(b"]}"))
    return bool(steps.cumsum(dtype=np.int32).max(initial=0) > limit)


def inflate(body: Chunks, encoding: str, limit: int) -> Chunks:
    if (encoding := encoding.strip().lower()) in ("identity", ""):
        return body
    if encoding not in WINDOW_BITS:
        raise InputError(f"Content-Encoding: expected gzip or deflate, got {encoding[:40]!r}")
    stream, parts, size = zlib.decompressobj(WINDOW_BITS[encoding]), [], 0
    try:
        for part in body.parts:
            parts.append(stream.decompress(part, limit + 1 - size))
            size += len(parts[-1])
            check_size(size, limit, "--max-inflated-mb", "the inflated body")
    except zlib.error as error:
        raise InputError(f"the body is not valid {encoding}: {error}") from None
    if not stream.eof or stream.unused_data:
        raise InputError(f"the {encoding} body {'goes on after its end' if stream.eof else 'is cut short'}")
    return Chunks([part for part in parts if part])
