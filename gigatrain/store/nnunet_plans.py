"""Reads nnU-Net v2's plans.json and dataset.json as the parts of a model card.

What nnU-Net would do with code that is not reproduced here is refused by its name.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import pydantic

from gigatrain.data.cases import IGNORE, canonical_label
from gigatrain.data.nnunet import labels_and_regions
from gigatrain.data.planned import Plans, Resampling
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.images.intensity import Intensity
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.masks.options import MaskOptions
from gigatrain.models.nnunet import on_slices
from gigatrain.tasks.segmentation.nnunet import NnunetSegmentation

Fields = dict[str, Any]

_READERS: dict[str, Any] = {
    "SimpleITKIO": "stored",
    "NibabelIO": "stored",
    "SimpleITKIOWithReorient": "ras",
    "NibabelIOWithReorient": "ras",
    "NaturalImage2DIO": "picture",
    "Tiff3DIO": "tiff",
}
_RULES = {
    "ZScoreNormalization": Intensity("zscore"),
    "NoNormalization": Intensity("none"),
    "RescaleTo01Normalization": Intensity("minmax"),
    "RGBTo01Normalization": Intensity("window", (0, 255), (0, 255)),
}
_FLAT = 998  # a 2D file gets a third axis, whose spacing is 999 times the largest of the others
# nnU-Net's own trainers, which change how it trains but not how it predicts.
_TRAINERS = re.compile(
    r"nnUNet_?Trainer(_|\d+(epochs?|ep|en\d)?|NoMirroring|onlyMirror|No(DA|DeepSupervision)|DA|BN"
    r"|BS|Seg|[oO]rd|noDummy2D|warmup|CosAnneal|Vanilla|Ada[mn]|Dice|CE|Top[kK]|Loss|LS|noSmooth"
    r"|probabilisticOversampling)*+"
)


class Unsupported(Exception):
    """Something in the plans that cannot be reproduced. Its text continues "The model ..."."""


def _known(what: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        raise Unsupported(f"has the {what} {name}, and only these are known: {', '.join(known)}")
    return name


def is_stock_trainer(name: str) -> bool:
    return bool(_TRAINERS.fullmatch(name))


def configuration(plans: Fields, name: str) -> Fields:
    """The settings of a configuration, with those that it inherits."""
    _known("label manager", plans.get("label_manager", "LabelManager"), ["LabelManager"])
    settings, unused, parent = dict[str, Any](), dict(plans["configurations"]), name
    while parent:
        own = unused.pop(_known("configuration", parent, list(unused)))
        settings, parent = own | settings, own.get("inherits_from")
    if stage := settings.get("previous_stage"):
        raise Unsupported(f"is {name}, the second stage of a cascade, which takes masks of {stage}")
    _known("preprocessor", settings["preprocessor_name"], ["DefaultPreprocessor"])
    return settings


def _rank(plans: Fields) -> int:
    """The number of axes of the model's images. A 2D network may be one for volumes."""
    across, *within = plans["original_median_spacing_after_transp"]
    is_flat = plans["original_median_shape_after_transp"][0] == 1 and across > _FLAT * max(within)
    return 2 if is_flat else 3


def _resampling(settings: Fields, key: str) -> Resampling:
    _known("resampling function", settings[key], ["resample_data_or_seg_to_shape"])
    given = settings[f"{key}_kwargs"]
    with suppress(pydantic.ValidationError):
        resampling = Resampling(**{name: v for name, v in given.items() if name != "is_seg"})
        # Cubic logits would be clipped to their range, which no region alone can tell.
        if not given.get("is_seg") and (resampling.order < 3 or key == "resampling_fn_data"):
            return resampling
    raise Unsupported(f"has the {key}_kwargs {given}, which are not known")


def _rule(plans: Fields, scheme: str, channel: int) -> Intensity:
    if _known("normalisation", scheme, ["CTNormalization", *_RULES]) in _RULES:
        return _RULES[scheme]
    key = "foreground_intensity_properties"
    measured = (plans.get(f"{key}_per_channel") or plans[f"{key}_by_modality"])[str(channel)]
    window = float(measured["percentile_00_5"]), float(measured["percentile_99_5"])
    return Intensity("window", window, (float(measured["mean"]), max(float(measured["std"]), 1e-8)))


