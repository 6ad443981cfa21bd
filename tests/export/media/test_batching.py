import threading
from types import SimpleNamespace

import pytest

from tapwise_export.media import batching
from tapwise_export.media.batching import Stages, outcomes


def doubling(read=lambda n: n, weight=1, **others):
    defaults = {"compute_all": lambda items, reads: [2 * n for n in reads], "key": lambda item, n: n % 2}
    stages = {"rows": 4, "weigh": lambda n: weight, **defaults, **others}
    return Stages(read, lambda item, n, within: 2 * n, lambda item, n: n + 1, **stages)


@pytest.mark.parametrize(
    ("weight", "seconds", "stays"),
    [
        pytest.param(1, [1e-4], True, id="light and quick"),
        pytest.param(1 << 24, [1e-4], False, id="heavy"),
        pytest.param(1, [0.005], False, id="a slow store"),
        pytest.param(1, [5e-4, 5e-4, 0.02], True, id="a busy machine"),
        pytest.param(1, [5e-4, 5e-4, 1], False, id="some very slow"),
    ],
)
def test_only_light_and_quick_items_are_read_on_the_callers_thread(monkeypatch, weight, seconds, stays):
    threads, passed = {}, []
    monkeypatch.setattr(batching, "time", SimpleNamespace(perf_counter=lambda: sum(passed)))

    def read(n):
        threads[n] = threading.current_thread()
        passed.append(seconds[n % len(seconds)])
        return n

    assert dict(outcomes(range(50), doubling(read, weight))) == {n: 2 * n + 1 for n in range(50)}
    assert (threads[49] is threading.current_thread()) == stays


def test_files_are_read_while_a_batch_runs():
    later_read = threading.Event()

    def read(n):
        if n == 7:  # the last of the second batch
            later_read.set()
        return n

    def compute_all(items, reads):
        assert later_read.wait(30)
        return [2 * n for n in reads]

    assert len(dict(outcomes(range(40), doubling(read, compute_all=compute_all, key=lambda *_: 0)))) == 40


@pytest.mark.parametrize("weight", [1, 1 << 24])
def test_each_item_has_one_outcome_and_the_model_one_call_at_a_time(weight):
    model = threading.Lock()

    def in_the_model(result):
        assert model.acquire(blocking=False)
        threading.Event().wait(0.002)
        model.release()
        return result

    stages = Stages(
        read=lambda n: n + 0 // (n % 11),
        compute=lambda item, n, within: in_the_model(2 * n + 0 // (n != 20)),
        write=lambda item, n: n + 0 // (n != 60),
        weigh=lambda n: weight,
        rows=4,
        key=lambda item, n: None if n % 7 == 0 else n % 3,
        compute_all=lambda items, reads: in_the_model(None if 20 in reads else [2 * n for n in reads]),
    )
    found = sorted((n, type(y) if isinstance(y, Exception) else y) for n, y in outcomes(range(70), stages))
    assert found == [(n, ZeroDivisionError if n % 11 == 0 or n in (20, 30) else 2 * n) for n in range(70)]
