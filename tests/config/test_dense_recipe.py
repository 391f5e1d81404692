"""What the recipe for segmentation and translation chooses, from a summary of the data."""

from pathlib import Path

import pytest

from gigatrain.config.conditions import DataSummary
from gigatrain.config.files import apply_override, make_config
from gigatrain.config.resolve import resolve
from gigatrain.errors import Error

CT = DataSummary("ct", 3, 80, (600, 512, 512), (1, 1, 1))
MRI = DataSummary("volume", 3, 100, (40, 48, 40), (1, 1, 1))
PHOTOGRAPHS = DataSummary("picture", 2, 50, (3000, 4000))


def chosen(summary, overrides=""):
    settings = {"task": "segmentation", "data": {"table": "cases.csv"}, "output": "run"}
    for override in overrides.split():
        apply_override(settings, override)
    return resolve(make_config(settings, "test", Path("/")), summary)


def steps(spec):
    return spec.train.epochs * spec.summary.cases * spec.data.crops // spec.train.batch_size


def test_large_volumes_get_crops_on_labels_and_a_wide_network():
    spec = chosen(CT)
    assert (spec.data.crop, spec.data.crops, spec.train.epochs) == ((128,) * 3, 75, 34)
    assert (spec.data.crop_foreground, spec.train.batch_size) == (1 / 3, 2)
    assert spec.model.args["widths"] == [32, 64, 128, 256, 320, 320]
    assert (spec.model.norm, spec.train.deep_supervision, spec.train.lr) == ("instance", True, 1e-3)
    assert (spec.train.schedule, spec.train.warmup) == ("cosine", pytest.approx(3.4))


def test_small_volumes_are_whole_and_get_a_small_network():
    spec = chosen(MRI)
    assert (spec.data.crop, spec.data.crops, spec.train.batch_size) == (None, 1, 1)
    assert (spec.model.args["widths"], spec.train.lr) == ([16, 32, 64, 128], 2e-3)
    assert spec.data.augment.noise and not spec.data.augment.flip


@pytest.mark.parametrize("cases", [1, 30, 1000, 20_000])
@pytest.mark.parametrize("size", [(600, 512, 512), (80_000, 60_000)])
def test_the_length_is_bounded_for_any_amount_of_data(cases, size):
    spec = chosen(DataSummary("ct" if size[2:] else "slide", len(size), cases, size))
    assert 10_000 < steps(spec) <= 120_000 and 10 <= spec.train.epochs <= 100


@pytest.mark.parametrize(
    ("size", "spacing", "crop"),
    [
        ((40, 512, 512), (5, 0.7, 0.7), (32, 256, 256)),
        ((6, 2000, 2000), (1, 1, 1), (6, 592, 592)),
        ((100, 50_000), None, (96, 528)),
    ],
)
def test_a_crop_is_a_cube_in_millimetres_within_the_image(size, spacing, crop):
    assert chosen(DataSummary("volume", len(size), 9, size, spacing)).data.crop == crop


def test_pictures_get_a_pretrained_encoder():
    spec = chosen(PHOTOGRAPHS)
    assert (spec.model.name, spec.model.pretrained, spec.model.norm) == ("resnet18", True, "batch")
    assert (spec.train.lr, spec.train.backbone_lr, spec.data.crop) == (2e-3, 1e-3, (224, 224))
    assert (spec.model.batchnorm, spec.data.crop_foreground) == ("train", 2 / 3)
    assert chosen(PHOTOGRAPHS, "model=resnet18").values() == spec.values()


@pytest.mark.parametrize(
    "given", ["data.crop=false", "model.batchnorm=frozen", "model=convnext_tiny"]
)
def test_an_encoder_that_batches_do_not_normalise_gets_a_tenth_of_the_rate(given):
    spec = chosen(PHOTOGRAPHS, given)
    assert spec.train.backbone_lr == spec.train.lr / 10 and spec.model.batchnorm != "train"


@pytest.mark.parametrize(
    "given", ["model=unet", "model.pretrained=false", "model.args.widths=[4,8]", "data.crop=64"]
)
def test_nothing_is_downloaded_for_another_network_or_small_inputs(given):
    model = chosen(PHOTOGRAPHS, given).model
    assert (model.name, model.pretrained) == ("unet", False)


def test_a_transformers_crops_have_seams_and_sampled_backward_has_no_batch_statistics():
    spec = chosen(PHOTOGRAPHS, "model=vit_small_patch16_224")
    assert (spec.data.crop, spec.train.batch_size, spec.train.backbone_lr) == ((448, 448), 4, 2e-5)
    model = chosen(PHOTOGRAPHS, "train.backward_samples=4").model
    assert (model.norm, model.batchnorm) == ("none", None)


def test_given_keys_win():
    spec = chosen(CT, "data.crop=false model.args.widths=[4,8] train.epochs=2")
    assert (spec.data.crop, spec.data.crops, spec.train.batch_size) == (None, 1, 1)
    assert (spec.model.args, spec.train.epochs) == ({"widths": [4, 8]}, 2)
    assert not chosen(CT, "train.deep_supervision=false").model.args["deep_supervision"]
    assert chosen(CT, "data.crop=32 train.epochs=2").data.crops == 1
    assert len(chosen(CT, "data.crop=32").model.args["widths"]) == 4
    with pytest.raises(Error, match="one for each of the 3 axes"):
        chosen(CT, "data.crop=[8,8]")


@pytest.mark.parametrize("given", ["", "data.crop=false"])
@pytest.mark.parametrize("summary", [CT, MRI, PHOTOGRAPHS])
def test_a_runs_config_gives_its_values_whatever_the_data(summary, given):
    spec = chosen(summary, given)
    config = make_config(spec.as_settings(Path("/")), "test", Path("/"))
    for size in (None, (4000,) * summary.rank):
        again = resolve(config, DataSummary(summary.kind, summary.rank, 7, size))
        assert again.values() == spec.values()


def test_translation_gets_only_a_schedule():
    spec = chosen(PHOTOGRAPHS, "task=translation translation.kind=unpaired")
    assert (spec.data.crop, spec.model.name, spec.train.lr) == (None, "generator", 2e-4)
    assert (spec.train.epochs, spec.train.schedule) == (100, "cosine")
