"""The counts and percentiles of a version's last minutes."""

import numpy as np
import pytest

from tapwise_server.serving import traffic


def test_percentiles_are_numpys_and_old_requests_are_forgotten(monkeypatch):
    now = 1000
    monkeypatch.setattr(traffic, "_now", lambda: now)
    versions, seconds = (
        [traffic.Traffic(), traffic.Traffic()],
        np.random.default_rng(0).lognormal(-4, 1, 2000),
    )
    for number, each in enumerate(seconds):
        versions[number % 2].answered(each)
    now += 2
    versions[0].failed()
    total = traffic.total(versions)
    assert [each.requests for each in traffic.history(versions)[-4:]] == [0, 2000, 0, 1]
    expected = np.percentile(seconds, [50, 99], method="inverted_cdf")
    assert [total.p50_seconds, total.p99_seconds] == pytest.approx(expected, rel=0.022)
    now += traffic.INTERVALS
    assert traffic.total(versions) == traffic.Summary(1, 1, None, None)
