"""One version in memory: its weights on the device, and an executable for each shape in use."""

import logging
import math
import secrets
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import jax
import numpy as np

from tapwise_export import probes, rows
from tapwise_export.compiling.footprint import check_limit, nbytes
from tapwise_export.errors import DoesNotFitError, TooLargeError
from tapwise_export.program import GRAD, Gradients, Program
from tapwise_export.runnable import Bound, Executable
from tapwise_export.storage import Arrays
from tapwise_lowering import guards, signature
from tapwise_lowering.dtypes import full_width
from tapwise_server.errors import BusyError
from tapwise_server.serving.pool_compiler import Need, PoolCompiler

MAX_COMPILING = 8
"""Shapes of one version at a time."""
_BOUND_SHAPES = 1024
_RETRY_BUCKET_SECONDS = 600

log = logging.getLogger(__name__)


class Key(NamedTuple):
    """Names an executable of a version."""

    gradients: Gradients | None
    others: tuple[tuple[str, int], ...]
    """The sizes, but for the batch's if rows are independent."""
    rows: int | None


@dataclass(slots=True)
class Loaded:
    key: Key
    run: Callable[[Arrays], Arrays]
    size_bytes: int
    seconds: float = math.inf
    """About its quickest run."""
    used_at: float = field(default_factory=time.monotonic)


