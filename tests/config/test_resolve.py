"""`resolve` chooses each default from the task, the other keys and the kind of data."""

from operator import attrgetter

import pytest

from gigatrain.config.resolve import with_network
from gigatrain.config.schema import Model
from gigatrain.errors import Error
from tests.support.studies import spec_of

SEGMENT, TRANSLATE = "task=segmentation", "task=translation"
UNPAIRED = f"{TRANSLATE} translation.kind=unpaired"
AUTOENCODER = f"{TRANSLATE} translation.kind=reconstruction"
SCANNERS = {"noise": 0.1, "blur": 1, "brightness": 0.25, "contrast": 0.25, "low_resolution": 0.5}
RANKS = {"slide": 2, "picture": 2, "xray": 2, "features": 2, "ct": 3, "volume": 3}


def resolved(overrides, kind="slide"):
    return spec_of(overrides, kind, RANKS[kind])


@pytest.mark.parametrize(
    ("overrides", "name", "pretrained"),
    [
        ("", "resnet18", True),
        ("task=regression", "resnet18", True),
        ("task=survival data.time=t data.event=e", "resnet18", True),
        (SEGMENT, "unet", False),
        (f"{SEGMENT} model=resnet34", "resnet34", True),
        (TRANSLATE, "generator", False),
        ("data.features=f", "pooling", False),
        ("model=nets:make", "nets:make", False),
        ("model.pretrained=false", "resnet18", False),
    ],
)
def test_the_model_of_each_task(overrides, name, pretrained):
    model = resolved(overrides).model
    assert (model.name, model.pretrained) == (name, pretrained)


@pytest.mark.parametrize(
    ("overrides", "lr", "weight_decay", "beta1"),
    [
        ("", 1e-4, 0.01, 0.9),
        ("model=tiny", 1e-3, 0.01, 0.9),
        ("model=tiny model.start_from=earlier", 1e-4, 0.01, 0.9),
        ("data.features=f", 1e-3, 0.01, 0.9),
        ("train.optimizer=sgd", 1e-3, 1e-4, 0.9),
        ("train.optimizer=sgd train.lr=0.3 train.weight_decay=0", 0.3, 0, 0.9),
        (f"{SEGMENT} train.optimizer=muon", 1e-3, 0.01, 0.9),
        (TRANSLATE, 1e-3, 0.01, 0.9),
        (f"{TRANSLATE} translation.adversarial=0.01", 2e-4, 0.01, 0.5),
        (UNPAIRED, 2e-4, 0.01, 0.5),
        (f"{UNPAIRED} translation.adversarial=0", 1e-3, 0.01, 0.9),
    ],
)
def test_the_optimizers_settings(overrides, lr, weight_decay, beta1):
    train = resolved(overrides).train
    assert (train.lr, train.weight_decay, train.beta1) == pytest.approx((lr, weight_decay, beta1))


@pytest.mark.parametrize(
    ("overrides", "kind", "on"),
    [
        ("", "slide", {"flip": True, "turn": True, "stain": 0.1, "colour": 0.1}),
        ("", "picture", {"rotate": 5, "scale": 0.1, "gamma": 0.1}),
        ("", "xray", {"rotate": 5, "scale": 0.1, "gamma": 0.2}),
        (SEGMENT, "ct", {"rotate": 10, "scale": 0.1} | SCANNERS),
        (SEGMENT, "volume", {"rotate": 10, "scale": 0.1, "gamma": 0.2} | SCANNERS),
        (TRANSLATE, "slide", {"flip": True, "turn": True}),
        (TRANSLATE, "xray", {}),
        (f"{TRANSLATE} data.augment.gamma=0.3", "xray", {"gamma": 0.3}),
        ("data.augment.rotate=0 data.augment.flip=[2]", "ct", {"flip": (2,), "scale": 0.1}),
        ("model.tune=none data.augment=true", "ct", {"rotate": 10, "scale": 0.1}),
        (
            f"{SEGMENT} model=resnet18 model.tune=none",
            "ct",
            {"rotate": 10, "scale": 0.1} | SCANNERS,
        ),
    ],
)
def test_augmentation_suits_the_kind_of_image(overrides, kind, on):
    settings = dict(resolved(overrides, kind).data.augment)
    assert None not in settings.values()
    assert {name: value for name, value in settings.items() if value} == on


