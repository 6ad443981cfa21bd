"""A loaded model as a version on a server: its limits, and its compiles in the background."""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tapwise_export.compiler.footprint import check_limit, nbytes
from tapwise_export.compiler.local import Terms
from tapwise_export.compiler.program import Gradients
from tapwise_export.errors import DoesNotFitError, TooLargeError
from tapwise_export.format.manifest import GRAD
from tapwise_export.reference import probes
from tapwise_export.runtime.engine import Key, Loaded
from tapwise_export.runtime.loaded_model import LoadedModel, Pending
from tapwise_export.verify import rows
from tapwise_lowering.ir import guards, signature
from tapwise_server.errors import BusyError
from tapwise_server.serving.bridge import Bridge, obstacle
from tapwise_server.serving.pool_compiler import PoolCompiler
from tapwise_server.serving.warm_up import warm_up_photos
from tapwise_server.store.database import Outage

MAX_COMPILING = 8
"""Shapes of one version at a time."""
_BOUND_SHAPES = 1024
_RETRY_BUCKET_SECONDS = 600
_LOOK_UP_SECONDS = 1
"""How long the pool's word that it lacks a shape holds, and how long that word is waited for."""

log = logging.getLogger(__name__)


class ServedModel(LoadedModel):
    def __init__(self, compiler: PoolCompiler, grown: Callable[[], None]) -> None:
        bundle, settings = compiler.bundle, compiler.services.settings
        self._request_memory, batch_axis = (
            settings.max_request_memory_mb << 20,
            rows.batch_axis(bundle.manifest),
        )
        if bundle.manifest.is_compiled:
            engine = bundle.engine(compiler, settings.precision)
        else:
            from tapwise_server.serving.bounded_engine import BoundedEngine  # slow to import

            engine = BoundedEngine(bundle, self._request_memory)
        super().__init__(bundle.graph, bundle.manifest.weights, engine, batch_axis, settings.max_shapes)
        self.version, self.metrics = compiler.version, compiler.metrics
        self.processing_spec = bundle.processing_spec
        self.identity = secrets.token_hex(8)
        """Of this load of it, for those who must not keep it alive."""
        self.input_dtypes, self.output_dtypes = (
            {spec.name: spec.dtype for spec in specs} for specs in (self.graph.inputs, self.graph.outputs)
        )
        self.gradients = {
            GRAD + alias: name
            for alias, name in Gradients.differentiable_names(self.graph, self.roles).items()
        }
        """What a backward call can ask for → the tensor that it means."""
        self.usual_gradients = [GRAD + name for name in Gradients.everything(self.graph, self.roles).wrt]
        output = self.processing_spec.output if self.processing_spec else None
        self.labels = {str(output.name): output.classes} if output and output.classes else {}
        self.max_rows = settings.max_batch if batch_axis else 0
        self.used_at = time.monotonic()
        self._bundle, self._compiler, self._grown = bundle, compiler, grown
        self.bridge: Bridge | None = None
        if bundle.manifest.is_compiled and self.graph.axes:
            if why := obstacle(bundle.manifest, self.graph, compiler.device, settings):
                log.info("New shapes of %s wait for their compiles, because %s", self.version, why)
            else:
                self.bridge = Bridge(str(self.version), bundle, settings, grown)
        self._declared = [*bundle.serving_sizes, *self.version.shapes]
        self._refused: dict[Key, float] = {}
        self._bound: dict[Any, tuple[Key, dict[str, int]]] = {}

    @property
    def size_bytes(self) -> int:
        return super().size_bytes + (self.bridge.size_bytes if self.bridge else 0)

    def bind(self, shapes: Mapping[str, Sequence[int]]) -> tuple[Key, dict[str, int]]:
        """The forward pass for shapes that pass the guards and the limit on memory, and their sizes."""
        seen = tuple((name, *shape) for name, shape in shapes.items())
        if (bound := self._bound.get(seen)) is None:
            sizes = signature.bind(self.graph, shapes)
            ends = "inputs" + " and outputs" * (len(self.engine.sized) > len(self.graph.inputs))
            check_limit(self._ends(sizes), self._limit(sizes), f"{self.version}, for its {ends} alone,")
            if len(self._bound) >= _BOUND_SHAPES:
                self._bound.clear()
            bound = self._bound[seen] = self.key(sizes), sizes
        return bound

    def admits(self, key: Key) -> bool:
        """Whether a batch size that no request named could be compiled."""
        sizes = self.sizes(key)
        if time.monotonic() < self._refused.get(key, 0) or guards.broken(self.graph.guards, sizes):
            return False
        return self._ends(sizes) <= self._request_memory

    def start_loading(self, key: Key, urgent: bool = True) -> Pending:
        """Start loading an executable. On the event loop only."""
        if key not in self._pending and len(self._pending) >= MAX_COMPILING:
            raise BusyError(
                f"{self.version} already waits for {MAX_COMPILING} other shapes. Declare the "
                "shapes that you need, or give the model a processing that fits files to one."
            )
        pending, is_new = self._claim(key)
        pending.is_urgent |= urgent
        if is_new:
            terms = Terms(self._limit(self.sizes(key)), lambda: pending.is_urgent, pending.waiting)
            threading.Thread(target=self._fetch, args=(key, terms, pending), name="tapwise-fetch").start()
        return pending

    def prefetch(self, key: Key) -> None:
        """An executable that would have been of use. Nothing waits for it, and one is fetched at a time."""
        if not self._pending and self.find(key) is None and self.admits(key):
            self.start_loading(key, urgent=False)

    async def bridge_for(self, key: Key) -> Bridge | None:
        """The bridge, if this executable would have to be compiled. One that the pool has is just loaded."""
        if (bridge := self.bridge) is None or key.gradients or not bridge.is_usable:
            return None
        usage, pending = bridge.usage(key), self._pending.get(key)
        is_compiling = pending is not None and pending.compiling.done()
        if not is_compiling and time.monotonic() - usage.looked_up_at > _LOOK_UP_SECONDS:
            if await self._is_in_pool(key):
                return None
            usage.looked_up_at = time.monotonic()
        return bridge

    def note_bridged(self, bridge: Bridge, key: Key, seconds: float) -> None:
        """Compiles a shape that has recurred enough, unless it would push out one that is in use."""
        usage = bridge.usage(key)
        usage.runs, usage.seconds = usage.runs + 1, usage.seconds + seconds
        if self._pending or not usage.repays(self._compiler.compile_seconds):
            return
        loaded = list(self._loaded.values())
        if len(loaded) < self._max_shapes or any(each.used_at < usage.since for each in loaded):
            self.prefetch(key)
        bridge.forget(key)

    async def _is_in_pool(self, key: Key) -> bool:
        try:
            async with asyncio.timeout(_LOOK_UP_SECONDS):
                return await asyncio.to_thread(self._compiler.has, self.sizes(key))
        except (TimeoutError, *Outage):
            return False

    def warm(self, shapes: Sequence[Mapping[str, int]], pending: Pending) -> None:
        """Load the shapes that a version needs before it is ready, and run them on every replica."""
        self._declared += map(dict, shapes)
        bundle, terms = self._bundle, Terms(waiting=pending.waiting)
        sample = self.load(self.key(bundle.sample_sizes), terms)  # XLA's check runs it
        if not bundle.manifest.is_compiled:  # which takes any shape, and so needs no other
            sample.run(bundle.sample_inputs, 0)
            return
        for sizes in (*bundle.serving_sizes, *shapes):
            if self.find(self.key(sizes)) is None:
                loaded = self.load(self.key(sizes), terms)
                inputs = probes.inputs_at(self.graph.inputs, bundle.sample_inputs, sizes)
                for replica in range(self.engine.device.count):
                    loaded.run(inputs, replica)
        if self.processing_spec and self.engine.device.target.platform == "cpu":
            warm_up_photos(self.processing_spec, self.graph)

    def _ends(self, sizes: Mapping[str, int]) -> int:
        return sum(nbytes(spec, sizes) for spec in self.engine.sized)

    def _limit(self, sizes: Mapping[str, int]) -> int | None:
        return None if sizes in self._declared else self._request_memory

    def _load(self, key: Key, terms: Terms) -> Loaded:
        try:
            loaded = super()._load(key, terms)
        except Exception as error:
            if not terms.is_urgent() or isinstance(error, TooLargeError | DoesNotFitError):
                log.info("%s is not compiled at %s: %s", self.version, self.sizes(key), error)
                recent = {k: until for k, until in self._refused.items() if until > time.monotonic()}
                self._refused = recent | {key: time.monotonic() + _RETRY_BUCKET_SECONDS}
            raise
        self._grown()
        return loaded
