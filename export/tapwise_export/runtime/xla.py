"""The XLA engine: the weights on each device, and executables from a compiler."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import jax

from tapwise_export.compiler.local import Compiler, LocalCompiler, Need, Terms
from tapwise_export.compiler.program import Program
from tapwise_export.compiler.runnable import Bound, Executable
from tapwise_export.errors import device_memory_for
from tapwise_export.format.manifest import Weight
from tapwise_export.format.storage import Arrays
from tapwise_export.format.weight_file import ReadWeights
from tapwise_export.runtime.engine import Key, Loaded
from tapwise_lowering import boundary
from tapwise_lowering.ir.graph import Graph
from tapwise_lowering.options import FULL


class Replica:
    """The weights on one device, and what its executables have prepared from them.

    On a CPU, both stay only while an executable reads them, so a packed weight replaces its original.
    """

    def __init__(self, read: ReadWeights, names: Collection[str], handle: Any) -> None:
        self._read, self._handle = read, handle
        self.weights: WeakValueDictionary[str, jax.Array] = WeakValueDictionary()
        self.prepared: WeakValueDictionary[str, jax.Array] = WeakValueDictionary()
        self._pinned = self.fetch(() if handle.platform == "cpu" else names)

    def fetch(self, names: Collection[str]) -> dict[str, jax.Array]:
        found = {name: array for name in names if (array := self.weights.get(name)) is not None}
        with device_memory_for("the weights"):
            fresh = boundary.device_put(
                self._read([name for name in names if name not in found]), self._handle
            )
            self.weights.update(jax.block_until_ready(fresh))
        return found | dict(fresh)

    @property
    def size_bytes(self) -> int:
        refs = (*self.weights.valuerefs(), *self.prepared.valuerefs())
        return sum(int(array.nbytes) for ref in refs if (array := ref()) is not None)


class XlaEngine:
    def __init__(
        self,
        graph: Graph,
        roles: Mapping[str, Weight],
        weights: ReadWeights,
        compiler: Compiler | None = None,
        precision: str = FULL,
    ) -> None:
        """By default it compiles for the CPU, in this process."""
        self._graph, self._roles, self._precision = graph, roles, precision
        self._compiler = compiler or LocalCompiler()
        self.device, self.sized = self._compiler.device, (*graph.inputs, *graph.outputs)
        self.replicas = [Replica(weights, roles, handle) for handle in self.device.handles]

    @property
    def size_bytes(self) -> int:
        return self.replicas[0].size_bytes

    def require_gradients(self) -> None:
        """XLA has them."""

    def at_once(self, key: Key) -> None:
        """Each shape is compiled."""

    def load(self, key: Key, sizes: Mapping[str, int], terms: Terms) -> Loaded:
        program = Program(self._graph, self._roles, key.gradients, self._precision)
        weights, names, results = program.weight_names, program.given_names, program.results
        fresh: list[dict[str, jax.Array]] = []

        def bind_one(executable: Executable, replica: Replica, own: dict[str, jax.Array]) -> Bound:
            shared = ChainMap(own, dict(replica.prepared))
            arrays = replica.fetch([weights[n] for n in executable.needs(shared)])
            return executable.bind([*map(arrays.get, weights)], shared)

        def bind(executables: Sequence[Executable]) -> list[Bound]:
            fresh[:] = ({} for _ in executables)  # what a rejected executable prepared must reach no other
            return [*map(bind_one, executables, self.replicas, fresh)]

        bound, size_bytes = self._compiler.get(Need(program, sizes, terms, bind))
        for replica, own in zip(self.replicas, fresh, strict=True):
            replica.prepared.update(own)

        def run(arrays: Arrays, replica: int) -> Arrays:
            return dict(zip(results, bound[replica](*[arrays[name] for name in names]), strict=True))

        return Loaded(key, run, size_bytes)
