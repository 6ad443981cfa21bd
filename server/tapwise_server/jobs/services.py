"""What a server needs to check and queue a job: its store, its queue and its device."""

from tapwise_export.hardware.devices import CPU, Device
from tapwise_export.hardware.targets import Target
from tapwise_server.jobs import engine
from tapwise_server.jobs.queue import JobQueue
from tapwise_server.settings import Settings
from tapwise_server.store import checkpoints
from tapwise_server.store.bundles import Bundles
from tapwise_server.store.datasets import Datasets
from tapwise_server.store.executables import Executables
from tapwise_server.store.store import Store
from tapwise_server.store.tokens import Tokens
from tapwise_server.store.uploads import Uploads


class Services:
    def __init__(self, settings: Settings, device: Device = CPU) -> None:
        self.settings, self.device = settings, device
        self.store = Store(settings)
        self.store.prepare()
        self.bundles, self.executables = Bundles(self.store), Executables(self.store)
        self.datasets = Datasets(self.store)
        self.tokens, self.uploads = Tokens(self.store.database), Uploads(self.store)
        self.job_queue = JobQueue(self.store.database)
        if not self.job_queue.newest(1):  # or else DBOS has its tables, and their upgrade can wait a moment
            self.prepare_queue()

    def prepare_queue(self) -> None:
        engine.migrate(self.store.database)

    @property
    def target(self) -> Target:
        return self.device.target

    def precision_for(self, target: Target) -> str:
        """Reduced precision was chosen for the server's own platform, and for no other."""
        return self.settings.precision if target.platform == self.target.platform else "full"

    def collect(self) -> dict[str, int]:
        """Remove whatever no version, dataset or job needs."""
        executables = self.executables.forget_unused()
        checkpoints.forget_unused(self.store)
        uploads = self.uploads.ids()  # before the jobs are read: an upload and its job come together
        self.uploads.release(uploads - {job.request["upload"] for job in self.job_queue.active("export")})
        files, size = self.store.files.collect()
        self.store.scratch.sweep()
        return {"executables": executables, "files": files, "size_bytes": size}
