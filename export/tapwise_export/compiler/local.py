"""Programs to executables. `Compiler` is the seam between running a model and compiling it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from tapwise_export.allocator import give_back
from tapwise_export.compiler import chains
from tapwise_export.compiler.program import Program
from tapwise_export.compiler.runnable import Bound, Executable
from tapwise_export.hardware.devices import CPU, Device
from tapwise_lowering import boundary
from tapwise_lowering.codegen import machine, primitive
from tapwise_lowering.codegen.cores import core_count
from tapwise_lowering.lower import Lowered
from tapwise_lowering.options import Pick
from tapwise_lowering.passes.equations import with_scopes

XlaOptions: TypeAlias = dict[str, Any]

CPU_OPTIONS: XlaOptions = {
    # YNNPACK's convolutions are slower than Eigen's, and its maxima drop a NaN.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # It would drop the barriers that keep passes of a resize apart, and an optimiser after its gradients.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_cpu_prefer_vector_width": 512,
    # One chain of ops ends before the next begins, which needs the least memory and keeps it in the cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
ONE_RUN_OPTIONS: XlaOptions = {
    # The same HLO passes, but LLVM's are skipped: they take several times as long as one run saves.
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": core_count(),  # each further part only adds its own setup
}
AUTOTUNED_OPTIONS: XlaOptions = {"xla_gpu_autotune_level": 4}
"""XLA's default, stated so that no XLA_FLAGS can turn it off."""
DETERMINISTIC_OPTIONS: XlaOptions = {
    # No atomic sums. XLA then times nothing, and takes the kernel that cuDNN or cuBLAS ranks first.
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_gpu_enable_triton_gemm": False,  # its tiles are of use only when they are timed
}
OPTIONS = {"cpu": CPU_OPTIONS, "cuda": AUTOTUNED_OPTIONS | DETERMINISTIC_OPTIONS, "tpu": {}}


class Terms(NamedTuple):
    """What a caller asks of a compile."""

    limit: int | None = None
    """Of memory, for a shape that a request chose and nobody declared."""
    is_urgent: Callable[[], bool] = lambda: True
    """Whether a request waits for it. One may begin to while it is in hand."""
    waiting: Callable[[str | None], None] = lambda why: None
    """Told while a job is in hand, with why it waits if it does."""


class Need(NamedTuple):
    program: Program
    sizes: Mapping[str, int]
    """They have passed the graph's guards."""
    terms: Terms
    bind: Callable[[Sequence[Executable]], list[Bound]]
    """Gives each replica's executable its weights."""


class Compiler(Protocol):
    @property
    def device(self) -> Device:
        """Where the executables run."""

    def get(self, need: Need) -> tuple[list[Bound], int]:
        """A call for each replica, and the executable's size in bytes, or 0 if that is not known."""


class LocalCompiler:
    """Compiles for the CPU in this process, with no cache or check. `one_run` compiles sooner."""

    device = CPU

    def __init__(self, one_run: bool = False, pick: Pick | None = None) -> None:
        self._one_run, self._pick = one_run, pick

    def get(self, need: Need) -> tuple[list[Bound], int]:
        return need.bind([self.compile(need.program, need.sizes)]), 0

    def compile(self, program: Program, sizes: Mapping[str, int]) -> Executable:
        with jax.default_device(CPU.handle), machine.compiling():
            lowered = program.lower(sizes, "cpu", one_run=self._one_run, pick=self._pick)
            return build(lowered, CPU.handle, partial(compile_for, "cpu", one_run=self._one_run))


def build(lowered: Lowered, handle: Any, compile_traced: Callable[..., Any]) -> Executable:
    """`compile_traced` takes what `compile_for` takes after the platform."""
    # First, while LLVM is still at the kernels of the other.
    prepare = compile_traced(trace_on(handle, lowered.prepare), one_run=True) if lowered.prepared else None
    return Executable(
        compile_traced(trace_on(handle, lowered.main)),
        prepare,
        lowered.prepared,
        lowered.weights,
        lowered.direct,
        lowered.microbatches,
        lowered.memory,
    )


def trace_on(handle: Any, closed: ClosedJaxpr) -> jax.stages.Traced:
    sharding = jax.sharding.SingleDeviceSharding(handle)
    arguments = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in closed.in_avals]
    return boundary.trace(jaxpr_as_fun(closed), *arguments, keep_unused=True)


def compile_for(platform: str, traced: Any, one_run: bool = False, autotuned: bool = False) -> Any:
    """With the platform's options, and any generated kernels. Only a GPU's kernels can be `autotuned`."""
    module = boundary.to_stablehlo(traced)  # first, since the kernels may still be compiling
    primitive.register(primitive.library_of(traced.jaxpr.jaxpr))
    return boundary.compile(module, AUTOTUNED_OPTIONS if autotuned else options_for(platform, one_run))


def options_for(platform: str, one_run: bool = False) -> XlaOptions:
    return cpu_options(one_run) if platform == "cpu" else OPTIONS[platform]


def may_autotune(program: Program, lowered: Lowered) -> bool:
    """The quickest kernels for a scatter or a gradient add in an order that changes from run to run."""
    ops = (equation.primitive.name for equation, _ in with_scopes(lowered.traced.jaxpr))
    return not program.gradients and not any(op.startswith(("scatter", "call_exported")) for op in ops)


def compile_once(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """For a check, on the CPU: just as it is written, and quick to compile. Returns what runs it."""
    with boundary.on_cpu():
        lowered = jax.jit(function).lower(*arguments)
        chains.cut(lowered.compiler_ir())
        compiled = lowered.compile(cpu_options(one_run=True))

    def run() -> Any:
        with boundary.on_cpu():
            results = jax.tree.map(np.asarray, compiled(*arguments))
        give_back()  # what XLA's threads have freed is of no use to PyTorch's
        return results

    return run


def run_once(function: Callable[..., Any], *arguments: Any) -> Any:
    return compile_once(function, *arguments)()


@cache
def cpu_options(one_run: bool = False) -> XlaOptions:
    """Those of the options that this XLA has."""
    wanted = CPU_OPTIONS | (ONE_RUN_OPTIONS if one_run else {})
    return (
        wanted if _are_known(wanted) else {n: value for n, value in wanted.items() if _are_known({n: value})}
    )


def _are_known(wanted: XlaOptions) -> bool:
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            jax.jit(lambda x: x).lower(0).compile(wanted)
    except jax.errors.JaxRuntimeError:  # the options are experimental, and only a matter of speed
        return False
    return True
