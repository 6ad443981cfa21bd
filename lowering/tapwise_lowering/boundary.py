"""The ways into JAX, each in 64-bit mode. Outside that mode JAX turns 2**40 into 0 without a word.

The mode belongs to a thread, and the caller's own is left as it is.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax

from tapwise_lowering.ir.dtypes import x64


def call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with x64():
        return function(*arguments, **keywords)


def eval_shape(function: Callable[..., Any], *arguments: Any) -> Any:
    return call(jax.eval_shape, function, *arguments)


def trace(function: Callable[..., Any], *arguments: Any, **jit_options: Any) -> jax.stages.Traced:
    traced: jax.stages.Traced = call(jax.jit(function, **jit_options).trace, *arguments)
    return traced


def to_stablehlo(traced: jax.stages.Traced) -> jax.stages.Lowered:
    lowered: jax.stages.Lowered = call(traced.lower)
    return lowered


def compile(module: jax.stages.Lowered, xla_options: Mapping[str, Any]) -> Any:
    """Run the result through `call`."""
    return call(module.compile, xla_options)


def device_put(arrays: Any, device: Any, may_alias: bool | None = None) -> Any:
    return call(jax.device_put, arrays, device, may_alias=may_alias)


@contextmanager
def on_cpu() -> Iterator[None]:
    """For checks, which run op by op or compile as they go."""
    with x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield
