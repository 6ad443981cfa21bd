"""The pool's executables, as one job sees them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from tapwise_export.bundle import Bundle
from tapwise_export.compiler.builder import Builder
from tapwise_export.compiler.cached import CachedCompiler
from tapwise_export.compiler.local import Need
from tapwise_export.compiler.report import Report
from tapwise_export.hardware.devices import Device
from tapwise_server.jobs.context import Context
from tapwise_server.store.executables import Executables
from tapwise_server.store.versions import Version


class PoolCache(Executables):
    def __init__(self, context: Context, graph: str) -> None:
        super().__init__(context.store)
        self._context, self._graph = context, graph

    def claim(self, key: str) -> AbstractContextManager[Any]:
        return self._context.claim(key, "compiling the same executable")

    def put(self, payload: bytes, report: Report) -> Report:
        return self.publish(payload, report, self._graph, self._context.fence)


class JobCompiler(CachedCompiler):
    """For a job that runs a model: it compiles in its own process whatever the pool lacks."""

    def __init__(
        self, bundle: Bundle, device: Device, version: Version, context: Context, precision: str
    ) -> None:
        super().__init__(bundle, device, str(version))
        self._builder = Builder(bundle, device, PoolCache(context, version.graph), precision)

    def find(self, key: str) -> Report | None:
        return self._builder.cache.find(key)

    def read(self, report: Report) -> bytes:
        return self._builder.cache.read(report)

    def build(self, key: str, need: Need, rejected: Mapping[str, str]) -> Report:
        return replace(self._builder, rejected=rejected).build(need.program, need.sizes)
