"""When a job that Python holds to one core asks for more processes."""

from types import SimpleNamespace

import psutil
import pytest

from tapwise_server.jobs import spare_cores
from tapwise_server.jobs.spare_cores import Usage

MIB = 1 << 20


@pytest.mark.parametrize(
    ("used", "cores", "expected"),
    [
        pytest.param(Usage(1, 0.8, 1.3), 2, 1, id="thumbnails"),
        pytest.param(Usage(1, 1, 1.3), 8, 5, id="more cores"),
        pytest.param(Usage(1, 1, 1), 64, 7, id="at most seven"),
        pytest.param(Usage(1, 1, 1), 1, 0, id="a worker on each core"),
        pytest.param(Usage(1, 1, 1.9), 2, 0, id="the model has the cores"),
        pytest.param(Usage(1, 0.4, 0.5), 64, 0, id="throttled"),
        pytest.param(Usage(1, 0, 0), 8, 0, id="idle"),
    ],
)
def test_room(used, cores, expected):
    assert spare_cores.room(used, cores) == expected


@pytest.mark.parametrize(
    ("free", "files", "most"),
    [
        pytest.param(64_000, {}, 6, id="within 2 GiB"),
        pytest.param(1300, {}, 2, id="within half the free memory"),
        pytest.param(64_000, {"memory.max": "max", "memory.current": 700 * MIB}, 6, id="no limit"),
        pytest.param(64_000, {"memory.max": 1500 * MIB, "memory.current": 700 * MIB}, 1, id="a container"),
    ],
)
def test_processes_of_300_mib_fit(free, files, most, tmp_path, monkeypatch):
    for name, value in files.items():
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(spare_cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free * MIB))
    assert [spare_cores.fits(count, 300 * MIB) for count in (most, most + 1)] == [True, False]
