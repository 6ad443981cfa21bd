"""The instruction sets that kernels are generated for. One description of each serves every kernel."""

import platform
from functools import cache
from typing import NamedTuple


class InstructionSet(NamedTuple):
    name: str
    architecture: str
    cpu: str
    """LLVM's name for the least processor that has it."""
    features: tuple[str, ...]
    """What a processor must report."""
    lanes: int
    """Float32 values in one vector."""
    registers: int


AVX2 = InstructionSet("avx2", "x86_64", "x86-64-v3", ("avx2", "fma", "bmi2", "lzcnt", "movbe"), 8, 16)
AVX512 = InstructionSet(
    "avx512", "x86_64", "x86-64-v4", (*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"), 16, 32
)
NEON = InstructionSet("neon", "aarch64", "generic", (), 4, 32)
"""Every 64-bit Arm processor has it."""
INSTRUCTION_SETS = {each.name: each for each in (AVX512, AVX2, NEON)}
"""The best first."""


@cache
def available() -> tuple[InstructionSet, ...]:
    """Those that this machine runs, the best first."""
    if platform.system() != "Linux":
        return ()
    from llvmlite.binding import get_host_cpu_features  # see `machine`

    own = [each for each in INSTRUCTION_SETS.values() if each.architecture == platform.machine()]
    return tuple(each for each in own if all(get_host_cpu_features().get(f) for f in each.features))
