"""When a job that Python holds to one core asks for more processes."""

import pytest

from tapwise_server.jobs import spare_cores
from tapwise_server.jobs.spare_cores import Usage

MIB, PLENTY = 1 << 20, 1 << 40


@pytest.mark.parametrize(
    ("used", "cores", "resident", "available", "expected"),
    [
        pytest.param(Usage(1, 0.8, 1.3), 2, 280 * MIB, PLENTY, 1, id="thumbnails"),
        pytest.param(Usage(1, 1, 1.3), 8, 280 * MIB, PLENTY, 5, id="more cores"),
        pytest.param(Usage(1, 1, 1), 64, 100 * MIB, PLENTY, 7, id="at most seven"),
        pytest.param(Usage(1, 1, 1), 64, 900 * MIB, PLENTY, 2, id="within 2 GiB"),
        pytest.param(Usage(1, 1, 1), 64, 280 * MIB, 600 * MIB, 1, id="within half the free memory"),
        pytest.param(Usage(1, 1, 1), 1, 280 * MIB, PLENTY, 0, id="a worker on each core"),
        pytest.param(Usage(1, 1, 1.9), 2, 280 * MIB, PLENTY, 0, id="the model has the cores"),
        pytest.param(Usage(1, 0.4, 0.5), 64, 280 * MIB, PLENTY, 0, id="throttled"),
        pytest.param(Usage(1, 0, 0), 8, 280 * MIB, PLENTY, 0, id="idle"),
    ],
)
def test_room(used, cores, resident, available, expected):
    assert spare_cores.room(used, cores, resident, available) == expected
