"""The parts of a server that its routes and the kinds of job share."""

from tapwise_export.compiling.devices import CPU, Device
from tapwise_export.compiling.targets import Target
from tapwise_server.jobs import engine
from tapwise_server.jobs.board import Board
from tapwise_server.settings import Settings
from tapwise_server.store.bundles import Bundles
from tapwise_server.store.checkpoints import Checkpoints
from tapwise_server.store.datasets import Datasets
from tapwise_server.store.executables import Executables
from tapwise_server.store.store import Store
from tapwise_server.store.tokens import Tokens


class Services:
    def __init__(self, settings: Settings, device: Device = CPU) -> None:
        self.settings, self.device = settings, device
        self.store = Store(settings)
        self.store.prepare()
        engine.migrate(self.store.database)
        self.bundles, self.executables = Bundles(self.store), Executables(self.store)
        self.datasets, self.checkpoints = Datasets(self.store), Checkpoints(self.store)
        self.tokens = Tokens(self.store.database)
        self.board = Board(self.store.database)

    @property
    def target(self) -> Target:
        return self.device.target

    def precision_for(self, target: Target) -> str:
        """Reduced precision was chosen for the server's own platform, and for no other."""
        return self.settings.precision if target.platform == self.target.platform else "full"

    def collect(self) -> dict[str, int]:
        """Remove whatever no version needs."""
        executables = self.executables.forget_unused()
        self.checkpoints.forget_unused()
        freed = self.store.files.collect()
        self.store.scratch.sweep()
        return {"executables": executables, **freed._asdict()}
