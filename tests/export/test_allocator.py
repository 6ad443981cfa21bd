import gc
import sys
from contextlib import ExitStack

import pytest

from tapwise_export.allocator import collecting_rarely


def settings():
    return gc.get_threshold()[0], round(sys.getswitchinterval(), 4)


@pytest.fixture(autouse=True)
def usual():
    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(700)
    sys.setswitchinterval(0.005)
    yield
    gc.set_threshold(*thresholds)
    sys.setswitchinterval(interval)


def test_the_settings_come_back_when_the_last_of_two_overlapping_blocks_ends():
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(collecting_rarely())
        second.enter_context(collecting_rarely())
        first.close()
        assert settings() == (50_000, 0.0001)
    assert settings() == (700, 0.005)


@pytest.mark.parametrize("later_blocks", [0, 1])
def test_what_a_server_sets_during_a_compile_stays(later_blocks):
    with collecting_rarely():
        gc.set_threshold(9_000)
        sys.setswitchinterval(0.001)
        for _ in range(later_blocks):
            with collecting_rarely():
                assert settings() == (50_000, 0.0001)
    assert settings() == (9_000, 0.001)
