"""Each task, from a config to files that independent readers agree with."""

import json
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import shapely
import slicerio
import tifffile
import torch
import torch.nn.functional as F
from gigatrain.tasks.classification import Classification
from sklearn.metrics import cohen_kappa_score
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import gigatrain
from gigatrain.data.cases import Case
from gigatrain.models.unet import unet
from gigatrain.tasks import mask_predictor, regression, segmentation, translation
from gigatrain.tasks.segmentation.channels import Exclusive
from tests.support.files import OBLIQUE, write_volumes
from tests.support.project import rows, weights
from tests.support.slides import noise, write_slide

UNET = "task=segmentation model=unet model.args.widths=[4,8] train.lr=0.02"
GENERATOR = "task=translation model=generator model.args.width=2 model.args.blocks=1"


def write_masks(foreground=255):
    for i in range(6):
        mask = np.zeros(gigatrain.open(f"{i}.tiff").shape[1:], np.uint8)
        mask[20:110, 30:130] = foreground
        PIL.Image.fromarray(mask).save(f"{i}.tiff.png")
    return "data.mask={image}.png"


def losses(run):
    return [
        float(row[key]) for row in rows(f"{run}/metrics.csv") for key in ("train_loss", "val_loss")
    ]


def test_slides_are_segmented_alike_at_any_tile_size(run):
    run(
        f"fit run.yaml {UNET} {write_masks()} data.mpp=1 data.crop=100 train.epochs=14 train.lr=0.01 train.schedule=cosine"
    )
    assert float(rows("runs/run/metrics.csv")[-1]["val_dice"]) > 0.9
    run("predict 3.tiff --output whole")
    run("predict 3.tiff --memory 200KiB")
    mask = tifffile.imread("predictions/3/mask.ome.tif")
    assert np.array_equal(mask, tifffile.imread("whole/3/mask.ome.tif")) and mask.shape == (
        121,
        104,
    )
    assert np.unique(mask).tolist() == [0, 255]  # as in the training masks
    mask = mask > 0
    assert float(rows("predictions/predictions.csv")[0]["pixels_foreground"]) == mask.sum() > 2000
    features = json.loads(Path("predictions/3/annotations.geojson").read_text())["features"]
    area = shapely.union_all([shapely.geometry.shape(f["geometry"]) for f in features])
    y, x = 2 * (np.indices(mask.shape) + 0.5)  # in pixels of level 0
    assert np.array_equal(shapely.contains_xy(area, x, y), mask)
    assert np.array_equal(
        gigatrain.load("runs/run", memory="200KiB").predict("3.tiff").image[0], mask
    )


@pytest.mark.parametrize("spacing", ["", "data.spacing=[1,1.3,1.5]"])
@pytest.mark.in_full
def test_volumes_come_back_on_their_own_grid(spacing, run):
    write_volumes(Path())
    run(f"fit run.yaml {UNET} data.table=volumes.csv train.epochs=12 data.augment=false {spacing}")
    run("predict v1.nii.gz")
    found, truth = (nibabel.load(path) for path in ("predictions/v1/mask.nii.gz", "m1.nii.gz"))
    assert np.allclose(found.affine, OBLIQUE, atol=1e-5)
    assert np.mean(found.get_fdata() == truth.get_fdata()) > 0.96 > np.mean(truth.get_fdata() == 0)
    segments = slicerio.read_segmentation("predictions/v1/mask.seg.nrrd")
    assert np.array_equal(segments["voxels"], found.get_fdata())
    assert np.allclose(np.diag([-1, -1, 1, 1]) @ segments["ijkToLPS"], OBLIQUE, atol=1e-5)
    assert "dice_2" in run("evaluate runs/run")
    (case,), (mean, *_) = (
        rows(f"runs/run/evaluation/val/{name}.csv") for name in ("cases", "metrics")
    )
    run(f"predict {(name := Path(case['image']).name)}")
    written = nibabel.load(f"predictions/{name.partition('.')[0]}/mask.nii.gz").get_fdata()
    truth = nibabel.load(name.replace("v", "m")).get_fdata()
    pairs = [(written == number, truth == number) for number in (1, 2)]
    dice = np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])
    assert float(case["dice"]) == float(mean["value"]) == pytest.approx(dice)
    millilitres = (written == 2).sum() * abs(np.linalg.det(OBLIQUE)) / 1000
    assert float(case["predicted_ml_2"]) == pytest.approx(millilitres, rel=1e-5)
    assert float(rows("predictions/predictions.csv")[-1]["ml_2"]) == pytest.approx(
        millilitres, 1e-5
    )


