"""Fine-tuning from nnU-Net's results folder keeps its preprocessing, and what it knows."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import gigatrain
from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.images.masks.labels import IGNORED
from gigatrain.train.opening import open_study
from gigatrain.train.step import build_step
from tests.support.nnunet import CLASSES, REGIONS, Results, body, save_scan
from tests.support.project import STEADY, rows

SPACING = 1, 1.5, 0.75


def write_study(dataset=CLASSES, **settings):
    """A model, and a table of three scans whose masks are its own predictions."""
    results, lines = Results(Path("model"), dataset, **settings), ["image,mask,split"]
    for number, split in enumerate(("train", "train", "val")):
        values = body((7, 7, 9 + number), seed=number)
        save_scan(Path(f"{number}.nii"), values[0], SPACING)
        mask = results.predict(values, SPACING)[0].astype(np.uint8)
        save_scan(Path(f"mask{number}.nii"), mask, SPACING)
        lines.append(f"{number}.nii,mask{number}.nii,{split}")
    Path("scans.csv").write_text("\n".join(lines))
    labels = "{1: 1, 2: 2, 3: 3}" if dataset is REGIONS else "null"  # a mask may lack one
    Path("tune.yaml").write_text(
        f"task: segmentation\ndata: {{table: scans.csv, labels: {labels}}}\nmodel: {{start_from: model}}\n"
    )
    return results


def first_step(*overrides):
    config, job = load_config(Path("tune.yaml"), overrides), Job(device=torch.device("cpu"))
    return build_step(open_study(config, job), job.session(config.memory, None))


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{"dataset": REGIONS, "channels": ["CT"], "mirror": (0,)}, {"patch": (12, 8), "mirror": (1,)}],
    ids=["regions", "2D"],
)
@pytest.mark.slow
def test_a_run_starts_with_the_folders_masks_and_goes_on(settings, run):
    write_study(**settings)
    line = f"fit tune.yaml {STEADY} train.lr=1e-12 train.epochs="
    run(f"{line}1")
    run(f"{line}2")
    assert len(rows("runs/tune/metrics.csv")) == 2
    before = gigatrain.load("model").predict("2.nii").image[:]
    Path("model").rename("gone")
    assert np.array_equal(gigatrain.load("runs/tune").predict("2.nii").image[:], before)
    run("evaluate runs/tune")
    assert float(rows("runs/tune/evaluation/val/cases.csv")[0]["dice"]) == 1


def test_labels_lie_where_their_voxels_do():
    write_study(transpose=(1, 2, 0), channels=["CT"], spacing=list(np.take(SPACING, (1, 2, 0))))
    values = body((7, 7, 9))[0]
    save_scan(Path("mask0.nii"), (values > 50).astype(np.uint8), SPACING)
    study = open_study(load_config(Path("tune.yaml")), Job())
    sample = pickle.loads(pickle.dumps(study.sample(study.dataset.cases[0])))  # as ranks share it
    seen, labels = sample.source.normalized(3 / 7, 15 / 70)[0], sample.labels[0]
    assert labels.shape == (7, 12, 8) and (labels != IGNORED).sum() == 7 * 7 * 9
    assert np.array_equal(labels == 1, seen > 0.01) and abs(seen[labels == IGNORED]).max() < 1e-6


@pytest.mark.parametrize(
    ("labels", "taken", "mirror"),
    [
        ("{1: Spleen, 2: liver}", [0, 2, 1], (0, 2)),
        ("{1: kidney, 2: spleen, 3: gland}", [0, None, 2, None], ()),
        ("{1: left, 2: right}", [0, 1, 2], ()),
    ],
)
def test_a_class_keeps_its_output_and_new_classes_are_not_mirrored(labels, taken, mirror):
    old = write_study(mirror=(0, 2)).networks[0].decoder.seg_layers
    step = first_step(f"data.labels={labels}")
    for before, now in zip(old, step.network.module.decoder.seg_layers, strict=True):
        same = [[k for k, w in enumerate(before.weight) if w.equal(row)] for row in now.weight]
        assert same == [[] if k is None else [k] for k in taken]
    assert step.study.task.mirror == (step.study.spec.data.augment.flip or ()) == mirror


@pytest.mark.parametrize("key", ["data.spacing=2", "data.intensity=minmax", "data.crop=4"])
def test_the_plans_cannot_be_overridden(key):
    write_study()
    with pytest.raises(Error, match=f"{key.partition('=')[0]}: .* Leave the key out"):
        first_step(key)


def test_fit_imports_no_unknown_class():
    results = write_study()
    results.settings["architecture"]["network_class_name"] = "mine.Network"
    results.save()
    with pytest.raises(Error, match=r"needs mine\.Network.*factory"):
        first_step()
