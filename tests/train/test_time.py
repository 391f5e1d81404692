"""The time of a run: its estimate, the time left, and the schedule that train.hours shortens."""

import itertools
import json
import logging
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gigatrain.commands.estimate import timing
from gigatrain.commands.estimate.gpu_specs import gpu_named
from gigatrain.commands.fit import fit_run
from gigatrain.config.files import load_config
from gigatrain.config.schema import Train
from gigatrain.distributed.job import Job
from gigatrain.report.epochs import still_improving
from gigatrain.store import checkpoint
from gigatrain.train import pace, trainer, updates
from gigatrain.train.schedule import Schedule

BARE = "task: classification\ndata: {table: cohort.csv, augment: false}\nmodel: small.py:pooled\n"
HOUR = 3600


class Interrupted(Exception):
    pass


@pytest.fixture
def clock(cohort, monkeypatch):
    """A clock on which each step takes a minute and all else no time. It notes the steps' rates."""
    Path("bare.yaml").write_text(BARE)
    state, step = SimpleNamespace(now=0, rates=[], stop_at=None, said=[]), updates.Updater.step

    def timed(self, factor, batches):
        if len(state.rates) == state.stop_at:
            raise Interrupted
        state.now += 60
        state.rates.append(factor)
        step(self, factor, batches)

    monkeypatch.setattr(updates.Updater, "step", timed)
    monkeypatch.setattr(pace, "seconds_running", lambda: state.now)
    monkeypatch.setattr("gigatrain.distributed.stopping.seconds_running", lambda: 0)
    monkeypatch.setattr(pace.log, "info", lambda text, *args: state.said.append(text % args))
    for module in (pace, trainer):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: state.now))
    return state


def position(run):
    return checkpoint.unpack(checkpoint.read(Path(run)))[1]


def test_hours_shorten_the_schedule_and_the_run_stores_that(cohort, clock):
    cohort("fit bare.yaml train.hours=1")
    assert 0.85 * HOUR < clock.now <= HOUR
    assert max(clock.rates) > 0.95 and clock.rates[-1] < 0.01
    stored = position("runs/bare")
    assert stored.shortening.epochs == 30 and len(stored.history) == np.ceil(stored.shortening.end)
    assert "train.hours shortened the run" in Path("runs/bare/report.html").read_text()
    steps = len(clock.rates)
    for line in ("train.hours=9", ""):
        cohort(f"fit bare.yaml {line}")
    assert len(clock.rates) == steps
    cohort(f"fit bare.yaml train.epochs={len(stored.history) + 1}")
    assert len(clock.rates) > steps and not position("runs/bare").shortening


def test_a_shortened_run_resumes_on_its_schedule(cohort, clock):
    cohort("fit bare.yaml train.hours=1 output=calm")
    calm, clock.rates, clock.now, clock.stop_at = clock.rates, [], 0, 27
    with pytest.raises(Interrupted):
        fit_run(
            load_config(Path("bare.yaml"), ["train.hours=1", "train.checkpoint_minutes=0"]), Job()
        )
    clock.now, clock.stop_at = 0, None
    cohort("fit bare.yaml train.hours=1")
    assert clock.rates == calm
    assert position("runs/bare").history == position("calm").history


def test_folds_share_the_hours(cohort, clock):
    cohort("fit bare.yaml train.hours=1.5 data.folds=3 data.fold=all")
    ends = [position(f"runs/bare/fold{n}").shortening.end for n in range(3)]
    assert 0.8 < clock.now / (1.5 * HOUR) <= 1 and max(ends) < 1.3 * min(ends)
    falls = [a for a, b in itertools.pairwise([*clock.rates, 1]) if a < b and a < 0.02]
    assert len(falls) >= 3


def test_given_epochs_are_all_trained_and_their_time_is_announced(cohort, clock):
    folds = "data.folds=2 data.fold=all data.val_fraction=0"
    cohort(f"fit bare.yaml train.hours=0.2 train.epochs=2 {folds}")
    assert not position("runs/bare/fold0").shortening
    (line,) = (line for line in clock.said if line.startswith("The whole run, with 2 folds"))
    # 48 steps, and a quarter of a step to score each of the 24 cases.
    assert len(clock.rates) == 48 and "about 54 min" in line
    assert "train.hours will stop it" in line


def test_a_new_end_leaves_the_rate_where_it_was():
    schedule = Schedule(Train(epochs=30, schedule="cosine", warmup=3), checkpoint.Position())
    for now, end in ((5, 12), (7, 9), (8, 20)):
        before = schedule.factor(now, now + 0.1)
        schedule.end_at(now, end)
        assert schedule.factor(now, now + 0.1) == pytest.approx(before)
        assert schedule.factor(end, end) == pytest.approx(0)


