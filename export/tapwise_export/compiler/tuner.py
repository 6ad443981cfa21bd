"""Chooses each kernel's strategy by timing its candidates on the device."""

import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from tapwise_export.compiler import local
from tapwise_export.hardware.devices import Device
from tapwise_lowering import boundary
from tapwise_lowering.options import Candidate, Options
from tapwise_lowering.passes import weight_folding
from tapwise_lowering.passes.fusion.fuser import fuse
from tapwise_lowering.passes.rewriting import instruction_set

MAX_CANDIDATES = 4
MAX_COST = 3
"""Of a candidate that is worth timing, over the cheapest one's."""
MARGIN = 0.95
"""A candidate must take less than this of the cost rule's choice, or noise would decide."""
ROUNDS, ROUND_SECONDS = 3, 0.02


@dataclass(frozen=True)
class Tuner:
    """A `Pick`. A kernel that occurs again is timed once."""

    device: Device
    seconds: dict[Hashable, dict[str, float]] = field(default_factory=dict)

    def __call__(
        self, kernel: Hashable, candidates: Sequence[Candidate], operands: Sequence[Array]
    ) -> Candidate:
        first = candidates[0]
        near = [each for each in candidates[:MAX_CANDIDATES] if each.cost <= MAX_COST * first.cost]
        if len(near) < 2:
            return first
        if kernel not in self.seconds:
            likes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
            with ThreadPoolExecutor(1) as thread:  # this one is in the middle of a trace
                self.seconds[kernel] = thread.submit(measure, near, likes, self.device).result()
        seconds = self.seconds[kernel]
        best = min(near, key=lambda each: seconds[each.name])
        return best if seconds[best.name] < MARGIN * seconds[first.name] else first


def measure(candidates: Sequence[Candidate], likes: Sequence[Any], device: Device) -> dict[str, float]:
    """Each one's quickest run. They take turns."""
    random = np.random.default_rng(0)
    noise = [random.random(x.shape, np.float32).astype(x.dtype) for x in likes]
    operands = boundary.device_put(noise, device.handle)
    calls = {each.name: _compile(each, operands, device) for each in candidates}
    rounds = [{name: _quickest(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: min(each[name] for each in rounds) for name in calls}


def _compile(candidate: Candidate, operands: Sequence[Array], device: Device) -> Callable[[], Any]:
    """What is made of a second operand alone is left out of the time: as a rule, it is a filter."""
    first, *rest = operands
    platform = device.target.platform

    def run(arrays: Sequence[Array]) -> list[Array]:
        return [candidate.run(arrays[-1], *arrays[:-1])]

    def generated(*arrays: Array) -> list[Array]:
        isa = instruction_set(Options(platform))
        return fuse(run, arrays, len(rest), isa) if isa else run(arrays)

    traced = boundary.trace(generated, *rest, first)
    prepare, main, names, direct = weight_folding.split(traced.jaxpr, ["filter"] * len(rest))

    def compile_part(part: Any, one_run: bool) -> Any:
        return local.compile_for(platform, local.trace_on(device.handle, part), one_run)

    prepared = boundary.call(compile_part(prepare, True), *rest) if names else []
    return partial(boundary.call, compile_part(main, False), *prepared, *(rest[n] for n in direct), first)


def _quickest(call: Callable[[], Any]) -> float:
    return min(run_times(lambda: jax.block_until_ready(call()), ROUND_SECONDS, at_least=2))


def run_times(run: Callable[[], object], seconds: float, at_least: int = 1) -> list[float]:
    """Of as many runs as fill the time."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (started := time.perf_counter()) < end or len(times) < at_least:
        run()
        times.append(time.perf_counter() - started)
    return times
