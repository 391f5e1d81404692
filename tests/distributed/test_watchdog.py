"""When one rank dies or fails, all end, the cause is named, and the checkpoint is kept."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from gigatrain.store import checkpoint
from tests.support.processes import (
    GIGATRAIN,
    on_ranks,
    ranks_once_training,
    started,
    two_nodes,
)

pytestmark = pytest.mark.slow

ENDLESS = "fit run.yaml train.epochs=100000 train.images_per_step=2 train.checkpoint_minutes=0"


def assert_ended(launchers, ranks, cause):
    errors = [launcher.communicate(timeout=60)[1] for launcher in launchers]
    assert all(launcher.returncode for launcher in launchers) and cause in errors[0], errors
    assert not psutil.wait_procs(ranks, timeout=5)[1]
    assert checkpoint.read(Path("runs/run"))[0]["history"]
    return errors[0]


def test_a_killed_rank_on_another_node_ends_the_job(run):
    with two_nodes(ENDLESS) as nodes:
        ranks = ranks_once_training(nodes)
        ranks[1].send_signal(signal.SIGKILL)
        assert_ended(nodes, ranks, "Rank 1 has stopped answering")


def test_a_killed_rank_ends_the_job(run):
    with started([*GIGATRAIN, *ENDLESS.split(), "--devices", "2"]) as launchers:
        ranks = ranks_once_training(launchers)
        assert "Another fit is running" in run(ENDLESS, fails=True)
        next(rank for rank in ranks if rank.environ()["RANK"] == "0").kill()
        assert_ended(launchers, ranks, "Rank 0 was killed by SIGKILL")


@pytest.mark.parametrize("per_image", [1, 2])
def test_a_slide_that_becomes_unreadable_ends_the_job(per_image, run):
    def damage(ranks):
        while not Path("runs/run/metrics.csv").exists() and all(r.is_alive() for r in ranks):
            time.sleep(0.1)
        os.truncate("3.tiff", 600)

    line = f"{ENDLESS} --devices 2 --devices-per-image {per_image} memory.tile=128"
    statuses, _, error = on_ranks(2, line, damage, fails=True)
    assert statuses == [1, 1] and "3.tiff is damaged" in error, error
    assert error.count("Error:") == 1 and "Traceback" not in error
    assert checkpoint.read(Path("runs/run"))[0]["history"]
