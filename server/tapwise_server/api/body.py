"""Reads a request's body, within a limit that holds before and after decompression."""

import zlib

from fastapi import Request

from tapwise_lowering.errors import InputError
from tapwise_server.errors import TooLargeError

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"the request's body is over the limit of {limit} bytes; --max-body-mb sets it")


async def read(request: Request, limit: int) -> bytes:
    """The raw bytes, whatever the Content-Type: tritonclient sends none."""
    _check_size(int(request.headers.get("content-length", 0)), limit)
    chunks, size = [], 0
    async for chunk in request.stream():
        _check_size(size := size + len(chunk), limit)
        chunks.append(chunk)
    return b"".join(chunks)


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
