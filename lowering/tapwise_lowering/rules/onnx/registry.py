"""What the importer must know of each rule, and the evaluation of shape arithmetic at compile time."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.errors import InconclusiveDimensionOperation

from tapwise_lowering.errors import InputError, NotSymbolicError, TapwiseError, UnsupportedError
from tapwise_lowering.kernels.pointwise import array_of
from tapwise_lowering.rules.onnx.known import MAX_KNOWN, SMALL, holds_sizes, is_known, known, traced
from tapwise_lowering.rules.registry import Function, rule

NEWEST_OPSET = 29
DEPENDS_ON_DATA = "depends on the data, and XLA needs every shape before it runs"


class Folds(IntEnum):
    """The known values that a rule can work on in NumPy."""

    NOTHING = 0
    NUMBERS = 1
    SIZES = 2


@dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    signature: inspect.Signature
    constants: frozenset[int]
    """The inputs that must be known, since a shape or the kernel depends on them."""
    likes: frozenset[int]
    """The inputs of which it reads only the shape and dtype."""
    folds: Folds
    plain: bool
    """Whether it takes every input as it is, known or not."""


OPS: dict[str, Op] = {}
_CHANGES: dict[str, list[int]] = {}


def onnx(
    *names: str,
    before: int | None = None,
    constants: Sequence[int] = (),
    likes: Sequence[int] = (),
    folds: Folds = Folds.NOTHING,
    plain: bool = False,
    **takes: bool,
) -> Callable[[Function], Function]:
    """Register the rule of ONNX ops or, with `before`, of what they meant until that opset.

    `takes` are the flags of a `Rule`.
    """

    def register(function: Function) -> Function:
        op = Op(function, inspect.signature(function), frozenset(constants), frozenset(likes), folds, plain)
        for name in names:
            if before is not None:
                _CHANGES.setdefault(name, []).append(before)
            full = f"onnx.{name}" if before is None else f"onnx.{name}.before{before}"
            rule(full, **takes)(partial(_lower, op))
            OPS[full] = op
        return function

    return register


def name_at(op_type: str, opset: int) -> str:
    """The rule for an op of a file with this opset."""
    later = [change for change in _CHANGES.get(op_type, ()) if opset < change]
    return f"onnx.{op_type}.before{min(later)}" if later else f"onnx.{op_type}"


def _lower(op: Op, /, *inputs: Any, static: bool = False, **attributes: Any) -> Any:
    """The importer sets `static` on the nodes that a shape depends on."""
    try:
        return _evaluate(op, inputs, partial(op.function, **attributes), static)
    except InconclusiveDimensionOperation as error:
        raise NotSymbolicError(str(error).splitlines()[0]) from None
    except TapwiseError:
        raise
    except (TypeError, ValueError, IndexError, ArithmeticError) as error:  # how JAX refuses shapes
        raise InputError(str(error).strip().partition("\n")[0]) from None


def _evaluate(op: Op, inputs: Sequence[Any], function: Callable[..., Any], static: bool) -> Any:
    for at in op.constants:
        if at < len(inputs) and not is_known(inputs[at]):
            raise UnsupportedError(f"input {at} {DEPENDS_ON_DATA}")
    if op.plain:
        return function(*inputs)
    fixed = op.constants | op.likes
    data = jax.tree.leaves([x for at, x in enumerate(inputs) if at not in fixed])

    def in_jax() -> Any:
        return function(*(x if at in fixed else traced(x) for at, x in enumerate(inputs)))

    if not is_known(data):
        return in_jax()
    symbolic = any(map(holds_sizes, data))
    if op.folds >= (Folds.SIZES if symbolic else Folds.NUMBERS) and sum(x.size for x in data) <= SMALL:
        with suppress(*(() if static else (NotSymbolicError, InconclusiveDimensionOperation))):
            with np.errstate(all="ignore"):
                result = jax.tree.map(known, function(*inputs))
            if _size(result) <= SMALL:
                return result
    return _at_once(lambda: array_of(in_jax()), any(map(holds_sizes, inputs))) if static else in_jax()


def _size(values: Any) -> int:
    return sum(int(x.size) for x in jax.tree.leaves(values))


def _at_once(in_jax: Callable[[], Any], symbolic: bool) -> Any:
    """The long tail of shape arithmetic: the ordinary rule, run now."""
    if symbolic:
        raise NotSymbolicError(
            "the model computes a shape from a dynamic size in a way with no symbolic form"
        )
    if _size(jax.eval_shape(in_jax)) > MAX_KNOWN:
        raise UnsupportedError(f"a shape is computed from a value of more than {MAX_KNOWN} elements")
    with jax.ensure_compile_time_eval(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.tree.map(np.asarray, in_jax())
