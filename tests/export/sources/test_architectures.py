"""The sweep: other people's architectures, exported with no option but their dynamic axes."""

from importlib.util import find_spec

import pytest

from tests.support.architectures import ARCHITECTURES, sweep


@pytest.mark.conformance
def test_nearly_all_export_and_none_is_wrong():
    missing = {each.library for each in ARCHITECTURES.values() if not find_spec(each.library.split(".")[0])}
    outcomes = sweep([name for name, each in ARCHITECTURES.items() if each.library not in missing])
    failures = {name: outcome for name, outcome in outcomes.items() if outcome.state != "verified"}
    assert all(outcome.state == "refused" for outcome in failures.values()), failures
    assert len(failures) <= 0.05 * len(ARCHITECTURES), failures
    if missing:
        pytest.skip(f"only {len(outcomes)} ran, without {', '.join(sorted(missing))}: see docs/models.md")
