"""One tensor on the wire, as JSON values or as little-endian bytes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_lowering.dtypes import DTYPES, DType, is_float
from tapwise_lowering.errors import InputError

_DATATYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{name: name.upper() for name, dtype in DTYPES.items() if dtype.kind in "iu"},
}


def datatype(dtype: DType) -> str:
    if dtype.hasobject:
        return "BYTES"
    if dtype.name not in _DATATYPES:
        raise InputError(f"the Open Inference Protocol has no datatype for {dtype}")
    return _DATATYPES[dtype.name]


def dtype_of(name: str) -> DType:
    return next(DTYPES[ours] for ours, theirs in _DATATYPES.items() if theirs == name)


def from_bytes(name: str, data: memoryview, dtype: DType, shape: Sequence[int]) -> NDArray[Any]:
    expected = math.prod(shape) * dtype.itemsize
    if len(data) != expected:
        raise InputError(
            f"input {name!r}: expected {expected} bytes for {datatype(dtype)}{list(shape)}, got {len(data)}"
        )
    array = np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)
    return array.reshape(shape)


def from_values(name: str, data: list[Any], dtype: DType, shape: Sequence[int]) -> NDArray[Any]:
    """Flat, or nested as the shape says. A value is never truncated, wrapped or turned into inf."""
    values = data
    if data and isinstance(data[0], list):
        values = [data]
        for size in shape:
            if not all(isinstance(row, list) and len(row) == size for row in values):
                raise InputError(f"input {name!r}: data is nested, but not as its shape {list(shape)} says")
            values = [value for row in values for value in row]
    if len(values) != math.prod(shape):
        raise InputError(
            f"input {name!r}: expected {math.prod(shape)} values for shape {list(shape)}, got {len(values)}"
        )
    allowed: set[type] = {bool} if dtype.kind == "b" else {int, float}
    if not set(map(type, values)) <= allowed:
        raise _unfit(name, dtype, next(value for value in values if type(value) not in allowed))
    if is_float(dtype):
        return _floats(name, values, dtype).reshape(shape)
    if dtype.kind != "b":
        limits = np.iinfo(dtype)
        for value in values:
            if not limits.min <= value <= limits.max or value != int(value):
                raise _unfit(name, dtype, value)
    return np.array(values, dtype).reshape(shape)


def _floats(name: str, values: list[Any], dtype: DType) -> NDArray[Any]:
    try:
        wide = np.array(values, np.float64)
    except OverflowError:
        raise _unfit(name, dtype, max(values, key=abs)) from None
    with np.errstate(over="ignore"):
        array = wide.astype(dtype)
    if (overflowed := np.isinf(array) & np.isfinite(wide)).any():
        raise _unfit(name, dtype, values[overflowed.argmax()])
    return array


def _unfit(name: str, dtype: DType, value: Any) -> InputError:
    return InputError(f"input {name!r}: expected {datatype(dtype)} values, got {repr(value)[:40]}")


def to_values(array: NDArray[Any]) -> list[Any]:
    if array.dtype.hasobject:
        return [element.decode() for element in array.flat]
    values: list[Any] = (array.astype(np.float64) if is_float(array.dtype) else array).ravel().tolist()
    return values


def to_bytes(array: NDArray[Any]) -> memoryview:
    if array.dtype.hasobject:
        return memoryview(
            b"".join(part for each in array.flat for part in (len(each).to_bytes(4, "little"), each))
        )
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