def preprocessing(plans: Fields, settings: Fields, dataset: Fields) -> Preprocessing:
    given, rank = dataset.get("channel_names") or dataset["modality"], _rank(plans)
    names = [str(given[key]).strip() for key in sorted(given, key=int)]
    if len(set(map(str.casefold, names))) < len(names):
        names = [f"image_{number:04}" for number in range(len(names))]
    schemes = [settings["normalization_schemes"][k] for k in range(len(names))]
    rules = tuple(_rule(plans, scheme, k) for k, scheme in enumerate(schemes))
    patch, transpose = settings["patch_size"], plans["transpose_forward"]
    if sorted(transpose) != [0, 1, 2] or not 2 <= len(patch) == len(settings["spacing"]) <= rank:
        raise ValueError("transpose_forward, patch_size and spacing do not have the same axes")
    mean, std = zip(*(rule.statistics or (0, 1) for rule in rules), strict=True)
    is_ct = set(schemes) == {"CTNormalization"}
    return Preprocessing(
        kind="picture" if rank == 2 else "ct" if is_ct else "volume",
        rank=rank,
        channels=len(names),
        spacing=None,
        usual_spacing=None,
        orientation="stored" if rank == 2 else "auto",
        alpha="channel" if rank == 2 and len(names) == 4 else "opacity",
        intensity=rules if rules[1:] else rules[0],
        channel_files=tuple(names) if names[1:] else (),
        mean=mean,
        std=std,
        background=None,
        own_masks=False,
        masks=MaskOptions.new(),
        plans=Plans(
            reader=_READERS[_known("image reader", plans["image_reader_writer"], _READERS)],
            transpose=tuple(axis - (3 - rank) for axis in transpose[-rank:]),
            spacing=settings["spacing"],
            patch=(1,) * (rank - len(patch)) + tuple(patch),
            masked=tuple(
                rule.kind == "zscore" and bool(settings["use_mask_for_norm"][k])
                for k, rule in enumerate(rules)
            ),
            images=_resampling(settings, "resampling_fn_data"),
            logits=_resampling(settings, "resampling_fn_probabilities"),
        ),
    )


def _early_architecture(settings: Fields) -> Fields:
    """The architecture in plans that were written before they had a key of that name."""
    name = _known("network", settings["UNet_class_name"], ["PlainConvUNet", "ResidualEncoderUNet"])
    depths, rank = settings["n_conv_per_stage_encoder"], len(settings["patch_size"])
    first, widest = settings["UNet_base_num_features"], settings["unet_max_num_features"]
    layers = {
        "conv_op": f"torch.nn.Conv{rank}d",
        "norm_op": f"torch.nn.InstanceNorm{rank}d",
        "nonlin": "torch.nn.LeakyReLU",
    }
    arguments = {
        "n_stages": len(depths),
        "features_per_stage": [min(first << stage, widest) for stage in range(len(depths))],
        "kernel_sizes": settings["conv_kernel_sizes"],
        "strides": settings["pool_op_kernel_sizes"],
        "n_conv_per_stage" if name == "PlainConvUNet" else "n_blocks_per_stage": depths,
        "n_conv_per_stage_decoder": settings["n_conv_per_stage_decoder"],
        "conv_bias": True,
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
        "arch_kwargs": arguments | layers,
        "_kw_requires_import": list(layers),
    }


def network_args(plans: Fields, settings: Fields, trainer: str) -> Fields:
    """The `model.args` of the network."""
    if "Primus" in trainer:
        raise Unsupported(f"is of the trainer {trainer}, whose network is not that of its plans")
    architecture = settings.get("architecture") or _early_architecture(settings)
    arguments, rank = dict(architecture["arch_kwargs"]), len(settings["patch_size"])
    layers = {key: arguments.pop(key) for key in architecture["_kw_requires_import"]}
    if trainer == "nnUNetTrainerBN":
        layers["norm_op"] = f"torch.nn.BatchNorm{rank}d"
        arguments["norm_op_kwargs"] = {"eps": 1e-5, "affine": True}
    args = {
        "network": architecture["network_class_name"],
        "settings": arguments,
        "layers": layers,
        "deep_supervision": "NoDeepSupervision" not in trainer,
    }
    return on_slices(args) if rank < _rank(plans) else args


def task(dataset: Mapping[str, Any], plans: Plans, mirrored: Collection[int]) -> NnunetSegmentation:
    """The task. `mirrored` are the network's own axes, along which it has seen mirror images."""
    labels, regions = labels_and_regions(dataset["labels"])
    names = {int(value): canonical_label(name) for value, name in labels.items() if name != IGNORE}
    values = [0, *names]
    if values != (sorted(set(values)) if regions else list(range(len(values)))):
        raise Unsupported(f"has the labels {values}, which do not count up from the background's 0")
    if not 1 < len(values) <= IGNORED:
        raise Unsupported(f"has {len(names)} classes, and there must be 1 to {IGNORED - 1}")
    order = dataset["regions_class_order"] if regions else []
    if len(order) != len(regions) or not set(map(int, order)) <= set(values):
        raise ValueError("regions_class_order must have one of the labels for each region")
    numbers = {key: values.index(int(key)) if int(key) in names else IGNORED for key in labels}
    first_axis = len(plans.patch) - len(plans.spacing)
    return NnunetSegmentation(
        classes=["background", *names.values()],
        numbers=numbers,
        values=[] if values == list(range(len(values))) else values,
        regions={name: sorted(set(map(values.index, own))) for name, own in regions.items()},
        painted=[values.index(int(value)) for value in order],
        windows=plans.patch,
        mirror=tuple(sorted(first_axis + range(len(plans.spacing))[axis] for axis in mirrored)),
    )
