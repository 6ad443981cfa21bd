"""A model as plain data: typed inputs, a list of nodes, outputs and shape guards."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tapwise_lowering import expressions
from tapwise_lowering.dtypes import DType, dtype_named
from tapwise_lowering.expressions import Expr


@dataclass(frozen=True)
class Ref:
    """The value of an input, a weight or an earlier node."""

    name: str


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    """An input's axes are ints or names; an output's may be any expression of those names."""

    def describe(self) -> str:
        return f"{self.dtype}[{', '.join(map(expressions.render, self.shape))}]"

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "dtype": self.dtype.name, "shape": self.shape}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "TensorSpec":
        return cls(data["name"], dtype_named(data["dtype"]), tuple(map(expressions.from_json, data["shape"])))


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    dtype: DType | None = None
    """The source's dtype for the result, where that is one tensor."""
    module: str = ""
    source: str = ""

    def origin(self) -> str:
        """Where the node comes from in the user's model."""
        return f"in {self.module or 'the model'}" + (f", at {self.source}" if self.source else "")

    def refs(self) -> Iterator[Ref]:
        found: list[Ref] = []
        substitute([self.args, list(self.kwargs.values())], found.append)
        return iter(found)


@dataclass(frozen=True)
class Graph:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    guards: tuple[Expr, ...]
    """Conditions on the inputs' named axes, their ranges included."""
    input_values: tuple[str, ...]
    """What the nodes call each input."""
    weights: Mapping[str, str]
    """What the nodes call each weight → its name in the weights file."""
    nodes: tuple[Node, ...]
    output_values: tuple[Ref, ...]
    updates: Mapping[str, Ref] = field(default_factory=dict)
    """Weights that a call replaces, such as batch norm's statistics → their new value."""
    random: bool = False
    """Whether a call needs a random key."""

    @property
    def axes(self) -> list[str]:
        """The names of the dynamic axes."""
        return list(dict.fromkeys(d for spec in self.inputs for d in spec.shape if isinstance(d, str)))

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": [
                {**s.to_json(), "value": v} for s, v in zip(self.inputs, self.input_values, strict=True)
            ],
            "outputs": [
                {**s.to_json(), "value": v.name}
                for s, v in zip(self.outputs, self.output_values, strict=True)
            ],
            "guards": self.guards,
            "weights": dict(self.weights),
            "updates": {name: ref.name for name, ref in self.updates.items()},
            "random": self.random,
            "nodes": [
                {
                    "name": node.name,
                    "op": node.op,
                    "args": _encode(node.args),
                    "kwargs": {key: _encode(value) for key, value in node.kwargs.items()},
                    "dtype": None if node.dtype is None else node.dtype.name,
                    "module": node.module,
                    "source": node.source,
                }
                for node in self.nodes
            ],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Graph":
        return cls(
            inputs=tuple(map(TensorSpec.from_json, data["inputs"])),
            outputs=tuple(map(TensorSpec.from_json, data["outputs"])),
            guards=tuple(map(expressions.from_json, data["guards"])),
            input_values=tuple(entry["value"] for entry in data["inputs"]),
            weights=dict(data["weights"]),
            nodes=tuple(
                Node(
                    node["name"],
                    node["op"],
                    _decode(node["args"]),
                    {key: _decode(value) for key, value in node["kwargs"].items()},
                    None if node["dtype"] is None else dtype_named(node["dtype"]),
                    node["module"],
                    node["source"],
                )
                for node in data["nodes"]
            ),
            output_values=tuple(Ref(entry["value"]) for entry in data["outputs"]),
            updates={name: Ref(value) for name, value in data["updates"].items()},
            random=bool(data["random"]),
        )


def substitute(argument: Any, value_of: Callable[[Ref], Any]) -> Any:
    """An argument with each Ref replaced by its value."""
    if isinstance(argument, Ref):
        return value_of(argument)
    if isinstance(argument, list | tuple):
        return tuple(substitute(item, value_of) for item in argument)
    return argument


def _encode(argument: Any) -> Any:
    if isinstance(argument, Ref):
        return {"ref": argument.name}
    if isinstance(argument, np.dtype):
        return {"dtype": argument.name}
    if isinstance(argument, complex):
        return {"complex": repr(argument)}
    if isinstance(argument, float) and not math.isfinite(argument):  # JSON has no such numbers
        return {"float": repr(argument)}
    if isinstance(argument, list | tuple):
        return [_encode(item) for item in argument]
    return argument


_DECODERS: dict[str, Callable[[str], Any]] = {
    "ref": Ref,
    "dtype": dtype_named,
    "complex": complex,
    "float": float,
}


def _decode(data: Any) -> Any:
    if isinstance(data, dict):
        ((kind, text),) = data.items()
        return _DECODERS[kind](text)
    return tuple(map(_decode, data)) if isinstance(data, list) else data
