"""Who may use how much of each accelerator. A GPU is shared by memory budget, and a TPU has one owner.

A lease is a file that its holder keeps locked. So it ends with the holder's process, however that ends.
"""

import fcntl
import json
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tapwise_export.errors import gibibytes
from tapwise_export.hardware.machine import Accelerator
from tapwise_lowering.errors import InputError, TapwiseError

RETRY_SECONDS = 0.5
_OVERHEAD = {"cuda": 768 << 20}
"""What a process takes of a card outside XLA's allocator: CUDA's context, and cuDNN's and cuBLAS's code."""
FOR_COMPILES = 0.1
"""The share of a card that a long job leaves free, so that a server can still have new shapes compiled."""


class DeviceBusyError(TapwiseError):
    """Other processes hold the memory that is needed."""


class Demand(NamedTuple):
    owner: str
    cards: int | None = 1
    """None takes every card that has room."""
    share: float | None = None
    """Of each card's memory. Without it, the lease is sized by what is free."""
    needed: int = 0
    """The bytes that it is known to allocate."""
    is_brief: bool = False
    """A compile takes half of what is free. Other work takes all but what a compile needs."""
    is_lasting: bool = False
    """A server's memory is not worth waiting for."""


class Lease(NamedTuple):
    cards: tuple[Accelerator, ...]
    size: int
    """Bytes of each card."""
    room: int
    """The most that `budget` could be once every job has ended."""

    @property
    def budget(self) -> int:
        """The bytes that the holder may allocate on each card."""
        return self.size - overhead(self.cards[0])


class _Held(NamedTuple):
    owner: str
    cards: list[str]
    size: int
    is_lasting: bool


@dataclass(frozen=True)
class Holder:
    name: str
    size_bytes: int


@dataclass(frozen=True)
class Usage:
    """One card's memory, and who holds it."""

    id: str
    target: str
    memory_bytes: int
    holders: list[Holder]


def usage(cards: Sequence[Accelerator]) -> list[Usage]:
    if not cards:
        return []
    with _ledger(_folder()) as living:
        return [
            Usage(id, target.name, memory, [Holder(h.owner, h.size) for h in living if id in h.cards])
            for target, id, memory in cards
        ]


def overhead(card: Accelerator) -> int:
    return _OVERHEAD.get(card.target.platform, 0)


@contextmanager
def leased(cards: Sequence[Accelerator], demand: Demand) -> Iterator[Lease]:
    """Hold memory on the freest of `cards` for the block, on all that are wanted or on none."""
    folder = _folder()
    with ExitStack() as held:
        with _ledger(folder) as others:
            lease = _granted(cards, demand, others)
            file = held.enter_context((path := folder / f"{uuid.uuid4().hex}.lease").open("x"))
            held.callback(path.unlink, missing_ok=True)
            path.chmod(0o644)
            fcntl.flock(file, fcntl.LOCK_EX)
            owner = f"{demand.owner} (process {os.getpid()})"
            json.dump(_Held(owner, [card.id for card in lease.cards], lease.size, demand.is_lasting), file)
            file.flush()
        yield lease


@contextmanager
def waited_for(cards: Sequence[Accelerator], demand: Demand, tell: Callable[[str], None]) -> Iterator[Lease]:
    """As `leased`, once there is room. `tell` gets each new reason for the wait."""
    with ExitStack() as held:
        lease = told = None
        while lease is None:
            try:
                lease = held.enter_context(leased(cards, demand))
            except DeviceBusyError as busy:
                if str(busy) != told:
                    tell(told := str(busy))
                time.sleep(RETRY_SECONDS)
        yield lease


def _folder() -> Path:
    folder = Path(os.environ.get("TAPWISE_LOCK_DIR") or Path(tempfile.gettempdir()) / "tapwise-devices")
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # every user of the machine shares its devices
    return folder


@contextmanager
def _ledger(folder: Path) -> Iterator[list[_Held]]:
    """The living leases. Nobody else takes one during the block."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        living = []
        for path in sorted(folder.glob("*.lease")):
            with suppress(FileNotFoundError), path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()  # its holder has died
                except BlockingIOError:
                    living.append(_Held(*json.load(file)))
        yield living
    finally:
        os.close(descriptor)


def _granted(cards: Sequence[Accelerator], demand: Demand, others: Sequence[_Held]) -> Lease:
    card = cards[0]
    name, whole = card.target.name, card.memory
    if not whole:
        raise TapwiseError(f"nvidia-smi does not say how much memory {name} has, so it cannot be shared out")
    if card.target.platform == "tpu":
        demand = demand._replace(cards=1, share=1)
    if (count := demand.cards or 1) > len(cards):
        raise InputError(f"devices: {count} are asked for, and this machine has {len(cards)} of {name}")
    smallest = overhead(card) + min(1 << 30, whole // 16)
    least = (
        max(smallest, overhead(card) + demand.needed) if demand.share is None else int(demand.share * whole)
    )
    if least <= overhead(card):
        raise InputError(
            f"a share of {demand.share} of the {name} device is {gibibytes(least)}, "
            f"and opening it takes {gibibytes(overhead(card))}"
        )

    def free(card: Accelerator, among: Sequence[_Held] = others) -> int:
        return whole - sum(held.size for held in among if card.id in held.cards)

    def offer(card: Accelerator) -> int:
        spare = free(card) - max(smallest, int(FOR_COMPILES * whole))
        if demand.share is None and not (demand.is_brief or demand.needed):
            return spare
        wanted = least if demand.share else max(least, free(card) // 2 if demand.is_brief else spare)
        return min(wanted, free(card))

    roomy = [card for card in sorted(cards, key=free, reverse=True) if offer(card) >= least]
    if len(roomy) < count:
        ids = {card.id for card in cards}
        holders = [f"{h.owner}, with {gibibytes(h.size)}" for h in others if ids.intersection(h.cards)]
        where = f"the {name} device" if len(cards) == 1 else f"{count} of the {len(cards)} {name} devices"
        raise DeviceBusyError(
            f"it needs at least {gibibytes(least)} of the {gibibytes(whole)} on {where}, "
            f"which is in use by {'; '.join(holders)}"
        )
    taken, lasting = roomy[: demand.cards], [held for held in others if held.is_lasting]
    room = min(free(card, lasting) for card in taken) - overhead(card)
    return Lease(tuple(taken), min(map(offer, taken)), room)
