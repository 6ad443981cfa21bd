"""Answers the shapes that have no executable from a version's verified ONNX file, in ONNX Runtime."""

import asyncio
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tapwise_export import allocator
from tapwise_export.bundle import Bundle
from tapwise_export.compiler import checks
from tapwise_export.compiler.program import Program
from tapwise_export.errors import summary
from tapwise_export.format.manifest import ONNX_RUNTIME, Manifest
from tapwise_export.format.storage import Arrays
from tapwise_export.hardware.devices import Device
from tapwise_export.runtime.engine import Key, Loaded
from tapwise_export.runtime.loaded_model import Pending
from tapwise_lowering.errors import TapwiseError
from tapwise_lowering.ir.graph import Graph, Node
from tapwise_lowering.options import FULL
from tapwise_server.errors import UnavailableError
from tapwise_server.settings import Settings

RECURRENCES = 20
"""A shape that has come this often is likely to keep coming, however short its runs are."""
_SHAPES = 4096
"""Whose use is remembered."""
_RETRY_SECONDS = 600

log = logging.getLogger(__name__)


class NotBridgedError(Exception):
    """ONNX Runtime gave no answer. The request waits for XLA, which alone may refuse it."""


def obstacle(manifest: Manifest, graph: Graph, device: Device, settings: Settings) -> str | None:
    """Why the new shapes of a compiled version must wait, or None if they can be bridged."""
    if settings.new_shapes == "wait":
        return "--new-shapes is wait"
    if device.card is not None:
        return "ONNX Runtime runs only on the plain CPU"
    if settings.precision != FULL:
        return f"its ONNX file does not compute in {settings.precision}"
    if not checks.has_verified_onnx(manifest):
        return "it has no verified ONNX file"
    if len({frozenset(check.sizes.items()) for check in manifest.formats["onnx"].checks}) < 2:
        return "its ONNX file was verified at only one shape"
    if any(spec.dtype.kind == "i" for spec in graph.inputs) and any(map(_divides_integers, graph.nodes)):
        return "it takes and divides integers, and ONNX Runtime ends the process if such a division overflows"
    return None


def _divides_integers(node: Node) -> bool:
    """Or may, where the source does not state its types."""
    return "div" in node.op.lower() and (node.dtype is None or node.dtype.kind == "i")


@dataclass(slots=True)
class Usage:
    """How much one shape has been bridged."""

    since: float = field(default_factory=time.monotonic)
    runs: int = 0
    seconds: float = 0
    looked_up_at: float = -math.inf
    """When the pool was last found to have no executable for it."""

    def repays(self, compile_seconds: float) -> bool:
        """As with renting skis: buy once the rent has cost as much as the purchase would."""
        return self.runs >= RECURRENCES or (self.runs > 1 and self.seconds >= compile_seconds)


class Bridge:
    """On the event loop only. Its session is opened at the first need, and closed when it is idle."""

    def __init__(self, name: str, bundle: Bundle, settings: Settings, grown: Callable[[], None]) -> None:
        self._name, self._bundle, self._grown = name, bundle, grown
        self._limit, self._idle_seconds = settings.max_request_memory_mb << 20, settings.bridge_idle_seconds
        self._session: Pending | None = None
        self._usage: dict[Key, Usage] = {}
        self._used_at = self._broken_until = 0.0
        self.size_bytes = 0
        """Of the session, while it is open."""

    @property
    def is_usable(self) -> bool:
        return time.monotonic() >= self._broken_until

    def usage(self, key: Key) -> Usage:
        usage = self._usage[key] = self._usage.pop(key, Usage())  # the latest goes last
        if len(self._usage) > _SHAPES:
            del self._usage[next(iter(self._usage))]
        return usage

    def forget(self, key: Key) -> None:
        self._usage.pop(key, None)

    async def loaded(self, key: Key, deadline: float) -> Loaded:
        """Its run holds the session, so closing that disturbs no request."""
        self._used_at = time.monotonic()
        if (session := self._session) is None:
            session = self._session = Pending()
            threading.Thread(target=self._open, args=[session], name="tapwise-bridge").start()
            self._look_again_in(self._idle_seconds)
        if not session.done():
            try:
                await asyncio.wait_for(asyncio.wrap_future(session), deadline - self._used_at)
            except TimeoutError:
                raise UnavailableError(
                    f"{self._name}: the deadline passed while its ONNX file was loading"
                ) from None
        if (run := session.result()) is None:
            self._session = None
            raise NotBridgedError("its ONNX file cannot be used")
        return Loaded(key, partial(_run, run), 0, engine=ONNX_RUNTIME)

    def _open(self, session: Pending) -> None:
        try:
            from tapwise_server.serving.bounded_engine import BoundedEngine  # slow to import

            bundle = self._bundle
            engine, program = (
                BoundedEngine(bundle, self._limit),
                Program(bundle.graph, bundle.manifest.weights),
            )

            def run_flat(*arrays: Any) -> list[Any]:
                outputs = engine.run(dict(zip(program.given_names, arrays, strict=True)), 0)
                return [outputs[name] for name in program.results]

            # Export verified the file, but maybe on another CPU, or without ONNX Runtime's fusions.
            checks.check_bound(bundle, program, bundle.sample_sizes, run_flat)
        except Exception as error:
            log.warning("New shapes of %s wait, since its ONNX file failed: %s", self._name, summary(error))
            self._broken_until = time.monotonic() + _RETRY_SECONDS
            session.set_result(None)
            return
        self.size_bytes = engine.size_bytes
        session.set_result(engine.run)
        self._grown()

    def _look_again_in(self, seconds: float) -> None:
        close = weakref.WeakMethod(self._close_if_idle)  # a timer must not keep an unloaded version in memory
        asyncio.get_running_loop().call_later(seconds, lambda: (method := close()) and method())

    def _close_if_idle(self) -> None:
        if self._session is None:
            return
        if not self._session.done():
            self._used_at = time.monotonic()
        if (left := self._used_at + self._idle_seconds - time.monotonic()) > 0:
            self._look_again_in(left)
            return
        self._session, self.size_bytes = None, 0
        asyncio.get_running_loop().run_in_executor(None, allocator.give_back)


def _run(run: Callable[[Arrays, int], Arrays], arrays: Arrays, replica: int) -> Arrays:
    try:
        return run(arrays, replica)
    except TapwiseError as error:  # the file's guards may be narrower, and XLA may need less memory
        raise NotBridgedError(str(error)) from None
