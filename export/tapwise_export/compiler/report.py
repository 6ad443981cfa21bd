"""What is known about one executable."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Verdict:
    ran: bool
    checked: bool
    """Whether its results were compared with a reference."""
    note: str
    """The reference, or why there was none."""
    error: float | None = None
    """For reduced precision on a device that is not here, that of the same rounding on the CPU."""
    tolerance: float | None = None


@dataclass(frozen=True)
class Report:
    key: str
    sha256: str
    target: str
    direction: str
    shapes: dict[str, list[int]]
    precision: str
    cross_compiled: bool
    toolchain: dict[str, str]
    compile_seconds: float
    size_bytes: int
    peak_memory_bytes: int | None
    flops: float | None
    estimated_seconds: float | None
    strategies: list[dict[str, Any]]
    verdict: Verdict
    executable: str = ""
    """Where the file is."""
    cached: bool = False
    recompiled_because: str | None = None
    convolutions: list[dict[str, Any]] = field(default_factory=list)
    pieces: int = 1
    """Parts of the batch that run side by side. The strategies' shapes are those of one."""
    prepared_bytes: int = 0
    """Of the peak, what is made of the weights at load. Executables of one model share it."""
    tuned: bool = False
    """Whether the strategies were timed on the device."""
    autotuned: bool = False
    """Whether XLA timed a GPU's kernels. If not, it took those that cuDNN and cuBLAS rank first."""
    fused_attention: int = 0
    """How many calls of cuDNN's attention kernels it has."""
    kernels: str = ""
    """On a CPU: the instruction set of its generated kernels, and what is left to plain XLA."""

    @property
    def is_loadable(self) -> bool:
        """Without the card, XLA chooses no algorithm for a GPU's convolutions, and cuDNN refuses them."""
        return not (self.cross_compiled and self.target.startswith("cuda"))

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        verdict = data.pop("verdict")
        return {**data, **verdict}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Report":
        def part(kind: Any) -> dict[str, Any]:
            return {name: data[name] for name in kind.__dataclass_fields__ if name in data}

        return cls(**part(cls), verdict=Verdict(**part(Verdict)))
