"""What export needs from a model, whichever framework it comes from."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tapwise_export.format.manifest import Weight
from tapwise_export.format.storage import Arrays
from tapwise_export.writers.onnx.draft import Draft, Original
from tapwise_lowering.ir.dtypes import is_float
from tapwise_lowering.ir.expressions import Expr
from tapwise_lowering.ir.graph import Graph


@dataclass(frozen=True)
class Capture:
    graph: Graph
    weights: Arrays
    roles: dict[str, Weight]
    traced: dict[str, int]
    """The sizes of the dynamic axes during capture. They pass the graph's guards."""
    limits: tuple[Expr, ...] = ()
    """Those of the guards that export never widens, such as the user's own."""
    fixed_inputs: Arrays = field(default_factory=dict)
    """Inputs whose values decide a shape, and so became constants of the graph."""
    remarks: Sequence[str] = ()
    """How the bundle's behaviour differs from the source's, though its results do not."""


class Source(Protocol):
    """A model and its sample. No method changes the model."""

    sample: Arrays
    versions: Mapping[str, str]
    """The name of the framework that runs the model → its version."""
    processing: Mapping[str, Any] | None = None
    """The model's own processing with the user's on top, if the model comes with one."""

    @abstractmethod
    def capture(self) -> Capture: ...

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """The outputs that every exported form must match."""

    @abstractmethod
    def to_onnx(self) -> Draft | Original | str:
        """What model.onnx is made from, or why the bundle has no such file."""

    def capture_training(self) -> Capture:
        """The graph to train. By default a model has one mode."""
        return self.capture()

    def run_training(self, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """The outputs in training mode, and the buffers after that call."""
        return self.run(inputs), {}

    def values(self, inputs: Arrays, nodes: Collection[str], training: bool) -> Arrays:
        """The source's own values of these nodes. Only a graph with quantisers is asked for them."""
        return {}

    def locate(self, inputs: Arrays, tolerance: float | None, platform: str | None, training: bool) -> str:
        """After a mismatch: a sentence on the first node that differs. Empty if the nodes cannot be run."""
        return ""


@runtime_checkable
class Differentiable(Source, Protocol):
    """A source with gradients of its own. The others are checked by finite differences."""

    @abstractmethod
    def gradients(self, inputs: Arrays, grads: Arrays, wrt: Sequence[str]) -> Arrays: ...

    @abstractmethod
    def in_float64(self, nudges: Arrays | None = None) -> "Differentiable":
        """A widened copy with static shapes, with `nudges` added to those inputs and weights."""


def nudge_in_float64(arrays: Arrays, nudges: Arrays | None) -> Arrays:
    """What `in_float64` does to a sample or to weights. Integers stay as they are."""
    return {
        name: np.asarray(x.astype(np.float64) + (nudges or {}).get(name, 0)) if is_float(x.dtype) else x
        for name, x in arrays.items()
    }
