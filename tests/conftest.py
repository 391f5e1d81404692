import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.fixtures"]

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=3000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# As the command line does. Plans depend on it, and must not depend on which test came first.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # also for the processes that tests start


def pytest_collection_finish():
    """The libraries stay loaded, and searching them for garbage takes a second each time."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GIGATRAIN_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    torch.manual_seed(0)
