"""JAX's devices for a target: the attached one, or a stand-in that can only be compiled for."""

import hashlib
import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import psutil
from jax.experimental import topologies

from tapwise_export.errors import CompileError, OverBudgetError, gibibytes, summary
from tapwise_export.hardware import leases, machine, targets, tpus
from tapwise_export.hardware.leases import Lease
from tapwise_export.hardware.machine import Accelerator
from tapwise_export.hardware.targets import Target
from tapwise_lowering.errors import InputError

_FUSED_ATTENTION = 8
"""The compute capability from which cuDNN has an attention kernel."""


@dataclass(frozen=True)
class Device:
    target: Target
    attached: bool
    """Whether it is here to run on."""
    limit: int | None = None
    """The bytes that a program may take beside its weights, if a request chose its shape."""
    count: int = 1
    """How many of its kind are in use."""
    card: Accelerator | None = None
    """The first of them. None for the plain CPU, and for a device that is not here."""
    budget: int | None = None
    """The bytes that this process may allocate on each, where others may share them."""

    @property
    def handles(self) -> list[Any]:
        """This host's own."""
        if not self.attached:
            return [_stand_in(self.target)]
        return list(jax.local_devices(backend=self.target.platform)[: self.count])

    @property
    def handle(self) -> Any:
        return self.handles[0]

    @property
    def memory(self) -> int | None:
        """What a program can take of one, if it has the device to itself."""
        if self.card:
            return self.card.memory - leases.overhead(self.card) if self.card.memory else None
        return int(psutil.virtual_memory().total) if self.attached else targets.memory(self.target)

    @property
    def can_autotune(self) -> bool:
        return self.attached and self.target.platform == "cuda"

    @property
    def fuses_attention(self) -> bool:
        capability = getattr(self.handle, "compute_capability", "0") if self.attached else "0"
        return float(capability) >= _FUSED_ATTENTION

    @property
    def check_runs(self) -> int:
        """How often a check runs an executable. On a card, that shows a kernel whose bits vary."""
        return 4 if self.card else 1

    def check_budget(self, needed: int | None, what: str, remedy: str = "Use a smaller shape") -> None:
        if needed and self.budget and needed > self.budget:
            raise OverBudgetError(
                f"{what} needs {gibibytes(needed)} of the {self.target.name} device, and its budget there is "
                f"{gibibytes(self.budget)}. {remedy}, or give it a larger share of the device's memory.",
                needed,
            )


CPU = Device(Target("cpu"), attached=True)


def without_hardware(target: Target) -> Device:
    return CPU if target.platform == "cpu" else Device(target, attached=False)


def virtual_cards(count: int, owner: str) -> list[Accelerator]:
    """The CPU as several devices that share its memory. Processes with the same `owner` share them."""
    name, memory = hashlib.sha256(os.fsencode(owner)).hexdigest()[:12], psutil.virtual_memory().total
    return [Accelerator(CPU.target, f"cpu-{name}-{n}", memory // count) for n in range(count)]


def run_on_the_callers_thread() -> None:
    """On the CPU, handing a run to XLA's thread takes longer than a small model. Call it before using JAX."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def opened(lease: Lease, count: int | None = 1) -> Device:
    """Call it before anything else in the process uses JAX. A `count` of None is all that were leased."""
    card = lease.cards[0]
    platform = card.target.platform
    if platform == "cpu":
        jax.config.update("jax_num_cpu_devices", len(lease.cards))
    elif platform == "cuda":
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX refuses the old name beside the new
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(lease.budget / card.memory)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(each.id for each in lease.cards)
    else:
        tpus.prepare_environment(card.target)
    jax.config.update("jax_platforms", ",".join(dict.fromkeys(("cpu", platform))))
    return _counted(replace(attached(card), budget=lease.budget), count)


def _counted(device: Device, count: int | None) -> Device:
    found = len(jax.local_devices(backend=device.target.platform))
    if count and count > found:
        raise InputError(
            f"devices: {count} are asked for, and this machine has {found} of {device.target.name}"
        )
    return replace(device, count=count or found)


def attached(card: Accelerator) -> Device:
    """The first device of this platform, as the process's own settings of JAX have it."""
    target = card.target
    machine.require_compiler(target.platform)
    try:
        jax.devices(target.platform)
    except RuntimeError as error:
        raise CompileError(
            f"the {target.name} device cannot be opened: {summary(error)}. "
            f"Running on it needs its driver and Tapwise's `{target.platform}` extra."
        ) from None
    return Device(target, attached=True, card=card)


def named(platform: str) -> Device:
    """For a program that is the user's own: it takes no lease, and JAX keeps its settings."""
    if platform == "cpu":
        return CPU
    card = machine.require_attached(platform)
    if platform == "tpu":
        tpus.prepare_environment(card.target)
    return attached(card)


def for_job(lease: Lease | None, target: Target, count: int | None = 1) -> Device:
    """The cards that were leased to it, or else a device that needs none."""
    if lease:
        return opened(lease, count)
    return _counted(CPU, count) if target.platform == "cpu" else without_hardware(target)


@cache
def _stand_in(target: Target) -> Any:
    machine.require_compiler(target.platform)
    if target.platform == "tpu":
        options = tpus.prepare_cross_compile(target)
    else:
        options = {"topology": "1x1x1", "target_config": targets.gpu_description(target)}
    jax.devices()  # registers the plug-ins
    try:
        return topologies.get_topology_desc(platform=target.platform, **options).devices[0]
    except RuntimeError as error:
        raise CompileError(f"XLA cannot set up the target {target.name}: {summary(error)}") from None