def test_forced_tiles_follow_the_untiled_run(run):
    write_volumes(Path())
    for name, setting in (("whole", ""), ("tiled", "memory.tile=11")):
        run(f"fit run.yaml {UNET} data.table=volumes.csv train.epochs=2 output={name} {setting}")
    assert losses("tiled") == pytest.approx(losses("whole"), rel=1e-4)
    assert "Exact" in run(f"verify run.yaml {UNET} data.table=volumes.csv")


def test_the_loss_weighs_classes_and_leaves_out_ignored_pixels():
    logits, labels = torch.randn(1, 3, 9, 11, requires_grad=True), torch.randint(3, (1, 1, 9, 11))
    labels[..., :4] = 255
    weight = torch.tensor([1.0, 2, 5])
    objective = segmentation._Loss(nn.Identity(), Exclusive(3), [1.0, 2, 5], None, False)
    shares, truth = logits[0, ..., 4:].softmax(0), F.one_hot(labels[0, 0, :, 4:]).movedim(-1, 0)
    dice = (2 * (shares * truth).sum((1, 2)) + 1) / ((shares + truth).sum((1, 2)) + 1)
    expected = F.cross_entropy(logits, labels[:, 0], weight, ignore_index=255)
    assert_close(
        objective(logits, labels.float())[0], expected + (weight * (1 - dice))[1:].sum() / 7
    )
    nothing = objective(logits, torch.full((1, 1, 9, 11), 255.0))[0]
    assert nothing == 0 and not torch.autograd.grad(nothing, logits)[0].any()


def test_a_class_that_is_rightly_absent_is_left_out_of_the_mean():
    task = segmentation.Segmentation(classes=["background", "a", "b"])
    records = np.array([[(9, 1, 0), (9, 2, 0), (9, 2, 0)], [(9, 0, 0), (9, 3, 0), (9, 0, 0)]])
    found = task.metrics([], records)
    assert (found["dice"], found["iou_a"]) == (0.25, pytest.approx(1 / 6)) and np.isnan(
        found["dice_b"]
    )


def test_masks_that_disagree_on_255_are_refused(run):
    setting = write_masks(foreground=1)
    PIL.Image.fromarray(255 * np.asarray(PIL.Image.open("2.tiff.png"))).save("2.tiff.png")
    assert "Say in data.labels what 255 is" in run(f"fit run.yaml {UNET} {setting}", fails=True)


def test_predicting_a_large_image_costs_little_more_than_one_pass():
    net, x = unet(3, 2, "none", (1, 1)).to("meta"), torch.empty(1, 3, 16384, 16384, device="meta")
    counts = []
    for wrap in (
        lambda m: m,
        lambda m: gigatrain.stream(m, memory="4GiB", host_memory=0, scratch=False),
    ):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            wrap(mask_predictor._Classes(net, Exclusive(2)))(x)
        counts.append(counter.get_total_flops())
    assert 1 < counts[1] / counts[0] <= 1.2


def test_thick_slices_are_not_halved_at_first():
    net = unet(1, 2, "instance", (5, 1, 1), (2, 2, 2, 2))
    assert net.backbone.strides[1:] == [[1, 2, 2], [1, 2, 2], [2, 2, 2]]
    assert net(torch.randn(1, 1, 3, 17, 30)).shape == (1, 2, 3, 17, 30)


@pytest.mark.parametrize("kind", ["paired", "reconstruction"])
@pytest.mark.in_full
def test_depth_and_channels_survive_translation(kind, run):
    for i in range(6):
        values = 300 + 10 * gigatrain.open(f"{i}.tiff")[:2].astype(np.uint16)
        tifffile.imwrite(f"{i}.tiff.ome.tif", values, metadata={"axes": "CYX"})
    column = "target" if kind == "paired" else "image"
    run(
        f"fit run.yaml {GENERATOR} translation.kind={kind} data.{column}={{image}}.ome.tif train.lr=0.01 train.epochs=20 train.schedule=cosine data.crop=128 data.val_fraction=0"
    )
    source = "3.tiff" if kind == "paired" else "3.tiff.ome.tif"
    run(f"predict {source} --output whole")
    run(f"predict {source} --memory 400KiB")
    tiled, whole = (
        tifffile.imread(next(Path(f).glob("*/translated.ome.tif")))
        for f in ("predictions", "whole")
    )
    truth = tifffile.imread("3.tiff.ome.tif")
    assert (tiled.dtype, tiled.shape) == (truth.dtype, truth.shape)
    assert np.abs(tiled.astype(int) - whole).max() <= 1
    assert np.abs(tiled.astype(int) - truth).mean() < np.abs(truth - truth.mean()).mean()


