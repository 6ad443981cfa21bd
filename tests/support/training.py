"""A training job in this process, with no pool, and the datasets for it."""

from contextlib import ExitStack

import jax
import numpy as np
import safetensors.numpy

from tapwise_export.compiler.steps import StepCompiler
from tapwise_export.format.validation import validate
from tapwise_export.hardware import devices
from tapwise_server.datasets import contents
from tapwise_server.training import plan
from tapwise_server.training.loop import Loop
from tapwise_server.training.recipe import Recipe
from tapwise_server.training.trainer import Trainer
from tests.support.archives import zip_of


def tensors(**columns):
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in columns.items()})


class Memory:
    """Keeps checkpoints, and each that it was ever given."""

    def __init__(self):
        self.kept, self.history = {}, []

    def notes(self, role):
        return self.kept[role][1] if role in self.kept else None

    def load(self, role):
        return self.kept[role][0]

    def save(self, arrays, notes, roles):
        self.kept |= dict.fromkeys(roles, (arrays, notes))
        self.history.append((arrays, notes))


class Job:
    def __init__(self, folder, bundle, data, **fields):
        self.bundle, self.folder, self.path = bundle, folder, folder / "dataset"
        self.path.write_bytes(zip_of(data) if isinstance(data, dict) else data)
        fields = {"model": "m", "dataset": "d", "shuffle": False, **fields}
        fields = fields if "epochs" in fields else {"steps": 1, **fields}
        recipe = validate(Recipe, fields)
        subject = bundle if isinstance(bundle, plan.Subject) else plan.Subject.of(bundle)
        self.plan = plan.make(recipe, subject, contents.of(self.path, 10_000, 1 << 30))
        self.checkpoints, self.events, self.trainer = Memory(), [], None

    def opened(self, held, part):
        return held.enter_context(part.feed.opened(self.path, self.folder))

    def run(self, handles=None):
        compiler = StepCompiler(devices.CPU)
        self.trainer = self.trainer or Trainer(self.plan.step, handles or jax.devices()[:1], compiler)
        with ExitStack() as held:
            readers = [
                self.opened(held, p) for p in (self.plan.parts.training, self.plan.parts.validation) if p
            ]
            self.loop = Loop(self.plan, self.trainer, readers, self.checkpoints, self.events.append)
            self.loop.run(self.bundle.weights)
            return self.loop.trained(self.bundle.weights)

    @property
    def losses(self):
        return [loss for event in self.events for loss in event.get("losses", ())]
