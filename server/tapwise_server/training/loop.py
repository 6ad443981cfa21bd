"""From the first step, or a checkpoint, to the weights that a job ends with."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from tapwise_export.format.storage import Arrays
from tapwise_lowering.errors import TapwiseError
from tapwise_server.datasets import batches
from tapwise_server.datasets.batches import BatchInfo
from tapwise_server.datasets.feed import Reader
from tapwise_server.training import metrics, optimizers
from tapwise_server.training.early_stopping import Plateau, gain
from tapwise_server.training.plan import Plan
from tapwise_server.training.trainer import Trainer, trained_weights

CHECKPOINT_SECONDS = 60
REPORT_SECONDS = 1

Notes = dict[str, Any]
"""A checkpoint's step, loss and validation. Its step and seed are all of its random state and its place."""


class DivergedError(TapwiseError):
    """The loss, a gradient or a weight is no longer a number."""


class CheckpointManager(Protocol):
    """A job's two checkpoints: `last` and `best`."""

    def notes(self, role: str) -> Notes | None: ...

    def load(self, role: str) -> Arrays: ...

    def save(self, tensors: Arrays, notes: Notes, roles: list[str]) -> None: ...


class Trained(NamedTuple):
    weights: Arrays
    notes: Notes


class Loop:
    """Every host of a job runs it. Only the first one saves checkpoints."""

    def __init__(
        self,
        plan: Plan,
        trainer: Trainer,
        readers: list[Reader],
        checkpoints: CheckpointManager,
        tell: Callable[[Notes], None],
    ) -> None:
        """`readers` are of the training rows and any validation rows. `tell` gets the job's progress."""
        self._plan, self._trainer, self._readers = plan, trainer, readers
        self._checkpoints, self._tell = checkpoints, tell
        last = checkpoints.notes("last") or {}
        self._best = checkpoints.notes("best")
        self._step: int = last.get("step", 0)
        self._saved_step = self._first_step = self._step
        self._loss: float | None = last.get("loss")
        self._plateau = Plateau(**last.get("plateau", {}))
        self.baseline: dict[str, float] | None = last.get("baseline")
        """The validation before the first step."""
        self._running: deque[tuple[BatchInfo, Array]] = deque()
        self._partial, self._rows, self._told_rows = 0.0, 0, 0
        self._untold: list[float] = []
        self._saving: Future[None] | None = None
        self._started = self._saved_at = self._told_at = time.monotonic()

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self._step

    @property
    def _is_over(self) -> bool:
        rule = self._plan.recipe.early_stop
        return self._step == self._plan.steps or (rule is not None and self._plateau.length >= rule.patience)

    def run(self, weights: Arrays) -> None:
        plan, trainer = self._plan, self._trainer
        trainer.load(weights, self._checkpoints.load("last") if self._step else None)
        for rows in () if self._is_over else plan.batch_sizes:
            self._tell({"step": self._step, "total": plan.steps, "stage": f"compiling for batches of {rows}"})
            trainer.prepare(plan.parts.training.batch(rows))
        trainer.mesh.wait_for_hosts()  # none may still be reading the checkpoint when the next is saved
        if self._step == 0 and plan.parts.validation:
            self.baseline = self._validate()
            self._report(self.baseline)
        if not self._is_over:
            self._train()
        trainer.mesh.wait_for_hosts()

    def trained(self, like: Arrays) -> Trained:
        """After `run`, on the first host: the checkpoint that the recipe keeps."""
        role = self._plan.recipe.keep
        tensors = self._checkpoints.load(role) if role == "best" else self._trainer.checkpoint()
        return Trained(trained_weights(tensors, like), self._checkpoints.notes(role) or {})

    def _train(self) -> None:
        plan, recipe, trainer, mesh = self._plan, self._plan.recipe, self._trainer, self._trainer.mesh
        self._started = self._saved_at = self._told_at = time.monotonic()
        steps = range(self._step, plan.steps)
        stream = batches.for_training(plan.parts.training, self._readers[0], recipe, steps, mesh.own_rows)
        with ThreadPoolExecutor(1, "tapwise-checkpoint") as saver:
            for info, own in stream:
                batch, rates = (
                    mesh.batch(own, len(info.rows)),
                    optimizers.rates(recipe, info.step, plan.steps),
                )
                figures = trainer.advance(batch, rates, info.share, info.step, info.number, info.is_last)
                self._running.append((info, figures))
                self._collect(leaving=1)  # the device has its next batch while the host reads this result
                if info.is_last:
                    self._after(info.step + 1, saver)
                if self._is_over:
                    break
            self._finish_saving()

    def _after(self, step: int, saver: ThreadPoolExecutor) -> None:
        plan, every, now = self._plan, self._plan.recipe.checkpoint_every, time.monotonic()
        is_end = step == plan.steps
        validates = plan.parts.validation is not None and (is_end or step % plan.validate_every == 0)
        is_due = step % every == 0 if every else now - self._saved_at > CHECKPOINT_SECONDS
        saves = self._trainer.mesh.is_first_host
        if not (is_end or validates or (saves and is_due)):
            if self._untold and (now - self._told_at > REPORT_SECONDS or self._step == self._first_step + 1):
                self._report()
            return
        self._collect(leaving=0)
        measured = self._validate() if validates else None
        if measured and (rule := plan.recipe.early_stop):
            self._plateau = self._plateau.after(measured, plan.recipe.metric, rule)
        is_best = measured is not None and plan.recipe.keep == "best" and self._improves(measured)
        if saves and (is_due or is_best or self._is_over):
            self._save(saver, measured, is_best)
        self._report(measured)

    def _collect(self, leaving: int) -> None:
        while len(self._running) > leaving:
            info, figures = self._running.popleft()
            loss, norm = np.asarray(figures).tolist()
            if not math.isfinite(loss + norm):
                what = f"the gradient is {norm}" if math.isfinite(loss) else f"the loss is {loss}"
                raise self._diverged(f"{what} at step {info.step + 1}, on rows {info.rows[:8].tolist()}")
            self._partial, self._rows = self._partial + loss, self._rows + len(info.rows)
            if info.is_last:
                self._untold.append(self._partial)
                self._step, self._loss, self._partial = info.step + 1, self._partial, 0.0

    def _diverged(self, what: str) -> DivergedError:
        if self._untold:
            self._report()
        self._finish_saving()
        if not self._trainer.mesh.is_first_host:  # that one ends the job, once it has saved its checkpoint
            self._trainer.mesh.wait_for_hosts()
        kept = (
            f"The checkpoint of step {self._saved_step} is kept"
            if self._saved_step
            else "No checkpoint was due"
        )
        return DivergedError(
            f"{what.replace('nan', 'NaN')}. {kept}, and nothing is published. "
            "Try a lower optimizer.lr or a clip_norm, and check the data for NaN."
        )

    def _validate(self) -> dict[str, float]:
        plan, mesh, sums = self._plan, self._trainer.mesh, dict[str, Any]()
        assert plan.parts.validation is not None
        stream = batches.for_validation(
            plan.parts.validation, self._readers[1], plan.validation_batch, plan.filled_to
        )
        for whole, rows in stream:
            size = len(next(iter(whole.values())))
            batch = mesh.batch({name: array[mesh.own_rows(size)] for name, array in whole.items()}, size)
            for name, count in self._trainer.validate(batch, rows).items():
                sums[name] = sums.get(name, 0) + count
        if not all(np.isfinite(total).all() for total in sums.values()):
            raise self._diverged(f"the validation loss is {sums['loss']} at step {self._step}")
        measured = metrics.figures(sums)
        return dict(zip(measured, mesh.from_first_host([*measured.values()]), strict=True))

    def _improves(self, measured: dict[str, float]) -> bool:
        return self._best is None or gain(self._plan.recipe.metric, measured, self._best["validation"]) > 0

    def _save(self, saver: ThreadPoolExecutor, measured: dict[str, float] | None, is_best: bool) -> None:
        self._finish_saving()
        tensors, plan = self._trainer.checkpoint(), self._plan
        if broken := next((name for name in plan.step.learned if not np.isfinite(tensors[name]).all()), None):
            raise self._diverged(f"the weight {broken!r} is NaN or infinite after step {self._step}")
        epoch, place = divmod(self._step, plan.steps_an_epoch)
        notes = {"step": self._step, "loss": self._loss, "validation": measured}
        notes |= {"seed": plan.recipe.seed, "epoch": epoch, "steps_into_epoch": place}
        notes |= {"baseline": self.baseline, "plateau": asdict(self._plateau)}
        self._best = notes if is_best else self._best
        self._saving = saver.submit(self._checkpoints.save, tensors, notes, ["last", *["best"] * is_best])
        self._saved_step, self._saved_at = self._step, time.monotonic()

    def _finish_saving(self) -> None:
        if self._saving is not None:
            self._saving.result()

    def _report(self, measured: dict[str, float] | None = None) -> None:
        plan, step, now = self._plan, self._step, time.monotonic()
        progress: Notes = {"step": step, "total": plan.steps, "stage": "training"}
        if self._untold:
            *group_rates, rate = optimizers.rates(plan.recipe, step - 1, plan.steps)
            progress |= {"group_lrs": group_rates} if group_rates else {}
            progress |= {
                "loss": self._loss,
                "losses": self._untold,
                "lr": rate,
                "epoch": step / plan.steps_an_epoch,
                "samples_per_second": (self._rows - self._told_rows) / max(now - self._told_at, 1e-9),
                "seconds_left": (now - self._started) / (step - self._first_step) * (plan.steps - step),
            }
        self._tell(progress | ({"validation": measured} if measured else {}))
        self._untold, self._told_rows, self._told_at = [], self._rows, now
