"""A folder with a small data set, and ways to run commands in it."""

import hashlib
import logging
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from gigatrain import cli
from gigatrain.config.files import load_config
from gigatrain.locks import locked
from gigatrain.store.trust import trust
from tests.support import cohorts
from tests.support.project import NETS
from tests.support.slides import noise, write_slide


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, request):
    """Runs a command in a folder with six slides and a config. Returns its stdout, or stderr."""
    if not request.node.get_closest_marker("in_full"):  # these two take most of a small run's time
        monkeypatch.setattr("gigatrain.infer.scores.RESAMPLES", 5)
        monkeypatch.setattr("gigatrain.report.training.draw", lambda chart: None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a factory's folder is added to it
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    log = logging.getLogger("gigatrain")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    for i in range(6):
        picture = np.full((150 + 31 * i, 260 - 17 * i, 3), 242, np.uint8)
        picture[20:110, 30:130] = 80 + 60 * (i % 2) + noise(90, 100, 3, seed=i) // 8
        write_slide(tmp_path / f"{i}.tiff", picture, factors=(1, 2))
    Path("slides.csv").write_text(
        "image,label\n" + "".join(f"{i}.tiff,{'ab'[i % 2]}\n" for i in range(6))
    )
    Path("run.yaml").write_text(
        "task: classification\ndata: slides.csv\nmodel: tiny\ntrain: {epochs: 1}\n"
    )
    Path("nets.py").write_text(NETS)

    def command(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["gigatrain", *line.split()])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        out, err = capsys.readouterr()
        assert bool(ending.value.code) == fails, err
        return err if fails else out

    return command


@pytest.fixture
def cohort(run):
    """As `run`, with cohort.yaml of 12 patients, and outside.csv of 6 others."""
    cohorts.write_cohort("cohort.csv", 12)
    cohorts.write_cohort("outside.csv", 6, first=12)
    Path("small.py").write_text(cohorts.NET)
    Path("cohort.yaml").write_text(cohorts.CONFIG)
    return run


@pytest.fixture
def trained(run, tmp_path_factory, request):
    """Like `run(f"fit {line}")`, for a test that only needs the finished run. Returns its folder.

    Each kind of run is trained once, and then copied. The kind is the line and the folder's files.
    """
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trained"
    shared.mkdir(exist_ok=True)

    def fit(line):
        path, *overrides = line.split()
        config = load_config(Path(path), overrides)
        digest = hashlib.sha256(
            f"{line} {bool(request.node.get_closest_marker('in_full'))}".encode()
        )
        for file in sorted(filter(Path.is_file, Path().rglob("*"))):
            if file.parts[0] not in ("runs", "cache") and "__pycache__" not in file.parts:
                digest.update(os.fsencode(file) + file.read_bytes())
        kept = shared / digest.hexdigest()
        with locked(kept.with_suffix(".lock")):
            if kept.exists():
                shutil.copytree(kept, config.output)
                if config.model.is_factory:
                    trust(config.model)
            else:
                run(f"fit {line}")
                shutil.copytree(config.output, kept)
        return config.output.relative_to(Path.cwd())

    return fit


@pytest.fixture
def untimed_init(monkeypatch):
    """`init` skips its estimate of the run's time, which runs the network."""
    monkeypatch.setattr("gigatrain.commands.init.command.time_of_run", lambda *_: "")
