"""The user's names for dynamic axes."""

from collections.abc import Mapping
from typing import TypeAlias

from tapwise_export.storage import Arrays
from tapwise_lowering.dtypes import dtype_named
from tapwise_lowering.errors import InputError
from tapwise_lowering.expressions import Expr
from tapwise_lowering.graph import TensorSpec
from tapwise_lowering.signature import axis_sizes, check_names

Dynamic: TypeAlias = Mapping[str, Mapping[int, str]]
"""Input → axis → name. Axes of one name have one size."""


def input_specs(sample: Arrays, dynamic: Dynamic) -> list[TensorSpec]:
    if not isinstance(dynamic, Mapping) or not all(isinstance(axes, Mapping) for axes in dynamic.values()):
        raise InputError(f'dynamic must look like {{"x": {{0: "batch"}}}}, got {dynamic!r}')
    check_names("input", dynamic, sample, complete=False)
    specs = []
    for name, array in sample.items():
        shape: list[Expr] = list(array.shape)
        for axis, label in dynamic.get(name, {}).items():
            if not isinstance(axis, int) or not -array.ndim <= axis < array.ndim:
                raise InputError(
                    f"input {name!r} has axes 0 to {array.ndim - 1}, so axis {axis!r} cannot be dynamic"
                )
            if not (isinstance(label, str) and label.isascii() and label.isidentifier()):
                raise InputError(f"input {name!r}: an axis's name is letters, digits and _, got {label!r}")
            shape[axis] = label
        specs.append(TensorSpec(name, dtype_named(array.dtype.name), tuple(shape)))
    axis_sizes(specs, {name: array.shape for name, array in sample.items()})
    return specs
