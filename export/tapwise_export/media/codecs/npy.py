"""Reads and writes NumPy's .npy files. An array of objects is never unpickled."""

import io
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tapwise_lowering.errors import InputError


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype. The stream is left at the first value."""
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def rank_in(head: bytes) -> int | None:
    """From a file's first kilobytes."""
    try:
        return len(read_header(io.BytesIO(head))[0])
    except (ValueError, SyntaxError, TokenError):
        return None  # reading the file will say what is wrong with it


def read(data: bytes) -> NDArray[Any]:
    """A view of the bytes, so that a false header allocates nothing."""
    shape, fortran, dtype = read_header(stream := io.BytesIO(data))
    if dtype.hasobject:
        raise InputError("it holds Python objects, and not numbers")
    return np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape, order="F" if fortran else "C")


def write(array: NDArray[Any]) -> bytes:
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()
