"""Programs to executables. `Compiler` is the seam between running a model and compiling it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Protocol, TypeAlias

import jax
from jax import Array

from tapwise_export.program import Program
from tapwise_lowering.dtypes import full_width

Executable: TypeAlias = Callable[..., Sequence[Array]]
"""Takes a program's arguments on the compiler's device. Call it inside `full_width()`."""

CPU_OPTIONS: dict[str, str | bool] = {
    # YNNPACK for matrix products only: its convolutions are slower than Eigen's.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}


class Compiler(Protocol):
    @property
    def device(self) -> Any:
        """Where the executables run."""

    def compile(self, program: Program, sizes: Mapping[str, int]) -> Executable:
        """An executable for sizes that have passed the graph's guards."""


class LocalCompiler:
    """Compiles for the CPU, in the calling process."""

    @property
    def device(self) -> Any:
        return jax.devices("cpu")[0]

    def compile(self, program: Program, sizes: Mapping[str, int]) -> Executable:
        with full_width(), jax.default_device(self.device):
            lowered = program.jitted("cpu").lower(*program.abstract_arguments(sizes))
            executable: Executable = lowered.compile(cpu_options())
        return executable


@cache
def cpu_options() -> dict[str, str | bool]:
    """`CPU_OPTIONS`, if this XLA has them."""
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            jax.jit(lambda x: x).lower(0).compile(CPU_OPTIONS)
    except jax.errors.JaxRuntimeError:  # the option is experimental, and only a matter of speed
        return {}
    return CPU_OPTIONS
