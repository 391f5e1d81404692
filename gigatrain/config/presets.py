"""Pathology foundation models by a short name, with what their model cards prescribe.

A stored run names its preset, so a row must not change once it is released. Only the `args` of a
transformers model may, since a run stores its whole config.
"""

from dataclasses import dataclass
from typing import Any, Literal

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # the mean and deviation of each channel

IMAGENET: Statistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_OPTIMUS: Statistics = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}


@dataclass(frozen=True)
class Preset:
    repository: str
    architecture: str  # timm's name, or transformers' model type
    args: dict[str, Any]  # for transformers, only used where there is no config.json
    library: Literal["timm", "transformers"] = "timm"
    patch: int = 224  # pixels of the slide, at `mpp`
    mpp: float = 0.5
    size: int = 224  # a patch is resized to this
    crop: int | None = None  # and then cropped to its centre
    statistics: Statistics = IMAGENET
    with_mean: bool = False  # whether the mean of the patch tokens joins the class token


PRESETS = {
    "uni": Preset("MahmoodLab/uni", "vit_large_patch16_224", {}, patch=256),
    "uni2-h": Preset(
        "MahmoodLab/UNI2-h",
        "vit_giant_patch14_224",
        {"depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 2.66667 * 2}
        | {"no_embed_class": True, "reg_tokens": 8, **_SWIGLU},
        patch=256,
    ),
    "virchow2": Preset(
        "paige-ai/Virchow2",
        "vit_huge_patch14_224",
        {"mlp_ratio": 5.3375, "reg_tokens": 4, **_SWIGLU},
        with_mean=True,
    ),
    "h-optimus-0": Preset(
        "bioptimus/H-optimus-0", "vit_giant_patch14_reg4_dinov2", {}, statistics=_OPTIMUS
    ),
    "h-optimus-1": Preset(
        "bioptimus/H-optimus-1", "vit_giant_patch14_reg4_dinov2", {}, statistics=_OPTIMUS
    ),
    "gigapath": Preset(
        "prov-gigapath/prov-gigapath",
        "vit_giant_patch14_dinov2",
        {"patch_size": 16},
        patch=256,
        size=256,
        crop=224,
    ),
    "phikon-v2": Preset(
        "owkin/phikon-v2",
        "dinov2",
        {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "patch_size": 16},
        "transformers",
    ),
    "midnight": Preset(
        "kaiko-ai/midnight",
        "dinov2",
        {"hidden_size": 1536, "num_hidden_layers": 40, "num_attention_heads": 24}
        # Its position embedding is for 518 pixels, and is interpolated to each patch's 224.
        | {"patch_size": 14, "use_swiglu_ffn": True, "image_size": 518},
        "transformers",
        statistics=((0.5,) * 3, (0.5,) * 3),
    ),
}


def repository_of(name: str) -> str:
    """`owner/name`, with its `@revision` if it has one."""
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:")


def find_preset(name: str) -> Preset | None:
    """By its short name, or by its repository, which the library alone would build wrongly."""
    wanted = repository_of(name).partition("@")[0].lower()
    rows = (row for key, row in PRESETS.items() if wanted in (key, row.repository.lower()))
    return next(rows, None)
