"""Presets: short names for pathology foundation models, with their published settings.

A stored run refers to its preset by name, so a released preset must not change. The exception is
the `args` of a transformers model, since a run stores that model's whole config.
"""

from dataclasses import dataclass
from typing import Any, Literal

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # channel means, standard deviations

IMAGENET: Statistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_OPTIMUS: Statistics = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}


@dataclass(frozen=True)
class Preset:
    repository: str
    architecture: str  # the model name in timm, or the model type in transformers
    args: dict[str, Any]  # with transformers, these are used only if there is no config.json
    library: Literal["timm", "transformers"] = "timm"
    patch: int = 224  # the side of a patch, in pixels at the resolution `mpp`
    mpp: float = 0.5
    size: int = 224  # the side that a patch is resized to
    crop: int | None = None  # the side of the centre crop that follows resizing
    statistics: Statistics = IMAGENET
    with_mean: bool = False  # whether the mean patch token is appended to the class token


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
    """The name without its `hf-hub:` prefix. Any `@revision` is kept."""
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:")


def find_preset(name: str) -> Preset | None:
    """The preset with this short name or repository. Its library alone would build it wrongly."""
    wanted = repository_of(name).partition("@")[0].lower()
    rows = (row for key, row in PRESETS.items() if wanted in (key, row.repository.lower()))
    return next(rows, None)
