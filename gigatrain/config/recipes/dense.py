"""The recipe for tasks with an output for each pixel.

The crops, the depth and the widths for volumes follow nnU-Net (Isensee et al., Nature Methods 18,
2021). Its length is fixed, and ours grows with the data.
"""

import math
from collections.abc import Sequence
from typing import Any

from gigatrain.config.conditions import DataSummary
from gigatrain.config.model_names import TRANSFORMERS, Architecture, parse_model_name
from gigatrain.config.recipes.schedule import schedule
from gigatrain.config.schema import Config, Model

_MOST_STEPS, _EPOCHS = 100_000, (10, 100)
_CROPS = {2: (224**2, 8), 3: (128**3, 2)}  # by rank: the pixels of a crop, and crops in a batch
_WHOLE = {2: 1024**2, 3: 2 * 128**3}  # the most pixels of images that are not cropped
# A lesion of a few pixels is in few random crops, and one that is always central is too easy.
_ON_LABELS = {"data.crop_foreground": 2 / 3, "data.crop_shift": 0.75}
_FOR_BATCHNORM = 4  # the fewest crops in a batch whose statistics will do
_SIDE_STEP = 16  # a crop's sides are multiples of this, unless they are shorter
_ENCODER, _ENCODER_SIDE = "resnet18", 224  # and the size that it was pretrained at
_SMALLEST_MAP, _DEEPEST, _WIDEST = 4, 6, 320
_WIDE_FROM = 10_000  # steps; a shorter run gains more from cheap steps than from a wide network
_BF16_FROM = 1000  # steps; in a shorter run, a CPU's bf16 would save little


def recipe(config: Config, summary: DataSummary) -> dict[str, Any]:
    """Without a size there is no data to choose from, as for a stored run, which has its values."""
    if not (size := summary.size):
        return {}
    steps = min(math.isqrt(summary.cases * math.prod(size)), _MOST_STEPS)
    spacing, values = summary.spacing or (1,) * summary.rank, dict[str, Any]()
    crop, crops, batch = config.data.crop, config.data.crops or 1, config.train.batch_size or 1
    if config.task == "segmentation":
        pixels, usual_batch = _CROPS[summary.rank]
        if patch := summary.rank == 2 and _patch_side(config.model):
            pixels = (2 * patch) ** 2  # so that crops have seams
        if crop is None and math.prod(size) > _WHOLE[summary.rank]:
            crop = values["data.crop"] = _crop(size, spacing, pixels)
            if summary.rank == 3 and not config.model.is_factory:
                values["model.norm"] = config.model.norm or "instance"
        seen = (crop,) * summary.rank if isinstance(crop, int) and crop else crop or size
        if len(seen) != summary.rank:
            return {}  # `resolve` refuses it
        # With data.crop and train.epochs, the user has said how much is drawn.
        if crop and not {"data.crop", "train.epochs"} <= config.given:
            is_large = math.prod(seen) > 2 * _CROPS[summary.rank][0]
            batch = config.train.batch_size or (
                min(usual_batch, _FOR_BATCHNORM) if is_large else usual_batch
            )
            crops = config.data.crops or _crops(size, seen, steps * batch / summary.cases)
            values |= {"data.crops": crops, "train.batch_size": batch}
            values |= _ON_LABELS if summary.rank == 2 else {}
        values |= _network(config, list(map(min, seen, size)), spacing, steps, batch)
    per_epoch = summary.cases * crops // batch
    return values | schedule(config.train, config.given, per_epoch, steps, _EPOCHS)


def _patch_side(model: Model) -> int | None:
    """The likely side of the encoder's patches, or None for a network that has none."""
    parsed = parse_model_name(model.name)
    is_cnn = isinstance(parsed, Architecture) and not model.name.startswith(TRANSFORMERS)
    return model.patch or (_ENCODER_SIDE if model.is_published and not is_cnn else None)


