"""Compiled functions as bytes, and back on any device of the model that they were compiled for."""

from collections.abc import Sequence
from typing import Any

from jax.experimental import serialize_executable

from tapwise_export.compat.jax import deserialize_on
from tapwise_lowering.codegen import primitive


def serialized(compiled: Any) -> Any:
    """What `loaded` takes, with the object code of its generated kernels. It can be pickled."""
    return *serialize_executable.serialize(compiled), primitive.library_in(compiled)


def loaded(parts: Any, handles: Sequence[Any]) -> Any:
    """Only for what Tapwise itself compiled: it is a pickle of native code."""
    (native, in_tree, out_tree, kernels), first = parts, handles[0]
    primitive.register(kernels)
    if first == first.client.devices()[0]:
        return serialize_executable.deserialize_and_load(native, in_tree, out_tree, first.client, handles)
    (replica,) = handles  # a program for several devices starts at the first
    return deserialize_on(replica, native, in_tree, out_tree)
