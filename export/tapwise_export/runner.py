"""Runs one graph on one set of weights, with an executable for each shape that it meets."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from numpy.typing import NDArray

from tapwise_export.compiler import Compiler, LocalCompiler
from tapwise_export.manifest import Weight
from tapwise_export.program import GRAD, Gradients, Program
from tapwise_export.runnable import Bound, Prepared
from tapwise_export.storage import Arrays
from tapwise_lowering import signature
from tapwise_lowering.dtypes import full_width
from tapwise_lowering.errors import InputError
from tapwise_lowering.graph import Graph, TensorSpec

MAX_EXECUTABLES = 32
"""Beyond this many shapes, the executable that was used longest ago is dropped."""


class Runner:
    """Safe to share between threads. Two calls at one new shape compile once."""

    def __init__(
        self, graph: Graph, roles: Mapping[str, Weight], weights: Arrays, compiler: Compiler | None = None
    ) -> None:
        self.graph, self._roles = graph, roles
        self._compiler = compiler or LocalCompiler()
        with full_width():
            self._weights = jax.device_put(weights, self._compiler.device)
        self._executables: OrderedDict[Any, tuple[list[str], Future[Bound]]] = OrderedDict()
        self._prepared: Prepared = WeakValueDictionary()
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        arrays, sizes = self._bind(inputs)
        return self.call(arrays, sizes)

    def backward(
        self, inputs: Mapping[str, Any], grads: Mapping[str, Any], wrt: Sequence[str] | None = None
    ) -> Arrays:
        arrays, sizes = self._bind(inputs)
        everything = Gradients.everything(self.graph, self._roles)
        outputs = [spec for spec in self.graph.outputs if spec.name in everything.of]
        incoming = _checked("output gradient", grads, outputs, complete=False)
        possible = Gradients.possible(self.graph, self._roles)
        wrt = everything.wrt if wrt is None else wrt
        signature.check_names("tensor", wrt, possible, complete=False)
        if incoming and not wrt:
            return {}
        shapes = {name: grad.shape for name, grad in incoming.items()}
        gradients = Gradients.chosen(self.graph, self._roles, sizes, shapes, [possible[name] for name in wrt])
        results = self.call({**arrays, **{GRAD + name: g for name, g in incoming.items()}}, sizes, gradients)
        return {name: results[possible[name]] for name in wrt}

    def call(self, arrays: Arrays, sizes: Mapping[str, int], gradients: Gradients | None = None) -> Arrays:
        """Run with no check of the arrays or the guards."""
        program = Program(self.graph, self._roles, gradients)
        names, run = self._executable(program, sizes)
        return dict(zip(program.results, run(*(arrays[name] for name in names)), strict=True))

    def _bind(self, inputs: Mapping[str, Any]) -> tuple[Arrays, dict[str, int]]:
        arrays = _checked("input", inputs, self.graph.inputs)
        return arrays, signature.bind(self.graph, {name: array.shape for name, array in arrays.items()})

    def _executable(self, program: Program, sizes: Mapping[str, int]) -> tuple[list[str], Bound]:
        key = (program.gradients, *sorted(sizes.items()))
        with self._lock:
            if first := key not in self._executables:
                self._executables[key] = (program.given_names, Future())
            self._executables.move_to_end(key)
            names, future = self._executables[key]
            if len(self._executables) > MAX_EXECUTABLES:
                self._executables.popitem(last=False)
        if first:  # outside the lock, so that other shapes keep running
            try:
                weights = [self._weights[name] for name in program.weight_names]
                future.set_result(self._compiler.compile(program, sizes).bound(weights, self._prepared))
            except BaseException as error:
                future.set_exception(error)
                with self._lock:
                    self._executables.pop(key, None)
        return names, future.result()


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
