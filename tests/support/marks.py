"""Marks for single cases of a parametrized test."""

import pytest


def slow(*values):
    """One case, marked as slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(values, *quick):
    """A case for each of `values`, all marked as slow except those in `quick`."""
    assert set(quick) <= set(values), quick
    return [value if value in quick else slow(value) for value in values]
