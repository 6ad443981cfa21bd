"""The database and the files of one installation, opened from its settings."""

from tapwise_export.format.storage import private_folder
from tapwise_server.settings import Settings
from tapwise_server.store.backends import open_backend
from tapwise_server.store.database import Database
from tapwise_server.store.files import Files
from tapwise_server.store.registry import Registry
from tapwise_server.store.scores import Scores
from tapwise_server.store.scratch import Scratch


class Store:
    def __init__(self, settings: Settings) -> None:
        self.data_dir = data_dir = private_folder(settings.data_dir)
        self.database = Database(settings.database_url, data_dir)
        self.files = Files(self.database, open_backend(settings.store_url, data_dir))
        self.registry = Registry(self.database)
        self.scores = Scores(self.database)
        self.scratch = Scratch(data_dir / "scratch")

    def prepare(self) -> None:
        """For the start of a server or a worker."""
        self.database.migrate()
        self.scratch.sweep()
