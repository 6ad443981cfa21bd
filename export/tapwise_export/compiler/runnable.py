"""A compiled program: its work on the weights, which is done once, and its work for each call."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from tapwise_export.compiler import workspaces
from tapwise_export.errors import device_memory_for, is_out_of_memory, out_of_memory
from tapwise_lowering import boundary, microbatches
from tapwise_lowering.passes.workspace import Memory

Bound = Callable[..., list[NDArray[Any]]]
"""Takes a program's arguments after the weights."""
Prepared = MutableMapping[str, Array]
"""What is made of one set of weights, by name. With weak values, it goes with the last executable."""


@dataclass(frozen=True)
class Executable:
    main: Any
    prepare: Any
    """None if there is nothing to prepare."""
    prepared: Sequence[str]
    weights: int
    """How many of the arguments are weights."""
    direct: Sequence[int]
    """Those of them that `main` reads as they are."""
    microbatches: int
    """Equal parts of the batch, which run side by side."""
    memory: Memory | None = None
    """What `main` takes by address."""

    def __call__(self, *arguments: Any) -> list[NDArray[Any]]:
        """For one call, with all of the program's arguments."""
        return self.bind(arguments[: self.weights], {})(*arguments[self.weights :])

    def needs(self, shared: Prepared) -> Sequence[int]:
        """The weights that `bind` reads."""
        return self.direct if all(name in shared for name in self.prepared) else range(self.weights)

    def bind(self, weights: Sequence[Any], shared: Prepared) -> Bound:
        values = [shared.get(name) for name in self.prepared]
        if any(value is None for value in values):
            with device_memory_for("the prepared weights"):
                fresh = jax.block_until_ready(boundary.call(self.prepare, *weights))
            values = [shared.setdefault(*named) for named in zip(self.prepared, fresh, strict=True)]
        fixed = (*values, *(weights[n] for n in self.direct))
        run: Bound = partial(_run, self.main)
        run = workspaces.Lender(run, self.memory, fixed) if self.memory else partial(run, *fixed)
        return run if self.microbatches == 1 else partial(_in_microbatches, run, self.microbatches)


def _run(main: Any, *arrays: Any) -> list[NDArray[Any]]:
    try:
        results = boundary.call(main, *arrays)
        for result in results if len(results) > 1 else ():  # each is copied out as soon as it is computed
            result.copy_to_host_async()
        # Given the result of a run that failed, NumPy would make XLA abort the process.
        return [np.asarray(result.block_until_ready()) for result in results]
    except Exception as error:
        if is_out_of_memory(error):
            raise out_of_memory("this call", error) from None
        raise


def _in_microbatches(run: Bound, count: int, *arrays: Any) -> list[NDArray[Any]]:
    results: list[NDArray[Any]] = []
    for number, parts in enumerate(
        microbatches.run(lambda rows: run(*rows), [*map(np.asarray, arrays)], count)
    ):
        results = results or [np.empty((count, *part.shape), part.dtype) for part in parts]
        for whole, part in zip(results, parts, strict=True):
            whole[number] = part
    return [whole.reshape(count * whole.shape[1], *whole.shape[2:]) for whole in results]
