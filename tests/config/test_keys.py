"""Keys that are set and do nothing are refused, or get a warning."""

import pytest

from gigatrain.config import keys
from gigatrain.config.conditions import DataSummary
from gigatrain.config.files import load_config
from gigatrain.config.keys import idle_keys
from gigatrain.errors import Error
from tests.support.studies import config_of


@pytest.mark.parametrize(
    ("setting", "rank", "idle"),
    [
        ("data.mask_axes=xy data.foreground=fg data.orientation=exif", 2, []),
        ("task=segmentation data.mask_axes=xy data.annotation_origin=image", 2, []),
        ("task=segmentation data.annotation_origin=image", 3, ["data.annotation_origin"]),
        ("data.orientation=qform", 3, []),
        ("data.orientation=exif", 3, ["data.orientation"]),
    ],
)
def test_keys_of_geometry_are_idle_only_for_other_images(setting, rank, idle, tmp_path):
    (path := tmp_path / "c.yaml").write_text("task: classification\ndata: t.csv\n")
    assert (
        list(dict(idle_keys(load_config(path, setting.split()), DataSummary("picture", rank))))
        == idle
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("translation.kind=unpaired", "translation would do nothing in classification"),
        ("model.norm=none", "model.norm would do nothing in classification"),
        ("task=segmentation data.bag=exam", "data.bag would do nothing in segmentation"),
        ("task=translation data.labels.1=a", "data.labels would do nothing in translation"),
        ("data.crops=2", "data.crops would do nothing without data.crop"),
        ("data.features=f data.mpp=1", "data.mpp would do nothing with data.features"),
        ("data.features=f data.augment=true", "data.augment would do nothing with data.features"),
        ("data.features=f model=resnet18", "model.name would do nothing with data.features"),
        ("model=pooling", "takes feature files. Set data.features"),
        ("data.patches=2 data.crop=8", "either data.patches or data.crop"),
        ("data.patches=2 model=nets.py:make", "data.patches is for a backbone"),
        ("data.bag=exam model=nets.py:make", "need the built-in pooling"),
        ("task=translation train.batch_size=2", "train.batch_size would do nothing in translation"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(setting, message):
    with pytest.raises(Error, match=message):
        config_of(setting)


@pytest.mark.parametrize(
    ("setting", "where"),
    [
        ("model.pooling=mean model.heads=2", "in mean pooling"),
        ("model.lora_rank=4", "without model.tune: lora"),
        ("model.tune=none train.freeze_epochs=1", "with model.tune: none"),
        ("train.logger_args.a=1", "without train.logger"),
        ("train.patience=2", "without validation images"),
        ("data.folds=3 data.val_fraction=0.1", "beside data.folds"),
        ("task=translation translation.critic_width=8", "without translation.adversarial"),
        ("task=translation train.loss=l1 translation.loss=mse", "beside train.loss"),
        ("task=segmentation model=nets.py:make model.norm=batch", "for a factory's network"),
    ],
)
def test_the_last_key_gets_one_warning(setting, where):
    key = setting.split()[-1].partition("=")[0].removesuffix(".a")
    warnings = keys.warnings(config_of(setting), DataSummary("slide", 2, has_validation=False))
    assert list(warnings) == [f"{key} does nothing {where}. Leave it out."]
