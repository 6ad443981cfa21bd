import pytest

from tapwise_server.services import Services
from tapwise_server.settings import Settings


@pytest.fixture
def settings(installation, monkeypatch):
    for name, value in installation.items():
        monkeypatch.setenv(name, value)
    return Settings(port=0, worker=False, max_upload_mb=1)


@pytest.fixture
def services(settings):
    made = Services(settings)
    yield made
    made.store.database.engine.dispose()
