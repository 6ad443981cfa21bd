"""The precision of float32 matrix products and convolutions. Resizes and pads always keep all of theirs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from jax import Array, lax

from tapwise_lowering.dtypes import DTYPES, FLOAT32

FULL = "full"
EMULATED = {"tf32": "tf32-emulated"}
"""Precisions that a CPU lacks → a stand-in that rounds alike, for measuring their error there."""

_current = ContextVar("precision", default=FULL)


@contextmanager
def products_in(precision: str) -> Iterator[None]:
    """Trace products and convolutions in `full`, `tf32` or `bf16` precision."""
    token = _current.set(precision)
    try:
        yield
    finally:
        _current.reset(token)


def multiply(product: Callable[[Array, Array, lax.Precision], Array], a: Array, b: Array) -> Array:
    match _current.get() if a.dtype == FLOAT32 else FULL:
        case "bf16":
            narrow = DTYPES["bfloat16"]
            return product(a.astype(narrow), b.astype(narrow), lax.Precision.DEFAULT).astype(FLOAT32)
        case "tf32":
            return product(a, b, lax.Precision.HIGH)
        case "tf32-emulated":
            a, b = (lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10) for x in (a, b))
    return product(a, b, lax.Precision.HIGHEST)
