"""Element types: their names, PyTorch's promotion rules, and the one switch for 64-bit mode."""

from contextlib import AbstractContextManager
from functools import reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from tapwise_lowering.errors import InputError

DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
DTYPES: dict[str, DType] = {name: jnp.dtype(name) for name in ("bool", *_INTEGERS, *FLOATS, "complex64")}
"""What a bundle can hold."""


def full_width() -> AbstractContextManager[Any]:
    """Keep 64-bit types, on this thread. Outside it JAX turns 2**40 into 0 without a word.

    Every trace, compile, transfer and call of a graph happens inside it.
    """
    scope: AbstractContextManager[Any] = jax.enable_x64(True)
    return scope


def refuse_narrowing(op: str, dtype: DType) -> None:
    """For code that follows its caller's mode: refuse a type that JAX would narrow."""
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise InputError(
            f"{op}: the input is {dtype}, but JAX's 64-bit mode is off and would narrow it. "
            "Call it inside `with jax.enable_x64(True):`, or cast the input yourself."
        )


def dtype_named(name: str) -> DType:
    if name not in DTYPES:
        raise InputError(f"dtype {name!r} is not supported; expected one of {', '.join(DTYPES)}")
    return DTYPES[name]


def is_float(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def accumulator(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` runs in: float32 for half precision."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def _category(dtype: DType) -> int:
    return 3 if dtype.kind == "c" else 2 if is_float(dtype) else int(dtype.kind != "b")


def _promote(a: DType, b: DType) -> DType:
    if _category(a) != _category(b):
        return max(a, b, key=_category)
    return jnp.promote_types(a, b)


def result_type(*operands: Any) -> DType:
    """PyTorch's promotion: a 0-d tensor, then a Python number, counts only if of a higher category."""
    tiers: tuple[list[DType], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, jax.Array):
            tiers[operand.ndim == 0].append(operand.dtype)
        else:
            kinds: dict[type, str] = {bool: "bool", float: "float32", complex: "complex64"}
            tiers[2].append(DTYPES[kinds.get(type(operand), "int64")])
    return max((reduce(_promote, tier) for tier in tiers if tier), key=_category)
