"""A served model with no server, pool or compiler, for tests of the batcher and the scheduler."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np

from tapwise_export.hardware import devices
from tapwise_export.runtime.engine import Key, Loaded
from tapwise_export.runtime.loaded_model import Pending

POISON = 13


def key(rows, width=1):
    return Key(None, (("width", width),), rows)


def rows_of(*values, width=1):
    return {"x": np.repeat(np.float32(values)[:, None], width, 1)}


def values_of(results):
    return results["y"][:, 0].tolist()


def run_loop(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


class Negator:
    """Its executables negate `x`, and fail on `POISON`. The test decides when a compile ends."""

    def __init__(self, *buckets, name="m", max_rows=8, device=devices.CPU):
        self.version, self.engine = SimpleNamespace(model=name), SimpleNamespace(device=device)
        self.metrics = SimpleNamespace(ran=lambda *_: None, in_memory=SimpleNamespace(count=0))
        self.max_rows, self.loaded, self.pending, self.prefetched, self.refused = max_rows, {}, {}, [], set()
        self.runs, self.replicas, self.threads = [], [], set()
        self.gate = threading.Event()
        """Runs wait while it is clear."""
        self.gate.set()
        for rows in buckets:
            self.add(key(rows))

    def add(self, key):
        def run(arrays, replica):
            assert len(arrays["x"]) == key.rows or key.rows is None
            self.replicas.append(replica)
            self.threads.add(threading.current_thread())
            self.runs.append(arrays["x"][:, 0].tolist())
            assert self.gate.wait(60)
            if (arrays["x"] == POISON).any():
                raise RuntimeError("this row cannot be run")
            return {"y": -arrays["x"]}

        self.loaded[key] = Loaded(key, run, 0)
        return self.loaded[key]

    def find(self, key):
        return self.loaded.get(key)

    def buckets(self, key):
        found = [each for each in self.loaded.values() if each.key.others == key.others]
        return sorted(found, key=lambda each: each.key.rows)

    def admits(self, key):
        return key not in self.refused

    def prefetch(self, key):
        self.prefetched.append(key.rows)

    async def bridge_for(self, key):
        return None

    def start_loading(self, key):
        return self.pending.setdefault(key, Pending())
