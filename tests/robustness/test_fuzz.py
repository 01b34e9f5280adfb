"""The short form of the seeded run."""

import pytest

from tests.robustness.fuzz import run


@pytest.mark.parametrize(("kind", "count"), [("calls", 500), ("files", 120)])
@pytest.mark.fuzz
def test_no_abort_hang_or_untyped_error(kind, count):
    outcomes = run(kind, range(count))
    assert "fault" not in outcomes
    assert outcomes.total() == count
    assert count / 5 < outcomes["done"] < count * 4 / 5, "the run should try good input and bad"