def test_the_time_left_counts_a_frozen_backbone_once(monkeypatch):
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: 0))
    own = pace.Pace(None, has_folds=True)
    own.begin_fold(to_come=4)
    own.prepared(pace.Workload(training=80, validation=0, heatmaps=0, unseen=20, scored=0))
    own.pooled(seconds=1 / pace.TRAINING_WORK, pixels=80)  # an epoch takes a second
    # A pixel takes 10 s in the backbone: 60 of this fold's and 20 of the others' are left.
    assert own.while_encoding(80, 0, 10, False)(200, 20) == pytest.approx(600 + 200 + 5 * 10)
    own.encoded(800, 80)
    own.stepped(0.5, 40)
    assert own.while_training(lambda: (0.5, 10), False)(1, 1) == pytest.approx(200 + 49.5)


def improving(scores):
    history = [{"epoch": n + 1, "val_loss": 1, "val_auc": s} for n, s in enumerate(scores)]
    return still_improving(SimpleNamespace(selection_score=lambda row: row["val_auc"]), history)


def test_a_rise_is_told_from_noise():
    noise = np.random.default_rng(0).normal(0, 0.01, (300, 20))
    assert np.mean([improving(0.9 + own) for own in noise]) < 0.03
    assert np.mean([improving(np.linspace(0.5, 0.9, 20) + own) for own in noise]) > 0.9
    assert not improving(np.linspace(0.93, 0.935, 20))  # too little to matter
    assert not improving([0.5, 0.7, 0.9]) and not improving([1] * 9)
    assert not improving([np.nan] * 9) and not improving(range(1, 9))


def test_a_run_that_was_still_improving_says_so(cohort, monkeypatch):
    monkeypatch.setattr("gigatrain.train.summary.still_improving", lambda *_: True)
    said = []
    monkeypatch.setattr(logging.getLogger("gigatrain"), "warning", lambda *a: said.append(a[-1]))
    cohort("fit cohort.yaml")
    assert "still improving" in said[-1]
    assert "still improving" in Path("runs/cohort/report.html").read_text()


@pytest.fixture
def estimate(cohort, monkeypatch):
    monkeypatch.setattr(timing, "BANDWIDTH_EFFICIENCY", 1e-8)  # outweighs the launches
    Path("bare.yaml").write_text(BARE.replace("small.py:pooled", "tiny"))
    return lambda line: json.loads(cohort(f"estimate-memory bare.yaml --card t4 --json {line}"))


def test_the_total_counts_epochs_batches_and_folds(estimate):
    line = "data.val_fraction=0 train.epochs=3"
    single, batched = estimate(line), estimate(f"{line} train.batch_size=4")
    assert single["total_seconds"] == pytest.approx(3 * 24 * single["step_seconds"])
    assert batched["total_seconds"] == pytest.approx(3 * 6 * batched["step_seconds"])
    folds = estimate(f"{line} data.folds=2 data.fold=all")
    assert folds["total_seconds"] == pytest.approx((2 * 3 * 12 + 24 / 4) * single["step_seconds"])
    assert estimate("train.hours=0.001")["total_seconds"] == pytest.approx(3.6)


def test_the_total_counts_frozen_features_once(estimate, monkeypatch):
    def by_kind(gpu, dtype, calls):
        encodings = sum(call.cached for call, _ in calls)
        return timing.StepTime(timing.CallsTime(100 * encodings), timing.CallsTime(1e-3))

    monkeypatch.setattr(timing, "on_gpu", by_kind)
    line = "model.tune=none data.val_fraction=0 train.batch_size=4 data.folds=3 data.fold=all"
    assert estimate(line)["total_seconds"] == pytest.approx(24 * 100, 1e-3)


def test_a_driver_names_a_known_gpu():
    for name, known in {
        "NVIDIA GeForce RTX 4090": "rtx4090",
        "NVIDIA GeForce RTX 4090 Laptop GPU": None,
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA H100 PCIe": "h100-pcie",
        "NVIDIA A100-SXM4-80GB": "a100-80gb",
        "NVIDIA RTX A6000": "a6000",
        "NVIDIA RTX A4000": None,
        "Tesla T4": "t4",
    }.items():
        assert getattr(gpu_named(name), "name", None) == known


def test_init_says_how_long_the_run_takes(run):
    assert "The whole run, with 30 epochs, takes about" in run("init slides.csv model.name=tiny")
