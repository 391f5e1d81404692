import os

import pytest
import torch

from tests.support.sanitizer import sanitized


@pytest.fixture(autouse=True, scope="session")
def gpu():
    if torch.cuda.is_available():
        return
    reason = (
        "There is no GPU. scripts/test runs these tests on a mock, which needs gcc and a build of "
        "PyTorch for CUDA 13."
    )
    (pytest.fail if os.environ.get("GIGATRAIN_NEED_CUDA") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def without_races(gpu):
    """Every test here runs under the stream sanitizer."""
    with sanitized() as sanitizer:
        yield sanitizer
    assert not sanitizer.races, f"{len(sanitizer.races)} races. The first:\n{sanitizer.races[0]}"
