"""The devices that share each batch: those of one process, or those of every host of a job."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tapwise_lowering import boundary
from tapwise_server.training.step import Arrays


class DeviceMesh:
    """With several hosts, each makes the same calls in the same order."""

    def __init__(self, devices: Sequence[Any]) -> None:
        """A host's devices follow each other."""
        mesh = Mesh(np.array(devices), ("rows",))
        self.whole, self._split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("rows",)))
        self._size, self._first = len(devices), devices[0]
        self._spans_hosts = len({device.process_index for device in devices}) > 1

    @property
    def is_first_host(self) -> bool:
        return self._first in self.whole.addressable_devices

    def sharding(self, rows: int) -> NamedSharding:
        """A batch that does not divide is never padded: every device then computes all of it."""
        return self._split if rows % self._size == 0 else self.whole

    def own_rows(self, rows: int) -> slice:
        """Those of a batch that this host's devices compute."""
        indices = self.sharding(rows).addressable_devices_indices_map((rows,)).values()
        parts = [range(rows)[index[0]] for index in indices if index]
        return slice(min(part.start for part in parts), max(part.stop for part in parts))

    def batch(self, own: Arrays, rows: int) -> dict[str, Any]:
        """A batch of `rows` as an executable takes it, from this host's `own_rows` of it."""
        if not self._spans_hosts:
            return own
        make, sharding = jax.make_array_from_process_local_data, self.sharding(rows)
        return {name: boundary.call(make, sharding, a, (rows, *a.shape[1:])) for name, a in own.items()}

    def replicated(self, tree: Any, may_alias: bool | None = None) -> Any:
        """Of arrays that every host has. `jax.device_put` would send them all around, to compare them."""
        own = list(self.whole.addressable_devices)

        def place(array: Any) -> Any:
            copies = [boundary.device_put(array, device, may_alias) for device in own]
            return boundary.call(jax.make_array_from_single_device_arrays, array.shape, self.whole, copies)

        return jax.tree.map(place, tree)

    def from_first_host(self, values: Sequence[float]) -> list[float]:
        """For what a decision rests on, since different processors may round differently."""
        if not self._spans_hosts:
            return list(values)
        rows = np.zeros((self._size, len(values)), np.float64)
        rows[0] = values
        sent = self.batch({"values": rows[self.own_rows(self._size)]}, self._size)["values"]
        return [*np.asarray(boundary.call(self._sum_of_rows, sent)).tolist()]

    def wait_for_hosts(self) -> None:
        self.from_first_host([0])

    @cached_property
    def _sum_of_rows(self) -> Any:
        return jax.jit(lambda rows: rows.sum(0), out_shardings=self.whole)
