"""What a graph is lowered for. The rules, kernels and passes that depend on it take it as an argument."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

FULL = "full"
EMULATED = {"tf32": "tf32-emulated"}
"""Precisions that a CPU lacks → a stand-in that rounds alike, for measuring their error there."""


class Candidate(NamedTuple):
    """One way to compute a kernel."""

    name: str
    cost: float
    run: Callable[..., Array]


Pick = Callable[[Hashable, Sequence[Candidate], Sequence[Array]], Candidate]
"""From what names a kernel, its candidates with the cheapest first, and its operands."""


@dataclass(frozen=True)
class Options:
    platform: str | None = None
    """`cpu`, `cuda` or `tpu`. A portable file is for no platform, and keeps plain ops."""
    precision: str = FULL
    """Of float32 products and convolutions: `full`, `tf32`, `bf16` or `fp16`."""
    fast_math: bool = False
    """Admits forms that round differently, such as Winograd's convolution. See `Graph.shortcuts`."""
    fuses_attention: bool = False
    """Whether cuDNN's attention kernel is at hand."""
    one_run: bool = False
    """For a program that runs once: no work on weights is done ahead, and the batch stays whole."""
    sharded: bool = False
    """Whether devices share the arrays. XLA cannot split a generated kernel among them."""
    pick: Pick | None = None
    """Chooses each kernel's strategy. Without one, the cost rules decide."""
    plans: int = 1
    """How many of a resize's or pad's plans `pick` is offered. Each is traced."""

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def on_accelerator(self) -> bool:
        return self.platform not in (None, "cpu")


PORTABLE = Options()


def platform_of(device: Any) -> str:
    """Of one of JAX's devices."""
    return "cuda" if device.platform == "gpu" else str(device.platform)
