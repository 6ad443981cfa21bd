"""How much of a card's memory a job asks for. It takes what is free, and learns if that is too little."""

from typing import Any

from tapwise_export.hardware.leases import Demand, Lease, overhead
from tapwise_server.jobs.records import Job

NEEDED = "device_bytes"
"""In a job's request, once a run of it has had too little."""
_SLACK = 1.1
"""The allocator loses some memory between its blocks."""


def demand_of(job: Job) -> Demand:
    request = job.request
    is_brief = job.kind not in ("train", "predict") or request.get("compile_only", False)
    cards = 1 if is_brief else request.get("devices", 1)
    return Demand(f"job {job.id}", cards, request.get("device_memory"), request.get(NEEDED, 0), is_brief)


def asking_for_more(job: Job, lease: Lease, needed: int | None) -> dict[str, Any] | None:
    """The request with which the job should wait for more memory, or None if more is not to be had."""
    card = lease.cards[0]
    if job.request.get("device_memory"):
        return None
    if needed is None:  # it ran out, so a guess must not make it wait for a server to end
        wanted = min(2 * lease.budget, lease.room)
    else:
        wanted = min(
            int(_SLACK * needed), lease.room if needed <= lease.room else card.memory - overhead(card)
        )
    return job.request | {NEEDED: wanted} if wanted > lease.budget else None
