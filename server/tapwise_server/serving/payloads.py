"""A tensor as it came off the socket, in chunks. It is copied once: to where the model reads it."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tapwise_export.compiler.alignment import empty_aligned
from tapwise_lowering.ir.dtypes import DType

_QUICKER_JOINED = 1 << 16
"""Bytes, up to which XLA's own copy costs less than aligning."""


class Chunks:
    """Bytes that are taken from the front without being joined."""

    __slots__ = ("parts", "size")

    def __init__(self, parts: Sequence[bytes | memoryview]) -> None:
        self.parts, self.size = list(parts), sum(map(len, parts))

    def take(self, count: int) -> "Chunks":
        """Up to `count` bytes."""
        whole, left = 0, count
        while whole < len(self.parts) and len(self.parts[whole]) <= left:
            left -= len(self.parts[whole])
            whole += 1
        taken, self.parts = self.parts[:whole], self.parts[whole:]
        if left and self.parts:
            view = memoryview(self.parts[0])
            taken.append(view[:left])
            self.parts[0] = view[left:]
        front = Chunks(taken)
        self.size -= front.size
        return front

    def take_bytes(self, count: int) -> bytes:
        if not self.parts or len(first := self.parts[0]) <= count:
            return self.take(count).joined()
        self.parts[0], self.size = memoryview(first)[count:], self.size - count
        return bytes(first[:count])

    def head(self, count: int) -> bytes:
        return Chunks(self.parts[:count]).take(count).joined()

    def joined(self) -> bytes:
        return b"".join(self.parts)


class Payload:
    __slots__ = ("chunks", "dtype", "shape")

    def __init__(self, chunks: Chunks, dtype: DType, shape: Sequence[int]) -> None:
        self.chunks, self.dtype, self.shape = chunks, dtype, tuple(shape)


Tensor: TypeAlias = Payload | NDArray[Any]


def as_array(tensor: Tensor) -> NDArray[Any]:
    if not isinstance(tensor, Payload):
        return tensor
    if len(tensor.chunks.parts) == 1:
        return np.frombuffer(tensor.chunks.parts[0], tensor.dtype).reshape(tensor.shape)
    return stacked([tensor], tensor.shape)


def stacked(tensors: Sequence[Tensor], shape: Sequence[int]) -> NDArray[Any]:
    """One after the other, and zeros in the rest of `shape`."""
    dtype, at = tensors[0].dtype, 0
    size = math.prod(shape) * dtype.itemsize
    parts = [p for t in tensors for p in (t.chunks.parts if isinstance(t, Payload) else [bytes_of(t)])]
    if size <= _QUICKER_JOINED:
        return np.frombuffer(b"".join(parts).ljust(size, b"\0"), dtype).reshape(shape)
    flat = empty_aligned([size], np.uint8)
    view = flat.data
    for part in parts:
        view[at : at + len(part)] = part
        at += len(part)
    flat[at:] = 0
    return flat.view(dtype).reshape(shape)


def bytes_of(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
