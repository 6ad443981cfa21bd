"""A job's process as one of several hosts, which `jax.distributed` joins."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from tapwise_export.compat.jax import bind_cpu_collectives
from tapwise_export.errors import is_out_of_memory, summary
from tapwise_export.hardware.devices import Device
from tapwise_lowering.errors import InputError, TapwiseError
from tapwise_server.jobs import seats
from tapwise_server.jobs.context import Context
from tapwise_server.jobs.seats import Host
from tapwise_server.store import tables
from tapwise_server.training.mesh import DeviceMesh

_MEETING_SECONDS = 120
_POLL_SECONDS = 0.05


class HostLostError(Exception):
    """Another host of the job no longer answers."""


@contextmanager
def joined(context: Context) -> Iterator[None]:
    """Enter it before anything else uses JAX. Every host leaves it together, and can then work alone."""
    if (host := context.host) is None:
        yield
        return
    coordinator = _announce(context, host) if host.rank == 0 else _coordinator(context)
    # gRPC would otherwise go through any HTTP proxy. It reads this name in lower case only.
    os.environ.update(no_grpc_proxy=coordinator.rpartition(":")[0].strip("[]"))
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    bind_cpu_collectives(host.address)
    try:
        jax.distributed.initialize(
            coordinator,
            host.among,
            host.rank,
            cluster_detection_method="deactivate",  # which asks clouds' metadata servers
            initialization_timeout=_MEETING_SECONDS,
            coordinator_bind_address=coordinator,
        )
        yield
        jax.distributed.shutdown()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, TapwiseError) or is_out_of_memory(error):
            raise
        raise HostLostError(f"it lost touch with another host: {summary(error, lines=1)}") from error


def handles(device: Device, context: Context) -> list[Any]:
    """The devices of every host, in the order of the hosts."""
    if context.host is None:
        return device.handles
    found = sorted(jax.devices(device.target.platform), key=lambda each: (each.process_index, each.id))
    # Gloo connects the hosts at their first exchange, and waits only 30 s there. Now they are all in step.
    DeviceMesh(found).wait_for_hosts()
    return found


def _announce(context: Context, host: Host) -> str:
    """Picks a free port, and tells the other hosts."""
    is_ipv6 = ":" in host.address
    try:
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        with socket.create_server((host.address, 0), family=family) as probe:
            port = probe.getsockname()[1]
    except OSError as error:
        raise InputError(
            f"hosts: the worker cannot listen on its --peer-address {host.address}: {error.strerror}"
        ) from None
    address = f"[{host.address}]:{port}" if is_ipv6 else f"{host.address}:{port}"
    own = tables.seats.update().where(seats.of(context.attempt), tables.seats.c.rank == 0)
    context.store.database.write(own.values(address=address))
    return address


def _coordinator(context: Context) -> str:
    """If rank 0 dies first, the attempt ends, and this process with it."""
    announced = seats.taken(context.attempt).where(tables.seats.c.address.is_not(None))
    while (first := context.store.database.row(announced)) is None:
        time.sleep(_POLL_SECONDS)
    return str(first.address)
