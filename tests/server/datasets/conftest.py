import pytest

from tests.support.datasets import batches_of
from tests.support.training import Job


@pytest.fixture
def read(tmp_path):
    return lambda subject, data, **fields: list(batches_of(Job(tmp_path, subject, data, **fields)))