def test_each_side_of_a_gan_gets_only_its_own_gradient():
    critic, real = nn.Conv2d(1, 1, 3), torch.randn(1, 1, 8, 8)
    fake = torch.randn(1, 1, 8, 8, requires_grad=True)
    found = torch.autograd.grad(translation._gan_loss(critic, real, fake, 1), [fake, critic.weight])
    own = ((critic(real) - 1) ** 2 + critic(fake) ** 2).mean() / 2
    expected = torch.autograd.grad(((critic(fake) - 1) ** 2).mean(), fake)
    assert_close(found, expected + torch.autograd.grad(own, critic.weight))


def test_a_tiled_cycle_follows_the_untiled_one(run):
    Path("slides.csv").write_text("image,target,split\n0.tiff,3.tiff,train\n1.tiff,,val\n")
    settings = f"{GENERATOR} translation.kind=unpaired translation.critic_width=2 data.mpp=2 train.epochs=2"
    for name, setting in (("whole", ""), ("tiled", "memory.tile=40")):
        run(f"fit run.yaml {settings} output={name} {setting}")
    assert losses("tiled") == pytest.approx(losses("whole"), rel=1e-3)
    assert "nothing to compare with" in run("evaluate whole", fails=True)


def test_kappa_is_quadratic():
    truth, grades = np.random.default_rng(0).integers(5, size=(2, 40)) // [[1], [2]] * [[1], [2]]
    expected = cohen_kappa_score(truth, grades, labels=range(5), weights="quadratic")
    assert regression._quadratic_kappa(truth * 1.0, grades * 1.0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("truth", "grades", "kappa"),
    [
        ([0, 1, 4, np.nan], [0, 4, 4, 1], 40 / 67),
        ([0, 1.5], [0, 2], 12 / 13),
        ([2, 2], [2, 2], np.nan),
    ],
)
def test_kappa_with_absent_fractional_and_constant_grades(truth, grades, kappa):
    found = regression._quadratic_kappa(np.array(truth, float), np.array(grades, float))
    assert found == pytest.approx(kappa, nan_ok=True)


@pytest.mark.in_full
def test_regression_learns_in_the_tables_units(run):
    Path("slides.csv").write_text(
        "image,label\n" + "".join(f"{i}.tiff,{100.5 + 50 * (i % 2)}\n" for i in range(6))
    )
    run("fit run.yaml task=regression train.epochs=8 train.schedule=cosine data.augment=false")
    run("predict slides.csv")
    values = [float(row["value_label"]) for row in rows("predictions/predictions.csv")]
    assert values == pytest.approx([100.5, 150.5] * 3, abs=15)


def test_groups_are_scored_as_one():
    cases = [
        Case(i, (), (label,), group=(group,))
        for i, (label, group) in enumerate(["aL", "aL", "bR", "aR"])
    ]
    records = [np.array([1 - p, p]) for p in (0.9, 0.0, 0.5, 0.6)]
    assert Classification(classes=["a", "b"]).metrics(cases, records) == {"auc": 1, "accuracy": 1}


def test_unknown_findings_give_no_gradient():
    logits = torch.zeros(1, 2, requires_grad=True)
    task = Classification(classes=["a", "b"], multilabel=True)
    task.loss(logits, [Case(1, (), ("1", "ignore"))])[0].backward()
    assert logits.grad[0].tolist() == [-0.25, 0]


def test_volumes_are_classified_with_a_heatmap(run):
    write_volumes(Path())
    run("fit run.yaml data.table=volumes.csv")
    run("predict v1.nii.gz")
    assert tifffile.imread("predictions/v1/heatmap.ome.tif").ndim == 3
    assert "has 2 axes, and the model takes 3" in run("predict 0.tiff", fails=True)


def test_folders_are_searched_and_finished_images_skipped(run):
    run("fit run.yaml")
    assert run("predict .").count(".tiff") == 6
    write_slide(Path("2.tiff"), noise(70, 80, 3))
    assert [line[:6] for line in run("predict .").splitlines()[:-1]] == ["2.tiff"]
    with tifffile.TiffFile("predictions/0/heatmap.ome.tif") as file:
        assert "Attention, not probability" in file.ome_metadata


def test_evaluation_on_another_table(cohort):
    cohort("fit cohort.yaml output=runs/run")
    Path("more.csv").write_text("image,label\n24.png,a\n25.png,b\n26.png,b\n27.png,a\n28.png,a\n")
    cohort("evaluate runs/run --data more.csv")
    cases, (_, accuracy, *_) = (
        rows(f"runs/run/evaluation/more/{name}.csv") for name in ("cases", "metrics")
    )
    assert float(accuracy["value"]) == np.mean(
        [case["label"] == case["prediction"] for case in cases]
    )
    assert float(accuracy["low"]) < float(accuracy["value"]) < float(accuracy["high"])
    Path("more.csv").write_text("image,label\n24.png,c\n")
    assert "line 2: no training image has the label 'c'" in cohort(
        "evaluate runs/run --data more.csv", fails=True
    )


