"""Which of a test's cases always run, and which run only with --long."""

import os

import pytest

# Multiplies the number of slow cases, for a search that is longer than CI has time for.
DEPTH = int(os.environ.get("LLAMAVISION_FUZZ_DEPTH", "1"))


def seeds(*, quick, slow, first=0):
    """Parameters for a test: so many always run, and so many more in the fuzz tier."""
    numbers = range(first, first + quick + slow * DEPTH)
    return [*numbers[:quick], *(pytest.param(seed, marks=pytest.mark.fuzz) for seed in numbers[quick:])]


def long(value):
    return pytest.param(value, marks=pytest.mark.long)


def mostly_long(values, *, quick):
    """Parameters for a test, of which only those in `quick` run without --long."""
    assert set(quick) <= set(values)
    return [value if value in quick else long(value) for value in values]
