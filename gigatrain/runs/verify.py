"""`verify`: the user's model on a crop of the user's data, streamed against plain PyTorch."""

import math

import numpy as np
import torch

from gigatrain.config.schema import Config
from gigatrain.engine import oracle
from gigatrain.engine.devices import default_device
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.models.build import set_training
from gigatrain.runs.setup import blamed_on, set_up
from gigatrain.units import format_shape

_CROP = 301, 437  # no multiple of any stride
_TILES = 3  # along the shorter side


def _busiest_crop(image: Image, thumbnail: Image) -> tuple[slice, ...]:
    """Round the place with most contrast, since a crop of glass would prove little."""
    grey = thumbnail[:].mean(0)
    contrast = np.abs(grey - np.median(grey))
    place = np.unravel_index(contrast.argmax(), grey.shape)
    starts = [
        min(max(int((at + 0.5) / cells * length) - side // 2, 0), max(length - side, 0))
        for at, cells, length, side in zip(place, grey.shape, image.shape[1:], _CROP, strict=True)
    ]
    return slice(None), *(slice(at, at + side) for at, side in zip(starts, _CROP, strict=True))


def verify(config: Config) -> None:
    """Print the errors in float64, as in training and as in prediction. Raise if any is too large."""
    setup, device = set_up(config), default_device()
    case = setup.by_size("train")[-1]
    path, image = case.image, setup.normalized(setup.image(case))
    crop = _busiest_crop(image, setup.pyramids[case].thumbnail(32))
    x = torch.from_numpy(image[crop])[None].to(device, torch.float64)
    module, tile = setup.module.to(device, torch.float64), math.ceil(min(x.shape[2:]) / _TILES)
    print(
        f"{config.model.name} on a {format_shape(x.shape[2:])} crop of {path}, in float64 on {device}"
    )
    worst = 0.0
    for mode in ("training", "prediction"):
        set_training(module, config.model) if mode == "training" else module.eval()
        with blamed_on(path), torch.set_grad_enabled(mode == "training"):
            comparison = oracle.compare(module, (x,), tile=tile)
        worst = max(worst, comparison.error)
        print(_describe(mode, comparison))
    if worst > oracle.TOLERANCE:
        raise Error(
            f"The streamed result is off by {worst:.1e}, more than {oracle.TOLERANCE:.0e}. Do not "
            "train this model in tiles. Unless it draws random numbers outside PyTorch, "
            "this is a fault of gigatrain: please report it."
        )
    print(f"Exact: every error is within {oracle.TOLERANCE:.0e}.")


def _describe(mode: str, comparison: oracle.Comparison) -> str:
    plan = comparison.plan
    tiles = sum(sweep.tiles for sweep in plan.sweeps) if plan else 1
    reference = "a single streamed tile" if plan and plan.own_rules else "plain PyTorch"
    lines = [f"As in {mode}: {tiles} tiles against {reference}"]
    for kind in ("outputs", "gradients", "buffers"):
        found = [d for d in comparison.differences if d.kind == kind]
        if (worst := comparison.worst(kind)) and (kind != "gradients" or mode == "training"):
            idle = sum(difference.negligible for difference in found)
            note = f"; {idle} are zero and prove nothing" if idle and kind == "gradients" else ""
            lines.append(
                f"  {kind:<10}{len(found):>4}, largest error {worst.error:.1e} ({worst.name}){note}"
            )
    lines += [f"  gathered whole for {why}" for why in (plan.gathered if plan else ())]
    return "\n".join(lines)