def test_the_backbone_waits_and_the_schedule_is_kept(run, monkeypatch):
    step, seen = torch.optim.SGD.step, []

    def watched(optimizer):
        group = optimizer.param_groups[0]
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in group["params"] if p.grad is not None]
        )
        seen.append((group["lr"], group["params"][0].grad is not None, float(norm)))
        step(optimizer)

    monkeypatch.setattr(torch.optim.SGD, "step", watched)
    settings = "optimizer=sgd lr=0.1 epochs=3 images_per_step=2 warmup=1 schedule=cosine freeze_epochs=1 clip=0.001"
    run("fit run.yaml " + " ".join(f"train.{setting}" for setting in settings.split()))
    rates, thawed, norms = zip(*seen, strict=True)
    assert rates == pytest.approx([0.05, 0.1, 0.1, 0.0854, 0.05, 0.0146], abs=1e-4)
    assert thawed == (False, False, True, True, True, True) and norms == pytest.approx(
        [1e-3] * 6, rel=0.01
    )


def test_training_stops_when_it_no_longer_helps(run):
    run("fit run.yaml train.epochs=9 train.patience=2 train.lr=1e-30")
    assert len(rows("runs/run/metrics.csv")) == 3


def test_a_run_goes_on_from_the_middle_of_an_epoch(run, monkeypatch):
    settings = "run.yaml model.name=nets.py:Net model.batchnorm=train train.checkpoint_minutes=0 train.balance=true"
    run(f"fit {settings} train.epochs=3 output=calm")
    step, steps = torch.optim.AdamW.step, []

    def failing(optimizer):
        steps.append(step(optimizer))
        if len(steps) == 7:
            raise gigatrain.Error("The power failed.")

    monkeypatch.setattr(torch.optim.AdamW, "step", failing)
    run(f"fit {settings} train.epochs=2", fails=True)
    run(f"fit {settings} train.epochs=3")
    assert len(steps) == 13 and rows("calm/metrics.csv") == rows("runs/run/metrics.csv")
    assert_close(weights("calm"), weights("runs/run"), rtol=0, atol=0)


def test_masks_with_shades_are_refused(run):
    setting = write_masks()
    PIL.Image.open("2.tiff.png").save("2.tiff.png", "JPEG")
    assert "2.tiff.png has shades" in run(f"fit run.yaml {UNET} {setting}", fails=True)


def test_overrides_describe_the_evaluated_table_or_are_refused(run):
    run(f"fit run.yaml {UNET} {write_masks()} data.mpp=2 train.epochs=2")
    expected = run("evaluate runs/run")
    write_masks(foreground=7)
    assert run('evaluate runs/run data.labels={"7":foreground}') == expected
    assert "cannot change a trained model" in run("evaluate runs/run data.mpp=1", fails=True)


def test_a_moved_run_is_evaluated_on_all_of_its_split(run):
    run("fit run.yaml")
    Path("runs/run").rename("moved")
    assert "2 images of val" in run("evaluate moved data.table=slides.csv")
    gone = next(
        Path(row["image"]).name for row in rows("moved/splits.csv") if row["split"] == "val"
    )
    Path("slides.csv").write_text(Path("slides.csv").read_text().replace(gone, "other.tiff"))
    assert f"no longer has {gone}" in run("evaluate moved data.table=slides.csv", fails=True)


def test_a_corrected_resolution_is_not_carried_over_to_other_files(run):
    run("fit run.yaml data.source_mpp=1 data.mpp=2")
    Path("new.csv").write_text("image,split\n0.tiff,external\n")
    assert "wrong in the training files" in run("predict new.csv --output a", fails=True)
    assert rows("a/predictions.csv")[0]["status"].startswith("failed")
    assert (
        run("predict new.csv --source-mpp 1 --output a").splitlines()[0]
        == run("predict 0.tiff --source-mpp 1").splitlines()[0]
    )


def test_sure_predictions_are_still_ranked():
    task, cases = Classification(classes=["a", "b"]), [Case(0, (), ("a",)), Case(1, (), ("b",))]
    records = [task.scores(torch.tensor([0.0, gap]).double()).numpy() for gap in (50, 60)]
    assert task.metrics(cases, records)["auc"] == 1
