"""The runs that earlier releases wrote. See tests/stored/README.md."""

import shutil
from pathlib import Path

import numpy as np
import yaml

import gigatrain
from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.store import checkpoint
from gigatrain.store.resuming import Resumed
from gigatrain.train.opening import open_study

STORED = Path(__file__).parents[1] / "stored"
PLANS = {
    f"{path.parent.name}/{name}": plan
    for path in sorted(STORED.glob("*/runs.yaml"))
    for name, plan in yaml.safe_load(path.read_text()).items()
}


def copy_stored(name):
    """Copy the project of a run in `PLANS` into the `run` fixture's folder, and return the run."""
    shutil.copytree((STORED / name).parent, ".", dirs_exist_ok=True)
    if name == "format1/segmentation":
        for i in range(6):
            np.save(f"{i}.tiff.npy", (gigatrain.open(f"{i}.tiff")[0] < 200).astype(np.uint8))
    return Path(Path(name).name)


def _resumed(line):
    path, *overrides = line.split()
    config = load_config(Path(path), overrides)
    return config, Resumed(config.output, checkpoint.read(config.output).notes)


def resumed_spec(line):
    """The spec with which `fit {line}` would resume its run. Raises if that would refuse it."""
    config, resumed = _resumed(line)
    return resumed.spec(config)


def resumed_study(line):
    """The same for the study, so the cases are checked too."""
    config, resumed = _resumed(line)
    return open_study(config, Job(), resumed=resumed)
