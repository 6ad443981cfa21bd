"""Which of JAX's CUDA plug-ins a process loads, where those of CUDA 12 and 13 are both installed.

JAX starts the plug-ins in the order of a set, and the first one wins. That order differs between processes,
while the plug-in's Python half and `ptxas` are always taken from the newest CUDA.
"""

import sys
from importlib.util import find_spec
from types import ModuleType

_PACKAGES = {f"jax_plugins.xla_cuda{major}": f"jax-cuda{major}-pjrt" for major in (13, 12)}
"""Each plug-in's module, the newest first → its package."""


class _Unloaded(ModuleType):
    """Takes a plug-in's place, so that JAX has nothing to start and nothing to warn of."""

    def initialize(self) -> None:
        """JAX calls this on every plug-in that it finds."""


class _Inactive(_Unloaded):
    """In the place of one that lost to another."""


def _in_order() -> list[str]:
    """Any that JAX has started already, and then the other installed ones."""
    started = [name for name in list(sys.modules) if name in _PACKAGES]
    installed = [n for n in _PACKAGES if n not in started and find_spec("jax_plugins") and find_spec(n)]
    return [name for name in started + installed if not isinstance(sys.modules.get(name), _Inactive)]


def select() -> None:
    """Leaves JAX only the newest, unless it has made its choice already."""
    for name in _in_order()[1:]:
        sys.modules.setdefault(name, _Inactive(name))


def leave_unloaded() -> None:
    """For a process that uses only the CPU. JAX would load a plug-in's libraries even so."""
    for name in _in_order():
        sys.modules.setdefault(name, _Unloaded(name))


def package() -> str | None:
    return next((_PACKAGES[name] for name in _in_order()), None)
