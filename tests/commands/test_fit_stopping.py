"""A `fit` that is stopped leaves a checkpoint from which it goes on alike."""

import signal
import time
from pathlib import Path

import pytest
from torch.testing import assert_close

from gigatrain.store import checkpoint
from tests.support.processes import GIGATRAIN, ranks_once_training, started
from tests.support.project import STEADY

LONG = "fit run.yaml model.name=nets.py:Net model.batchnorm=train train.images_per_step=2 memory.tile=64"
LONG += f" {STEADY}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "flags"), [(signal.SIGINT, ""), (signal.SIGUSR1, "--devices-per-image 2")]
)
def test_a_signal_leaves_a_checkpoint_between_two_steps(number, flags, run):
    with started([*GIGATRAIN, *f"{LONG} train.epochs=999 {flags}".split()]) as (process,):
        ranks_once_training([process])
        time.sleep(0.3)
        process.send_signal(number)
        assert f"Stopped by {number.name}" in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    epochs = len(checkpoint.read(Path("runs/run"))[0]["history"]) + 1
    run(f"{LONG} train.epochs={epochs}")
    run(f"{LONG} train.epochs={epochs} output=calm")
    stopped, calm = (checkpoint.read(Path(name))[1] for name in ("runs/run", "calm"))
    # Several ranks round otherwise, and AdamW magnifies that in the bias before the BatchNorm.
    keys = ["network.head.weight", "network.stem.1.running_var"] if flags else calm
    assert_close(
        *([state[key] for key in keys] for state in (stopped, calm)),
        rtol=1e-4 * bool(flags),
        atol=0,
    )


@pytest.mark.slow
def test_a_time_limit_stops_cleanly(run):
    with started([*GIGATRAIN, *f"{LONG} train.epochs=999 train.hours=0.003".split()]) as (process,):
        assert "Stopped by train.hours" in process.communicate(timeout=200)[1]
    assert process.returncode == 0 and checkpoint.read(Path("runs/run"))
