"""JAX's private parts, as export uses them."""

import io
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax.experimental import serialize_executable
from jax.extend.backend import get_compile_options, register_backend_factory
from jaxlib import _jax


def deserialize_on(device: Any, native: bytes, in_tree: Any, out_tree: Any) -> Any:
    """JAX's `deserialize_and_load` for any one device. The public one insists on the first."""
    unloaded, arguments, no_kwargs = _Unpickler(io.BytesIO(native), device.client, [device]).load()  # type: ignore[no-untyped-call]
    return jax.stages.Compiled(
        unloaded.load(), [], in_tree.unflatten(arguments), out_tree, no_kwargs=no_kwargs
    )


class _Unpickler(serialize_executable._JaxPjrtUnpickler):
    """Assigns the device as JAX's compilation cache does."""

    def persistent_load(self, pid: Any) -> Any:
        (device,) = self.execution_devices
        if pid[0] == "exec":
            options = get_compile_options(1, 1, np.array([[device.id]]))
            return self.backend.deserialize_executable(pid[1], self.execution_devices, options)
        return device if pid[0] == "device" else super().persistent_load(pid)  # type: ignore[no-untyped-call]


def bind_cpu_collectives(address: str) -> None:
    """Have Gloo listen on this address. JAX has no setting for it, and takes that of the host's name."""

    def client() -> Any:
        return xla_bridge.make_cpu_client(
            _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
        )

    register_backend_factory("cpu", client, priority=0, fail_quietly=False)
