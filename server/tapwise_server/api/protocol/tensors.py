"""One tensor on the wire, as JSON values or as little-endian bytes."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json, to_json

from tapwise_export.errors import TooLargeError
from tapwise_export.format.datatypes import datatype
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import DTYPES, DType, is_float
from tapwise_server.serving.payloads import Chunks, Payload, Tensor, as_array, bytes_of

MAX_CLASSES = 1 << 20
_LONG_JSON = 1 << 20
_QUICKER_COPIED = 1 << 14
_AT_ONCE = 1 << 14
"""Values. Each conversion holds the interpreter's lock, which other requests need."""


def loads(text: bytes) -> Any:
    """What `json.loads` gives, for JSON that may hold a tensor's values."""
    if len(text) > _LONG_JSON:  # a parser holds the interpreter's lock until it calls back into Python
        return json.loads(text, parse_float=lambda s: float(s), parse_int=lambda s: int(s))
    with suppress(ValueError):  # five times as quick on floats, but it reads only plain UTF-8
        return from_json(text, allow_inf_nan=True)
    return json.loads(text)


def from_bytes(name: str, data: Chunks, stated: int, dtype: DType, shape: Sequence[int]) -> Tensor:
    expected = math.prod(shape) * dtype.itemsize
    if not expected == stated == data.size:
        got = data.size if data.size != expected else f"a binary_data_size of {stated}"
        raise InputError(
            f"input {name!r}: expected {expected} bytes for {datatype(dtype)}{list(shape)}, got {got}"
        )
    if dtype.kind == "b":  # any byte but 0 is true, and XLA knows only 0 and 1
        return np.asarray(as_array(Payload(data, DTYPES["uint8"], shape)) != 0)
    return Payload(data, dtype, shape)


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
    array = np.empty(len(values), dtype)
    for start in range(0, len(values), _AT_ONCE):
        array[start : start + _AT_ONCE] = _converted(name, values[start : start + _AT_ONCE], dtype)
    return array.reshape(shape)


def _converted(name: str, values: list[Any], dtype: DType) -> NDArray[Any]:
    allowed: set[type] = {bool} if dtype.kind == "b" else {int, float}
    if not set(map(type, values)) <= allowed:
        raise _unfit(name, dtype, next(value for value in values if type(value) not in allowed))
    if is_float(dtype):
        return _floats(name, values, dtype)
    if dtype.kind != "b":
        limits = np.iinfo(dtype)
        for value in values:
            if not limits.min <= value <= limits.max or value != int(value):
                raise _unfit(name, dtype, value)
    return np.array(values, dtype)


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


def to_text(array: NDArray[Any]) -> str:
    """Its values as JSON, without the brackets."""
    flat = array.reshape(-1)
    slices = (flat[start : start + _AT_ONCE] for start in range(0, flat.size, _AT_ONCE))
    return ",".join(to_json(_values(part), inf_nan_mode="constants").decode()[1:-1] for part in slices)


def _values(flat: NDArray[Any]) -> list[Any]:
    if flat.dtype.hasobject:
        return [element.decode() for element in flat]
    values: list[Any] = (flat.astype(np.float64) if is_float(flat.dtype) else flat).tolist()
    return values


def to_bytes(array: NDArray[Any]) -> bytes | memoryview:
    if array.dtype.hasobject:
        return memoryview(
            b"".join(part for each in array.flat for part in (len(each).to_bytes(4, "little"), each))
        )
    return array.tobytes() if array.nbytes < _QUICKER_COPIED else bytes_of(array)


def classified(
    array: NDArray[Any], count: int, labels: Sequence[str] | None, is_batched: bool = True
) -> NDArray[Any]:
    """The largest values of each row, as `value:index` or `value:index:label`.

    As in Triton, the whole output of a model that is never batched is one row, and has no axis for it.
    """
    rows = array.reshape(len(array), math.prod(array.shape[1:])) if is_batched else array.reshape(1, -1)
    if min(count, rows.shape[1]) * len(rows) > MAX_CLASSES:
        raise TooLargeError(f"classification: an answer may list at most {MAX_CLASSES:,} classes")
    best = np.argsort(-rows.astype(np.float64), axis=1, kind="stable")[:, :count]
    named = labels if labels and len(labels) == rows.shape[1] else None
    found = np.empty(best.shape, object)
    for (row, place), index in np.ndenumerate(best):
        found[row, place] = (
            f"{rows[row, index]!s}:{index}" + (f":{named[int(index)]}" if named else "")
        ).encode()
    return found if is_batched else found[0]