@pytest.mark.parametrize(
    ("overrides", "kind", "key", "value"),
    [
        ("data.augment=false", "slide", "data.augment", False),
        ("model.tune=none", "slide", "data.augment", False),
        ("data.features=f", "features", "data.augment", False),
        ("", "slide", "data.background", "auto"),
        ("", "xray", "data.background", "keep"),
        (TRANSLATE, "slide", "data.background", "keep"),
        ("data.foreground=fg", "ct", "data.background", "skip"),
        ("data.background=skip", "xray", "data.background", "skip"),
        ("", "slide", "data.mpp", None),
        ("model=uni", "slide", "data.mpp", 0.5),
        ("model=uni data.mpp=2", "slide", "data.mpp", 2),
        ("model=uni data.spacing=stored", "slide", "data.mpp", None),
        ("", "ct", "model.norm", None),
        (SEGMENT, "slide", "model.norm", "none"),
        (SEGMENT, "ct", "model.norm", "instance"),
        (f"{SEGMENT} data.crop=8", "ct", "model.norm", "none"),
        (f"{SEGMENT} model.norm=batch", "ct", "model.norm", "batch"),
        (TRANSLATE, "slide", "model.norm", "instance"),
        (f"{TRANSLATE} data.crop=8", "slide", "model.norm", "none"),
        (AUTOENCODER, "slide", "model.norm", "none"),
        (AUTOENCODER, "slide", "model.args", {"bottleneck": 8}),
        (f"{AUTOENCODER} model.args.bottleneck=2", "slide", "model.args", {"bottleneck": 2}),
        (TRANSLATE, "slide", "translation.adversarial", 0),
        (UNPAIRED, "slide", "translation.adversarial", 0.1),
        (TRANSLATE, "slide", "input_statistics", (0.5, 0.5)),
        (f"{TRANSLATE} model=resnet18", "slide", "input_statistics", None),
        (SEGMENT, "ct", "train.deep_supervision", False),
        (f"{SEGMENT} model.args.deep_supervision=true", "ct", "train.deep_supervision", True),
        ("data.crop=8", "ct", "data.crop", (8, 8, 8)),
    ],
)
def test_one_default(overrides, kind, key, value):
    assert attrgetter(key)(resolved(overrides, kind)) == value


@pytest.mark.parametrize(
    ("overrides", "crops", "batch_size", "on_labels"),
    [
        (SEGMENT, 1, 1, 0),
        (f"{SEGMENT} data.crop=8", 1, 1, 0),
        (f"{SEGMENT} data.crop=8 data.crops=5", 5, 2, 1 / 3),
        (f"{SEGMENT} data.crop=8 data.crops=5 data.crop_foreground=0", 5, 2, 0),
        (f"{SEGMENT} data.crop=8 train.batch_size=4", 1, 4, 1 / 3),
        (f"{SEGMENT} data.crop=8 data.outside=ignore", 1, 1, 1 / 3),
        (f"{SEGMENT} data.crop=8 data.labels.3=Ignore", 1, 1, 1 / 3),
        (f"{SEGMENT} data.outside=ignore", 1, 1, 0),
        ("data.crop=8 data.crops=5", 5, 1, 0),
    ],
)
def test_crops_and_their_batches(overrides, crops, batch_size, on_labels):
    spec = resolved(overrides)
    found = spec.data.crops, spec.train.batch_size, spec.data.crop_foreground
    assert found == (crops, batch_size, on_labels)


@pytest.mark.parametrize(
    ("overrides", "kind", "message"),
    [
        ("data.crop=[8,8]", "ct", "one for each of the 3 axes"),
        ("data.patches=4", "ct", "data.patches is for 2D images"),
        ("data.side=left", "volume", "data.side is for mammograms"),
        ("data.augment.flip=[2]", "slide", "have the axes 0 to 1"),
    ],
)
def test_keys_that_do_not_suit_the_data_are_refused(overrides, kind, message):
    with pytest.raises(Error, match=message):
        resolved(overrides, kind)


@pytest.mark.parametrize(
    ("overrides", "is_patch_encoder", "rate"),
    [
        ("model=uni", True, 1e-5),
        ("model=uni train.backbone_lr=0.5", True, 0.5),
        ("model=uni model.tune=lora", True, None),
        ("model=uni model.pretrained=false", True, None),
        ("", False, None),
    ],
)
def test_a_pretrained_patch_encoder_learns_more_slowly(overrides, is_patch_encoder, rate):
    spec = with_network(resolved(overrides), Model(patch=224), is_patch_encoder)
    assert spec.train.backbone_lr == pytest.approx(rate) and spec.model.patch == 224
