"""The augmentation that suits a kind of image, in every task."""

from typing import Any

from gigatrain.config.conditions import DataSummary
from gigatrain.config.schema import Augment

# Bodies are not mirrored: left and right organs are different classes.
_BY_KIND: dict[str, dict[str, Any]] = {
    "slide": {"flip": True, "turn": True, "stain": 0.1, "colour": 0.1},
    "picture": {"rotate": 5, "scale": 0.1, "gamma": 0.1},
    "xray": {"rotate": 5, "scale": 0.1, "gamma": 0.2},
    "ct": {"rotate": 10, "scale": 0.1},
    "volume": {"rotate": 10, "scale": 0.1, "gamma": 0.2},
}
# What differs between scanners, as in nnU-Net's augmentation.
_SCANNERS = {"noise": 0.1, "blur": 1, "brightness": 0.25, "contrast": 0.25, "low_resolution": 0.5}
# Masks come for tens of pictures, where labels come for thousands, so these need more variety.
_FEW_PICTURES = {"rotate": 30, "scale": 0.2, "gamma": 0.2, "colour": 0.1}
_GEOMETRIC = "flip", "turn"  # the others would change the colour or sharpness to translate into


def usual_augmentation(task: str, summary: DataSummary) -> dict[str, Any]:
    """A value for every setting of `data.augment`."""
    usual = _BY_KIND["slide" if summary.is_stained else summary.kind]
    if task == "translation":
        usual = {name: value for name, value in usual.items() if name in _GEOMETRIC}
    if task == "segmentation" and summary.rank == 3:
        usual = usual | _SCANNERS
    if task == "segmentation" and summary.kind == "picture" and not summary.is_stained:
        usual = usual | _FEW_PICTURES
    return {name: False if name in _GEOMETRIC else 0.0 for name in Augment.model_fields} | usual
