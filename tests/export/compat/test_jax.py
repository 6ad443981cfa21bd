"""A canary: this fails first if a release of JAX moves what `compat/jax.py` uses."""

import inspect
import subprocess
import sys

from jax._src import distributed, xla_bridge
from jaxlib import _jax

SCRIPT = """
import jax
from jax.experimental.serialize_executable import serialize
from tapwise_export.compat.jax import deserialize_on

jax.config.update("jax_num_cpu_devices", 2)
compiled = jax.jit(lambda x: x + 1).lower(1).compile()
second = jax.devices()[1]
result = deserialize_on(second, *serialize(compiled))(jax.device_put(41, second))
print(result, result.device.id)
"""


def test_an_executable_of_the_first_device_runs_on_the_second():
    # In a process of its own, since the number of devices is fixed when JAX starts.
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.split() == ["42", "1"], done.stderr


def test_gloo_can_be_told_where_to_listen():
    assert "hostname" in _jax.make_gloo_tcp_collectives.__doc__
    assert [*inspect.signature(xla_bridge.make_cpu_client).parameters] == ["collectives"]
    assert distributed.global_state.client is None
