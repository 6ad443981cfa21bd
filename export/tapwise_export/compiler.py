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

Options: TypeAlias = dict[str, str | bool]

CPU_OPTIONS: Options = {
    # YNNPACK for matrix products only: its convolutions are slower than Eigen's.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}
ONE_RUN_OPTIONS: dict[str, Any] = {
    # The same HLO passes, but LLVM's are skipped: they take several times as long as one run saves.
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
}


class Compiler(Protocol):
    @property
    def device(self) -> Any:
        """Where the executables run."""

    def compile(self, program: Program, sizes: Mapping[str, int]) -> Executable:
        """An executable for sizes that have passed the graph's guards."""


class LocalCompiler:
    """Compiles for the CPU, in the calling process. `one_run` trades speed for compile time."""

    def __init__(self, one_run: bool = False) -> None:
        self._one_run = one_run

    @property
    def device(self) -> Any:
        return jax.devices("cpu")[0]

    def compile(self, program: Program, sizes: Mapping[str, int]) -> Executable:
        with full_width(), jax.default_device(self.device):
            lowered = program.jitted("cpu").lower(*program.abstract_arguments(sizes))
            executable: Executable = lowered.compile(cpu_options(self._one_run))
        return executable


@cache
def cpu_options(one_run: bool = False) -> Options:
    """Those of the options that this XLA has."""
    wanted = CPU_OPTIONS | (ONE_RUN_OPTIONS if one_run else {})
    return {name: value for name, value in wanted.items() if _is_known(name, value)}


def _is_known(name: str, value: Any) -> bool:
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            jax.jit(lambda x: x).lower(0).compile({name: value})
    except jax.errors.JaxRuntimeError:  # the options are experimental, and only a matter of speed
        return False
    return True
