"""A run whose first epoch has not finished."""

import pytest

from gigatrain.errors import Error
from gigatrain.store.run import CONFIG, SPLITS, Run


def test_the_error_says_to_resume_it(tmp_path):
    (tmp_path / CONFIG).touch()
    with pytest.raises(Error, match="not a trained run"):
        Run.open(tmp_path)
    (tmp_path / SPLITS).touch()
    with pytest.raises(Error, match="Run the same fit again"):
        Run.open(tmp_path)
