"""Whether this process generates kernels, and for which instruction set."""

import os
import platform
from typing import NamedTuple

from tapwise_lowering.codegen import isa, xla_ffi
from tapwise_lowering.errors import InputError

VARIABLE = "TAPWISE_CPU_KERNELS"
"""Names a lesser instruction set, or `xla` for no generated kernels."""


class Kernels(NamedTuple):
    isa: isa.InstructionSet | None
    description: str
    """For reports: the instruction set, or why there is none."""

    @classmethod
    def plain(cls, because: str) -> "Kernels":
        return cls(None, f"plain XLA, because {because}")


def kernels() -> Kernels:
    if (wanted := os.environ.get(VARIABLE, "").strip().lower()) == "xla":
        return Kernels.plain(f"{VARIABLE} says so")
    available = {each.name: each for each in isa.available()}
    if wanted and wanted not in available:
        raise InputError(f"{VARIABLE} is {wanted[:80]!r}; this machine has {', '.join([*available, 'xla'])}")
    if not available:
        return Kernels.plain(
            f"none are generated for this {platform.machine()} processor on {platform.system()}"
        )
    if (version := xla_ffi.installed_version()) != xla_ffi.VERSION:
        found, known = (".".join(map(str, each)) or "unknown" for each in (version, xla_ffi.VERSION))
        return Kernels.plain(f"jaxlib's FFI version is {found}, and the kernels are written for {known}")
    name = wanted or next(iter(available))
    return Kernels(available[name], name)