def _crop(size: Sequence[int], spacing: Sequence[float], pixels: int) -> tuple[int, ...]:
    """The sides of a crop of about so many pixels: a cube in mm, as far as the image allows.

    For 40×512×512 voxels of 5×0.7×0.7 mm, a cube of 128³ voxels is 34×246×246, or 32×256×256.
    """
    sides, left = [0] * len(size), sorted(range(len(size)), key=lambda k: size[k] * spacing[k])
    while left:
        millimetres = (pixels * math.prod(spacing[k] for k in left)) ** (1 / len(left))
        axis = left.pop(0)
        side = max(min(millimetres / spacing[axis], size[axis]), 1)
        sides[axis] = round(side / _SIDE_STEP) * _SIDE_STEP if side > _SIDE_STEP else round(side)
        pixels //= sides[axis]
    return tuple(sides)


def _crops(size: Sequence[int], crop: Sequence[int], in_run: float) -> int:
    """The crops of an image in an epoch, if it gives about `in_run` of them in the whole run.

    They have as many pixels as the image, so that validation takes a small part of an epoch.
    """
    covering = math.prod(size) / math.prod(crop)
    return math.ceil(min(max(covering, in_run / _EPOCHS[1]), in_run / _EPOCHS[0]))


def _network(
    config: Config, seen: Sequence[int], spacing: Sequence[float], steps: int, batch: int
) -> dict[str, Any]:
    """A U-Net for inputs of the size `seen`, with its learning rate, unless the user has one."""
    model, given = config.model, config.given
    has_encoder = len(seen) == 2 and model.is_published and bool(model.pretrained)
    is_open = model.name == "unet" and not given & {"model.args", "model.pretrained"}
    if model.start_from or not (is_open or has_encoder):
        return {}
    rate = 1e-2 if config.train.optimizer == "sgd" else 1e-3
    values: dict[str, Any] = {"train.precision": "fastest"} if steps >= _BF16_FROM else {}
    if len(seen) == 3:
        first = 32 if steps >= _WIDE_FROM else 16
        args = {
            "widths": [min(first * 2**level, _WIDEST) for level in range(_depth(seen, spacing))],
            "deep_supervision": config.train.deep_supervision is not False,
        }
        # An Adam step changes a layer's output in proportion to its width.
        rate *= 32 / first if model.norm != "none" else 1
        return values | {"model.args": args, "model.norm": "instance", "train.lr": rate}
    if has_encoder:
        return values | _on_encoder(config, model.name, rate, batch)
    if "model.name" in given or min(seen) < _ENCODER_SIDE:
        return {}
    values |= {"model.name": _ENCODER, "model.pretrained": True}
    return values | _on_encoder(config, _ENCODER, rate, batch)


def _on_encoder(config: Config, name: str, rate: float, batch: int) -> dict[str, Any]:
    """The normalisation and the learning rates of a new decoder on a pretrained encoder.

    A ResNet that is normalised by its batches takes nearly the decoder's rate. Other encoders,
    and one with frozen statistics, would lose what they have learnt, and a transformer soonest.
    """
    model, values = config.model, dict[str, Any]({"model.decoder": "light"})
    # A batch's statistics tie all its pixels together, so backward could not be sampled.
    has_batches = batch >= _FOR_BATCHNORM and not config.train.backward_samples
    is_resnet = name.startswith("resnet") and not model.patch and model.tune == "all"
    adapts = has_batches and is_resnet and model.batchnorm != "frozen"
    if has_batches:
        values["model.norm"] = "batch"
        rate *= 2 if model.norm in (None, "batch") else 1
    if adapts:
        values["model.batchnorm"] = "train"
    if model.tune != "none":
        slower = 2 if adapts else 100 if _patch_side(model) and model.tune != "lora" else 10
        values["train.backbone_lr"] = (config.train.lr or rate) / slower
    return values | {"train.lr": rate}


def _depth(size: Sequence[float], spacing: Sequence[float]) -> int:
    """The number of scales of the built-in U-Net, which halves thick slices later."""
    for depth in range(1, _DEEPEST):
        strides = [2 if length < 2 * min(spacing) else 1 for length in spacing]
        size = [side / stride for side, stride in zip(size, strides, strict=True)]
        spacing = [length * stride for length, stride in zip(spacing, strides, strict=True)]
        if any(s > 1 and side < _SMALLEST_MAP for side, s in zip(size, strides, strict=True)):
            return max(depth, 2)
    return _DEEPEST
