"""A step's state on its devices, with an executable for each shape of batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from tapwise_lowering import boundary
from tapwise_lowering.errors import InputError
from tapwise_lowering.options import platform_of
from tapwise_server.training import loss_scale, microbatched
from tapwise_server.training.mesh import DeviceMesh
from tapwise_server.training.step import Arrays, Controls, State, Step, Tensors

Compile = Callable[[Any], Any]
"""From what `boundary.trace` gives to an executable."""
Rates = float | Sequence[float]
OPTIMIZER = "optimizer:"
"""In a checkpoint, before all that is not a weight."""
_AVERAGE = f"{OPTIMIZER}average/"


class Trainer:
    """Data-parallel. XLA sees the whole batch, so batch norm and dropout are as on one device."""

    def __init__(self, step: Step, devices: Sequence[Any], compile_traced: Compile) -> None:
        sharded = len(devices) > 1
        fuses = step.options.fuses_attention and not sharded  # XLA cannot split cuDNN's call among cards
        self._step = step.with_options(
            platform=platform_of(devices[0]), sharded=sharded, fuses_attention=fuses
        )
        self._compile = compile_traced
        self.mesh = DeviceMesh(devices)
        self._whole = self.mesh.whole
        self._float = np.float64 if np.float64 in step.learned.values() else np.float32
        self._executables: dict[Any, Any] = {}
        self._state = State({}, {}, (), {}, {}, {})
        self._fixed: dict[str, Any] = {}

    def outline(self, weights: Mapping[str, Any]) -> None:
        """Take only the shapes and dtypes of the weights, which is enough to compile."""
        self._state = self._abstract(boundary.eval_shape(self._step.start, dict(weights)))
        changing = {*self._state.parameters, *self._state.buffers}
        self._fixed = self._abstract({name: w for name, w in weights.items() if name not in changing})

    def load(self, weights: Arrays, checkpoint: Arrays | None = None) -> None:
        self.outline(weights)
        # Every optimiser here starts from zeros.
        state = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), self._state)
        averages = {_AVERAGE + name: weights[name] for name in state.average}
        saved = _flat(state) | weights | averages if checkpoint is None else checkpoint
        if missing := _flat(state).keys() - saved.keys():
            raise InputError(f"the checkpoint lacks {min(missing)!r}, so it is not of this job")

        def restored(names: Any, like: Any) -> Any:
            return jax.tree.map(lambda name, zeros: np.array(saved[name], zeros.dtype), names, like)

        state = State(*map(restored, _names(state), state), state.gathered)  # type: ignore[call-arg]
        self._state = self.mesh.replicated(state, may_alias=False)
        self._fixed = self.mesh.replicated({name: weights[name] for name in self._fixed})

    def checkpoint(self) -> Arrays:
        """Copies, since the next step reuses the buffers. Call it between steps."""
        changing = {name: np.array(value) for name, value in _flat(self._state).items()}
        return {name: np.asarray(value) for name, value in self._fixed.items()} | changing

    def loss_scaling(self) -> dict[str, float]:
        """The scale now, and the steps that were skipped. Empty unless the loss is scaled."""
        return loss_scale.figures(self._state.scaling) if self._state.scaling else {}

    def prepare(self, batch: Mapping[str, Any]) -> Any:
        """The step's executable for a batch like this one."""
        return self._executable("train", self._compile_step, batch)

    def _compile_step(self, state: State, fixed: Tensors, batch: Tensors) -> Any:
        step, arguments = self._step, (state, fixed, batch, self._abstract(self._controls(0, 1, 0, 0, True)))
        on_one_cpu = step.options.on_cpu and not step.options.sharded
        if on_one_cpu and (count := microbatched.count(step, state, fixed, batch)) > 1:
            return microbatched.Microbatched.compile(step, count, arguments, self._compile)
        return self._compile(
            boundary.trace(step.train, *arguments, donate_argnums=0, out_shardings=self._whole)
        )

    def advance(
        self, batch: Mapping[str, Any], rates: Rates, share: float, step: int, turn: int, is_last: bool
    ) -> Array:
        """Starts one batch without waiting. Gives [its share of the loss, the gradient's norm]."""
        executable, controls = self.prepare(batch), self._controls(rates, share, step, turn, is_last)
        self._state, figures = boundary.call(executable, self._state, self._fixed, batch, controls)
        result: Array = figures
        return result

    def validate(self, batch: Mapping[str, Any], rows: int) -> Arrays:
        def compile_step(*likes: Any) -> Any:
            validate = partial(self._step.validate, rows)
            return self._compile(boundary.trace(validate, *likes, out_shardings=self._whole))

        executable = self._executable(f"validate {rows}", compile_step, batch)
        counts = boundary.call(executable, self._state, self._fixed, batch)
        return {name: np.asarray(count).astype(np.float64) for name, count in counts.items()}

    def _executable(self, purpose: str, make: Callable[..., Any], batch: Mapping[str, Any]) -> Any:
        if (key := (purpose, _rows(batch))) not in self._executables:
            rows = self._abstract(dict(batch), self.mesh.sharding(_rows(batch)))
            self._executables[key] = make(*self._abstract((self._state, self._fixed)), rows)
        return self._executables[key]

    def _controls(self, rates: Rates, share: float, step: int, turn: int, is_last: bool) -> Controls:
        counter = np.array([*divmod(self._step.recipe.seed, 1 << 32), step, turn], np.uint32)
        each = np.full(len(self._step.recipe.optimizer.groups) + 1, rates, self._float)
        return Controls(each, np.array(share, self._float), np.array(is_last), counter)

    def _abstract(self, tree: Any, sharding: NamedSharding | None = None) -> Any:
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding or self._whole), tree
        )


def _rows(batch: Mapping[str, Any]) -> int:
    return int(next(iter(batch.values())).shape[0])


def trained_weights(checkpoint: Arrays, like: Arrays) -> Arrays:
    """What a checkpoint would be published with, in the dtypes of the model's own weights."""
    found = {name: checkpoint.get(_AVERAGE + name, checkpoint[name]) for name in like}
    return {name: array.astype(like[name].dtype, copy=False) for name, array in found.items()}


def _names(state: State) -> tuple[Any, ...]:
    """What a checkpoint keeps of the state, with its name there in place of each array."""
    optimizer = jax.tree.map_with_path(
        lambda path, _: OPTIMIZER + jax.tree_util.keystr(path, simple=True, separator="/"), state.optimizer
    )
    scaling = {name: f"{OPTIMIZER}loss_scale/{name}" for name in state.scaling}
    return (
        {name: name for name in state.parameters},
        {name: name for name in state.buffers},
        optimizer,
        scaling,
        {name: _AVERAGE + name for name in state.average},
    )


def _flat(state: State) -> dict[str, Any]:
    return dict(zip(jax.tree.leaves(_names(state)), jax.tree.leaves(state[:-1]), strict=True))
