"""`fit`, as a user types it: its results equal plain PyTorch's, and mistakes stop it early."""

import copy
import json
import re
import shutil
from pathlib import Path

import PIL.Image
import pytest
import torch
import torchvision
from torch.testing import assert_close

import gigatrain
from tests.support.pooled import keep_three_slides, skip_report
from tests.support.project import rows, weights
from tests.support.slides import noise, sample, write_slide


@pytest.fixture
def quick(run, monkeypatch):
    """As `run`, with three slides and without a report."""
    keep_three_slides()
    skip_report(monkeypatch)
    return run


def test_a_run_has_a_row_for_each_epoch_and_each_image(run, trained):
    trained("run.yaml train.epochs=2")
    assert list(rows("runs/run/metrics.csv")[1])[:4] == [
        "epoch",
        "train_loss",
        "val_loss",
        "val_auc",
    ]
    assert [row["split"] for row in rows("runs/run/splits.csv")].count("val") == 2


@pytest.mark.parametrize(
    "pooling",
    ["attention", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mean", "max"))],
)
def test_fit_then_predict(pooling, run):
    keep_three_slides()
    run(f"fit run.yaml memory.tile=64 model.pooling={pooling}")
    assert "0.tiff" in run("predict 0.tiff --memory 1MiB")
    (row,) = rows("predictions/predictions.csv")
    assert list(row) == ["id", "image", "status", "prediction", "prob_a", "prob_b"]
    assert PIL.Image.open("predictions/0/preview.png").width > 900

    shutil.move("runs/run", "moved")
    model = gigatrain.load("moved")
    preprocessing = json.loads(Path("moved/model/model.json").read_text())["preprocessing"]
    image = gigatrain.open("0.tiff", background="skip").normalized(
        preprocessing["mean"], preprocessing["std"]
    )
    plain = (
        copy.deepcopy(model.module).cpu()(torch.from_numpy(image[:])[None]).softmax(1)[0, 1].item()
    )
    assert model.classes == ["a", "b"]
    assert float(row["prob_b"]) == pytest.approx(plain, abs=1e-5)
    assert model.predict("0.tiff").probabilities["b"] == pytest.approx(plain, abs=1e-5)


def test_tiles_do_not_change_a_run(quick):
    for name, setting in (("whole", ""), ("tiled", "memory.tile=48")):
        quick(
            f"fit run.yaml model.name=nets.py:Net model.batchnorm=train train.epochs=3 train.images_per_step=3 output={name} {setting}"
        )
    # The stem's bias has no gradient but rounding, which AdamW magnifies; the running mean follows.
    whole, tiled = (
        {k: v for k, v in weights(name).items() if k not in ("stem.0.bias", "stem.1.running_mean")}
        for name in ("whole", "tiled")
    )
    assert_close(whole, tiled, rtol=1e-4, atol=1e-5)
    assert whole["stem.1.num_batches_tracked"] > 0


def test_gradients_are_averaged_over_images_of_different_sizes(run, monkeypatch):
    skip_report(monkeypatch)
    seen = []

    def step(optimizer):
        seen.append(
            [
                (p.detach().cpu().clone(), p.grad.cpu().clone())
                for p in optimizer.param_groups[0]["params"]
            ]
        )

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    run(
        "fit run.yaml train.images_per_step=9 data.augment=false data.val_fraction=0 data.background=keep memory.tile=64"
    )
    module = gigatrain.load("runs/run").module.cpu()
    for i in range(6):
        image = gigatrain.open(f"{i}.tiff").normalized((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        loss = torch.nn.functional.cross_entropy(
            module(torch.from_numpy(image[:])[None]), torch.tensor([i % 2])
        )
        (loss / 6).backward()
    assert_close(seen, [[(p.detach(), p.grad) for p in module.parameters()]], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def test_mixed_precision_follows_float32(precision, quick, trained):
    for name in ("fp32", precision):
        trained(
            f"run.yaml train.precision={name} train.images_per_step=4 memory.tile=128 output={name}"
        )
    full, mixed = (
        float(rows(f"{name}/metrics.csv")[0]["train_loss"]) for name in ("fp32", precision)
    )
    assert mixed == pytest.approx(full, rel=0.03) and mixed != full


def test_a_whole_image_that_runs_out_in_backward_is_tiled(run, monkeypatch):
    skip_report(monkeypatch)
    run("fit run.yaml model.name=nets.py:Net model.batchnorm=train output=calm")
    grad, calls = torch.autograd.grad, []

    def failing(outputs, *args, **kwargs):
        if isinstance(outputs, torch.Tensor):  # the loss, not a tile
            calls.append(outputs.item())
            if len(calls) == 2:
                raise torch.OutOfMemoryError("CUDA out of memory.")
        return grad(outputs, *args, **kwargs)

    monkeypatch.setattr(torch.autograd, "grad", failing)
    run("fit run.yaml model.name=nets.py:Net model.batchnorm=train output=shaken")
    assert len(calls) == 5 and calls[1] == pytest.approx(calls[2], rel=1e-5)
    for key in ("head.weight", "stem.1.running_var", "stem.1.num_batches_tracked"):
        assert_close(weights("calm")[key], weights("shaken")[key], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_weights_file_and_frozen_statistics(quick):
    source = torchvision.models.resnet18()
    source.bn1.running_mean += 0.25
    torch.save(
        {"state_dict": {f"module.{k}": v for k, v in source.state_dict().items()}}, "old.ckpt"
    )
    quick("fit run.yaml model.name=resnet18 model.pretrained=old.ckpt")
    trained = weights("runs/run")
    assert torch.equal(trained["backbone.net.bn1.running_mean"], source.bn1.running_mean)
    assert 0 < (trained["backbone.net.conv1.weight"] - source.conv1.weight).abs().max() < 1e-3
    assert "for another network" in quick(
        "fit run.yaml model.name=resnet34 model.pretrained=old.ckpt output=b", fails=True
    )


@pytest.mark.slow
def test_real_slides_in_a_small_budget(run):
    names = (
        "CMU-1-Small-Region.svs",
        "qupath_export_ki67.ome.tif",
        "hamamatsu_dapi.ndpi",
        "cmu_bioformats2raw.ome.zarr",
    )
    paths = [sample(f"wsi/{name}") for name in names]
    Path("slides.csv").write_text(
        "image,label\n" + "".join(f"{p},{i % 2}\n" for i, p in enumerate(paths))
    )
    settings = "run.yaml model.name=shufflenet_v2_x0_5 model.pretrained=false model.batchnorm=frozen data.mpp=2 memory.device=40MiB"
    assert json.loads(run(f"estimate-memory {settings} --json"))["sweeps"]
    run(f"fit {settings}")
    run(f"predict {paths[0]} {paths[3]}")
    assert [row["status"] for row in rows("predictions/predictions.csv")] == ["ok", "ok"]
    assert "has 1 channel" in run(f"predict {sample('wsi/grey_pyramid_lzw.tif')}", fails=True)


def damage(path):
    write_slide(Path(path), noise(128, 128, 3), compression="zlib")
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[:-3000] + bytes(3000))


@pytest.mark.parametrize(
    ("prepare", "settings", "message"),
    [
        (lambda: Path("3.tiff").unlink(), "", "slides.csv, line 5: .*3.tiff does not exist"),
        (lambda: damage("3.tiff"), "", "line 5: .*3.tiff is damaged at x=64, y=64"),
        (None, "train.epohcs=2", "Did you mean 'train.epochs'"),
        (None, "model.name=resnet81", "Did you mean 'resnet18'"),
        (
            None,
            "model.name=nets.py:Net model.args.trouble=branch memory.device=300KiB",
            r"layer middle \(Middle\)",
        ),
        (None, "model.name=nets.py:Net model.args.trouble=shape", r"logits of shape \(1, 2\)"),
        (
            None,
            "model.name=nets.py:Net model.args.trouble=bug",
            r"AttributeError at .*nets.py, line \d+",
        ),
        (None, "model.name=nets.py:Other", "no function or class 'Other'"),
        (None, "memory.device=1MiB", "smallest tile.*budget is 1 MiB.*at least"),
        (
            lambda: Path("slides.csv").write_text("image,label\n0.tiff,a\n"),
            "",
            "only the class 'a'",
        ),
        (
            lambda: write_slide(Path("3.tiff"), noise(64, 64, 3), mpp=None),
            "data.mpp=1",
            "3.tiff.*source_mpp",
        ),
    ],
)
def test_mistakes_end_in_one_message_before_training(prepare, settings, message, run):
    if prepare:
        prepare()
    error = run(f"fit run.yaml {settings}", fails=True)
    assert re.fullmatch(f"Error: .*{message}.*\n", error), error
    assert not Path("runs").exists()


def test_a_non_finite_output_names_its_image(run):
    assert ".tiff: the model's output is not finite" in run(
        "fit run.yaml model.name=nets.py:Net model.args.trouble=nan", fails=True
    )