class Pending(Future[Any]):
    """Something that is being loaded. Those who wait for it cannot cancel it."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.started_at = time.monotonic()
        self.why: str | None = None
        self.compiling: Future[None] = Future()
        """Done once it turns out to need the pool."""
        self.compiling.set_running_or_notify_cancel()

    def waiting(self, why: str | None) -> None:
        self.why = why
        if not self.compiling.done():
            self.compiling.set_result(None)


class Model:
    """Safe to share between threads."""

    def __init__(self, compiler: PoolCompiler, grown: Callable[[], None]) -> None:
        bundle, settings = compiler.bundle, compiler.services.settings
        self.version, self.tally, self.graph = compiler.version, compiler.tally, bundle.graph
        self.identity = secrets.token_hex(8)
        """Of this load of it, for those who must not keep it alive."""
        self.roles, self.layout, self.engine = bundle.manifest.weights, bundle.layout, bundle.manifest.engine
        self.input_dtypes, self.output_dtypes = (
            {spec.name: spec.dtype for spec in specs} for specs in (self.graph.inputs, self.graph.outputs)
        )
        self.gradients = {
            GRAD + alias: name for alias, name in Gradients.possible(self.graph, self.roles).items()
        }
        """What a backward call can ask for → the tensor that it means."""
        self.usual_gradients = [GRAD + name for name in Gradients.everything(self.graph, self.roles).wrt]
        output = self.layout.output if self.layout else None
        self.labels = {str(output.name): output.classes} if output and output.classes else {}
        self.batch_axis = rows.batch_axis(bundle.manifest)
        self.max_rows = settings.max_batch if self.batch_axis else 0
        self.used_at = time.monotonic()
        self._compiler, self._settings, self._grown = compiler, settings, grown
        self._declared = [*bundle.serving_sizes, *self.version.shapes]
        with full_width():
            self._weights = jax.device_put(bundle.weights, compiler.services.device.handle)
        if compiler.services.target.platform == "cpu":  # views, so that there is one copy
            bundle.weights = {name: np.asarray(array) for name, array in self._weights.items()}
        self._prepared: WeakValueDictionary[str, jax.Array] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._loaded: dict[Key, Loaded] = {}
        self._pending: dict[Key, Pending] = {}
        self._refused: dict[Key, float] = {}
        self._bound: dict[Any, tuple[Key, dict[str, int]]] = {}

    @property
    def size_bytes(self) -> int:
        executables = sum(loaded.size_bytes for loaded in list(self._loaded.values()))
        prepared = [array for ref in self._prepared.valuerefs() if (array := ref()) is not None]
        return executables + sum(int(array.nbytes) for array in (*self._weights.values(), *prepared))

    def bind(self, shapes: Mapping[str, Sequence[int]]) -> tuple[Key, dict[str, int]]:
        """The forward pass for shapes that pass the guards and the limit on memory, and their sizes."""
        seen = tuple((name, *shape) for name, shape in shapes.items())
        if (bound := self._bound.get(seen)) is None:
            sizes = signature.bind(self.graph, shapes)
            self.check_footprint(sizes)
            if len(self._bound) >= _BOUND_SHAPES:
                self._bound.clear()
            bound = self._bound[seen] = self.key(sizes), sizes
        return bound

    def check_footprint(self, sizes: Mapping[str, int]) -> None:
        check_limit(
            self._ends(sizes), self._limit(sizes), f"{self.version}, for its inputs and outputs alone,"
        )

    def key(self, sizes: Mapping[str, int], gradients: Gradients | None = None) -> Key:
        """Weights' gradients are sums over the rows, so a backward pass is never batched."""
        axis = None if gradients else self.batch_axis
        others = tuple(sorted((name, size) for name, size in sizes.items() if name != axis))
        return Key(gradients, others, sizes[axis] if axis else None)

    def find(self, key: Key) -> Loaded | None:
        return self._loaded.get(key)

    def buckets(self, key: Key) -> list[Loaded]:
        """The executables for this shape at any batch size, the smallest first."""
        found = [each for own, each in list(self._loaded.items()) if own[:2] == key[:2]]
        return sorted(found, key=lambda each: each.key.rows or 0)

    def admits(self, key: Key) -> bool:
        """Whether a batch size that no request named could be compiled."""
        sizes = self._sizes(key)
        if time.monotonic() < self._refused.get(key, 0) or guards.broken(self.graph.guards, sizes):
            return False
        return self._ends(sizes) <= self._settings.max_request_memory_mb << 20

    def order(self, key: Key, urgent: bool = True) -> Pending:
        with self._lock:
            if key not in self._pending:
                if len(self._pending) >= MAX_COMPILING:
                    raise BusyError(
                        f"{self.version} already waits for {MAX_COMPILING} other shapes. Declare the "
                        "shapes that you need, or give the model a processing that fits files to one."
                    )
                pending = self._pending[key] = Pending()
                threading.Thread(
                    target=self._fetch, args=(key, urgent, pending), name="tapwise-fetch"
                ).start()
            return self._pending[key]

    def order_ahead(self, key: Key) -> None:
        """A batch size that would have been of use. Nothing waits for it."""
        if not self._pending and key not in self._loaded and self.admits(key):
            self.order(key, urgent=False)

    def warm(self, shapes: Sequence[Mapping[str, int]], pending: Pending) -> None:
        """Load and run the shapes that a version needs before it is ready."""
        self._declared += map(dict, shapes)
        bundle = self._compiler.bundle
        for sizes in (*bundle.serving_sizes, *shapes):
            if (key := self.key(sizes)) not in self._loaded:
                loaded = self._load(key, True, pending)
                inputs = probes.inputs_at(self.graph.inputs, bundle.sample_inputs, sizes)
                started = time.perf_counter()
                loaded.run(inputs)
                loaded.seconds = time.perf_counter() - started

    def _sizes(self, key: Key) -> dict[str, int]:
        sizes = dict(key.others) | ({} if key.rows is None else {str(self.batch_axis): key.rows})
        return {axis: sizes[axis] for axis in self.graph.axes}

    def _ends(self, sizes: Mapping[str, int]) -> int:
        """The bytes of the inputs and outputs."""
        return sum(nbytes(spec, sizes) for spec in (*self.graph.inputs, *self.graph.outputs))

    def _limit(self, sizes: Mapping[str, int]) -> int | None:
        return None if sizes in self._declared else self._settings.max_request_memory_mb << 20

    def _fetch(self, key: Key, urgent: bool, pending: Pending) -> None:
        try:
            loaded = self._loaded.get(key) or self._load(key, urgent, pending)
            pending.set_result(loaded)
        except Exception as error:
            if not urgent or isinstance(error, TooLargeError | DoesNotFitError):
                log.info("%s is not compiled at %s: %s", self.version, self._sizes(key), error)
                recent = {k: until for k, until in self._refused.items() if until > time.monotonic()}
                self._refused = recent | {key: time.monotonic() + _RETRY_BUCKET_SECONDS}
            pending.set_exception(error.with_traceback(None))
        finally:
            with self._lock:
                del self._pending[key]

    def _load(self, key: Key, urgent: bool, pending: Pending) -> Loaded:
        program = Program(self.graph, self.roles, key.gradients, self._settings.precision)
        sizes = self._sizes(key)
        weights = [self._weights[name] for name in program.weight_names]
        fresh: dict[str, jax.Array] = {}

        def bind(executable: Executable) -> Bound:
            fresh.clear()  # what a rejected executable prepared must reach no other
            return executable.bound(weights, ChainMap(fresh, self._prepared))

        bound, report = self._compiler.get(
            Need(program, sizes, self._limit(sizes), urgent, pending.waiting, bind)
        )
        self._prepared.update(fresh)
        names, results = program.given_names, program.results

        def run(arrays: Arrays) -> Arrays:
            return dict(zip(results, bound(*[arrays[name] for name in names]), strict=True))

        loaded = Loaded(key, run, report.size_bytes)
        with self._lock:
            self._loaded[key] = loaded
            while len(self._loaded) > self._settings.max_shapes:
                del self._loaded[min(self._loaded.values(), key=lambda each: each.used_at).key]
        self._grown()
        return loaded
