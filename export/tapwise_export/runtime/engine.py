"""What runs a loaded model: XLA or ONNX Runtime."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tapwise_export.compiler.local import Terms
from tapwise_export.compiler.program import Gradients
from tapwise_export.format.manifest import XLA
from tapwise_export.format.storage import Arrays
from tapwise_export.hardware.devices import Device
from tapwise_lowering.ir.graph import TensorSpec


class Key(NamedTuple):
    """Names one of a model's executables."""

    gradients: Gradients | None
    others: tuple[tuple[str, int], ...]
    """The sizes, but for the batch's if rows are independent."""
    rows: int | None


@dataclass(slots=True)
class Loaded:
    """An executable with its weights."""

    key: Key
    run: Callable[[Arrays, int], Arrays]
    """Takes the arrays, and the number of the replica that is to run them."""
    size_bytes: int
    seconds: float = math.inf
    """About its quickest run."""
    used_at: float = field(default_factory=time.monotonic)
    engine: str = XLA


class Engine(Protocol):
    """It holds one set of weights, and is safe to share between threads."""

    @property
    def device(self) -> Device:
        """Each of its handles has a replica."""

    @property
    def size_bytes(self) -> int:
        """Of one replica, without its executables."""

    @property
    def sized(self) -> Sequence[TensorSpec]:
        """The inputs and outputs whose sizes are known before a run."""

    def require_gradients(self) -> None: ...

    def at_once(self, key: Key) -> Loaded | None:
        """From an engine that takes any shape with no compile."""

    def load(self, key: Key, sizes: Mapping[str, int], terms: Terms) -> Loaded: ...
