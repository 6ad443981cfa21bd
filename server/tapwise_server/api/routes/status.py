"""The routes that say what this server is doing now: which versions answer, their traffic, and its memory."""

import os
import socket
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

import psutil
from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from tapwise_export.hardware import leases
from tapwise_export.hardware.leases import Holder, Usage
from tapwise_server.jobs import cards
from tapwise_server.jobs.services import Services
from tapwise_server.serving import traffic
from tapwise_server.serving.model_cache import ModelCache
from tapwise_server.store.versions import Version


@dataclass(frozen=True)
class Name:
    alias: Annotated[str | None, Field(description="Null for the model's bare name.")]
    version: Annotated[int, Field(description="The version that the name means.")]
    state: Annotated[Literal["ready", "loading", "failed", "unloaded"], Field(description="Of that version.")]
    reason: str | None
    answering: Annotated[int | None, Field(description="Until that one is ready, an earlier one may answer.")]


@dataclass(frozen=True)
class ModelStatus:
    names: list[Name]
    interval_seconds: int
    elapsed_seconds: Annotated[float, Field(description="Of the last interval, which has not ended yet.")]
    history: Annotated[list[traffic.Summary], Field(description="An entry for each interval, oldest first.")]
    total: traffic.Summary
    versions: Annotated[dict[int, traffic.Summary], Field(description="Each one's part of the total.")]


@dataclass(frozen=True)
class Device(Usage):
    host: str


@dataclass(frozen=True)
class Devices:
    devices: list[Device]
    loaded: Annotated[list[Holder], Field(description="The versions in this server's share of its device.")]


def routes(services: Services, models: ModelCache) -> APIRouter:
    router, registry = APIRouter(prefix="/api/v1", tags=["operations"]), services.store.registry
    own_cards = cards.available(services.settings, services.settings.device)

    def names_of(name: str) -> list[Name]:
        bare = registry.get(model := registry.get(name).model)
        aliased = [(alias, registry.get(model, number)) for alias, number in registry.aliases(model).items()]
        return [_name(models, alias, version) for alias, version in [(None, bare), *aliased]]

    @router.get("/models/{name}/status", response_model=ModelStatus)
    async def model_status(name: str) -> Any:
        """In this process: the version that answers for each name, and the last 15 minutes of requests."""
        names, model = await run_in_threadpool(names_of, name), (await models.resolve(name)).model
        own = {m.version.version: m.traffic for m in models.metrics.versions() if m.version.model == model}
        by_version = {number: traffic.total([each]) for number, each in own.items()}
        history, total = traffic.history(own.values()), traffic.total(own.values())
        return ModelStatus(
            names, traffic.INTERVAL_SECONDS, traffic.elapsed_seconds(), history, total, by_version
        )

    @router.get("/devices", response_model=Devices)
    def list_devices() -> Any:
        """The memory of this server's and its workers' cards, and who holds it."""
        host, seen = socket.gethostname(), services.job_queue.worker_registry.cards()
        seen += [(host, asdict(card)) for card in leases.usage(own_cards) or [_host_memory()]]
        # A GPU's id is the same in every container, and the last word on it is this server's own.
        once = {(card["id"], card["id"] == "tpu" and host): {**card, "host": host} for host, card in seen}
        ready = filter(None, (models.ready(each.version) for each in models.metrics.versions()))
        loaded = [Holder(str(model.version), model.size_bytes) for model in ready]
        return {"devices": list(once.values()), "loaded": loaded}

    return router


def _name(models: ModelCache, alias: str | None, version: Version) -> Name:
    if models.ready(version):
        return Name(alias, version.version, "ready", None, version.version)
    load, before = models.loading(version), models.standing_in(version.model, alias)
    if load and not load.done():
        bridge = version.version if models.is_bridging(version) else None
        return Name(alias, version.version, "loading", load.why, before or bridge)
    if load and (error := load.exception()):
        return Name(alias, version.version, "failed", str(error), before)
    reason = "it was unloaded on request" if version.model in models.withdrawn else None
    return Name(alias, version.version, "unloaded", reason, before)


def _host_memory() -> Usage:
    """Nobody leases the plain CPU, so its figures are what is in use."""
    memory, own = psutil.virtual_memory(), psutil.Process().memory_info().rss
    others = Holder("other processes, the workers among them", max(0, memory.total - memory.available - own))
    return Usage("cpu", "cpu", memory.total, [Holder(f"tapwise serve (process {os.getpid()})", own), others])
