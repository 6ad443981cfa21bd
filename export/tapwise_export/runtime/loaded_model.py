"""A model on its devices, with an executable for each shape in use."""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.compiler.local import Compiler, Terms
from tapwise_export.compiler.program import Gradients
from tapwise_export.format.manifest import GRAD, Weight
from tapwise_export.format.storage import Arrays
from tapwise_export.format.weight_file import from_memory
from tapwise_export.runtime.engine import Engine, Key, Loaded
from tapwise_export.runtime.xla import XlaEngine
from tapwise_lowering.errors import InputError, TapwiseError
from tapwise_lowering.ir import signature
from tapwise_lowering.ir.graph import Graph, TensorSpec

MAX_EXECUTABLES = 32
"""Beyond this many shapes, the executable that was used longest ago is dropped."""


class Pending(Future[Any]):
    """Something that is being loaded. Those who wait for it cannot cancel it."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.started_at = time.monotonic()
        self.why: str | None = None
        self.is_urgent = False
        """Whether a request waits for it."""
        self.compiling: Future[None] = Future()
        """Done once it turns out to need a compile."""
        self.compiling.set_running_or_notify_cancel()

    def waiting(self, why: str | None) -> None:
        self.why = why
        if not self.compiling.done():
            self.compiling.set_result(None)


class LoadedModel:
    """Safe to share between threads. Two calls at one new shape compile once."""

    def __init__(
        self,
        graph: Graph,
        roles: Mapping[str, Weight],
        engine: Engine,
        batch_axis: str | None = None,
        max_shapes: int = MAX_EXECUTABLES,
    ) -> None:
        """`batch_axis` is for a caller that pads or joins batches, and needs their executables by size."""
        self.graph, self.roles, self.engine, self.batch_axis = graph, roles, engine, batch_axis
        self._max_shapes, self._lock = max_shapes, threading.Lock()
        self._loaded: dict[Key, Loaded] = {}
        self._pending: dict[Key, Pending] = {}
        self._sizes_of = lru_cache(max_shapes)(partial(_sizes, graph))

    @classmethod
    def of_graph(
        cls, graph: Graph, roles: Mapping[str, Weight], weights: Arrays, compiler: Compiler | None = None
    ) -> "LoadedModel":
        """For a graph that is in no bundle yet."""
        return cls(graph, roles, XlaEngine(graph, roles, from_memory(weights), compiler))

    @property
    def size_bytes(self) -> int:
        """On each of its devices."""
        return self.engine.size_bytes + sum(loaded.size_bytes for loaded in list(self._loaded.values()))

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        return self.call(*self._arrays_and_sizes(inputs))

    def backward(
        self, inputs: Mapping[str, Any], grads: Mapping[str, Any], wrt: Sequence[str] | None = None
    ) -> Arrays:
        self.engine.require_gradients()
        arrays, sizes = self._arrays_and_sizes(inputs)
        everything = Gradients.everything(self.graph, self.roles)
        outputs = [spec for spec in self.graph.outputs if spec.name in everything.of]
        incoming = _checked("output gradient", grads, outputs, complete=False)
        differentiable_names = Gradients.differentiable_names(self.graph, self.roles)
        wrt = everything.wrt if wrt is None else wrt
        signature.check_names("tensor", wrt, differentiable_names, complete=False)
        if incoming and not wrt:
            return {}
        shapes = {name: grad.shape for name, grad in incoming.items()}
        gradients = Gradients.select(
            self.graph, self.roles, sizes, shapes, [differentiable_names[name] for name in wrt]
        )
        results = self.call({**arrays, **{GRAD + name: g for name, g in incoming.items()}}, sizes, gradients)
        return {name: results[differentiable_names[name]] for name in wrt}

    def call(self, arrays: Arrays, sizes: Mapping[str, int], gradients: Gradients | None = None) -> Arrays:
        """Run on the first replica, with no check of the arrays or the guards."""
        loaded = self.load(self.key(sizes, gradients))
        loaded.used_at = time.monotonic()
        return loaded.run(arrays, 0)

    def key(self, sizes: Mapping[str, int], gradients: Gradients | None = None) -> Key:
        """Weights' gradients are sums over the rows, so a backward pass is never batched."""
        axis = None if gradients else self.batch_axis
        others = tuple(sorted((name, size) for name, size in sizes.items() if name != axis))
        return Key(gradients, others, sizes[axis] if axis else None)

    def sizes(self, key: Key) -> dict[str, int]:
        sizes = dict(key.others) | ({} if key.rows is None else {str(self.batch_axis): key.rows})
        return {axis: sizes[axis] for axis in self.graph.axes}

    def find(self, key: Key) -> Loaded | None:
        return self._loaded.get(key) or self.engine.at_once(key)

    def buckets(self, key: Key) -> list[Loaded]:
        """The executables for this shape at any batch size, the smallest first."""
        found = [each for own, each in list(self._loaded.items()) if own[:2] == key[:2]]
        return sorted(found, key=lambda each: each.key.rows or 0)

    def load(self, key: Key, terms: Terms | None = None) -> Loaded:
        """Waits for the executable. A compile is outside the lock, so that other shapes keep running."""
        if loaded := self.find(key):
            return loaded
        pending, is_new = self._claim(key)
        if is_new:
            self._fetch(key, terms or Terms(), pending)
        result: Loaded = pending.result()
        return result

    def _claim(self, key: Key) -> tuple[Pending, bool]:
        """Whoever finds it new must fetch it."""
        with self._lock:
            if is_new := key not in self._pending:
                self._pending[key] = Pending()
            return self._pending[key], is_new

    def _fetch(self, key: Key, terms: Terms, pending: Pending) -> None:
        try:
            pending.set_result(self._loaded.get(key) or self._load(key, terms))
        except BaseException as error:
            # Its frames would keep whatever they had put on the device.
            pending.set_exception(error.with_traceback(None) if isinstance(error, TapwiseError) else error)
        finally:
            with self._lock:
                del self._pending[key]

    def _load(self, key: Key, terms: Terms) -> Loaded:
        loaded = self.engine.load(key, self.sizes(key), terms)
        with self._lock:
            self._loaded[key] = loaded
            while len(self._loaded) > self._max_shapes:
                del self._loaded[min(self._loaded.values(), key=lambda each: each.used_at).key]
        return loaded

    def _arrays_and_sizes(self, inputs: Mapping[str, Any]) -> tuple[Arrays, Mapping[str, int]]:
        arrays = _checked("input", inputs, self.graph.inputs)
        return arrays, self._sizes_of(*(array.shape for array in arrays.values()))


def _sizes(graph: Graph, *shapes: tuple[int, ...]) -> Mapping[str, int]:
    return signature.bind(graph, {spec.name: shape for spec, shape in zip(graph.inputs, shapes, strict=True)})


def _checked(
    kind: str, given: Mapping[str, Any], specs: Sequence[TensorSpec], complete: bool = True
) -> Arrays:
    names = [spec.name for spec in specs]
    if not isinstance(given, Mapping):
        raise InputError(f"expected a dict of {kind}s with the keys {names}, got {type(given).__name__}")
    signature.check_names(kind, given, names, complete=complete)
    arrays = {spec.name: _as_array(kind, spec.name, given[spec.name]) for spec in specs if spec.name in given}
    for spec in specs:
        if spec.name in arrays:
            signature.check_dtype(kind, spec, arrays[spec.name])
    return arrays


def _as_array(kind: str, name: str, value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{kind} {name!r}: expected an array: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
