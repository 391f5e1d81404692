"""The one schema of a run's settings."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from gigatrain.errors import Error
from gigatrain.text import as_path
from gigatrain.units import parse_bytes


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return Path(os.path.normpath((info.context or Path.cwd()) / as_path(str(path))))


def _size(size: str) -> str:
    try:
        if parse_bytes(size) and re.fullmatch(r"[\d. ]{1,5}", size):
            raise Error(f"{size} would be bytes. Add a unit, as in '{size}GiB'.")
    except Error as error:
        raise ValueError(str(error)) from None
    return size


def _precision(name: Any) -> Any:
    usual = {"32": "fp32", "float32": "fp32", "16": "fp16", "float16": "fp16", "bfloat16": "bf16"}
    return usual.get(str(name).lower(), str(name).lower())


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Give a number.")
    return value


Location = Annotated[Path, AfterValidator(_beside_config)]
Switch = Annotated[bool | Location, Field(union_mode="left_to_right")]
Size = Annotated[str, AfterValidator(_size)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _blank_is_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}


class Data(Section):
    table: Location
    """A CSV or TSV file with one case a row."""
    image: str = "image"
    """The column of image paths, or a template such as `"images/{id}.tiff"`."""
    label: str = "label"
    """The column of classes."""
    patient: str | None = None
    """The column of patient ids; `patient` if there is one. No patient is on both sides of a split."""
    split: str | None = None
    """The column that says `train`, `val` or `test`; `split` if there is one."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The share of each class's patients held out for validation, if the table names none."""
    mpp: Positive | None = None
    """The resolution to train at, in µm per pixel. By default, level 0 as stored."""
    spacing: Positive | tuple[Positive, ...] | None = None
    """The same in mm: one number, or one per axis."""
    source_mpp: Positive | None = None
    """The true resolution of level 0 of every image, whatever the files claim."""
    background: Literal["auto", "skip", "keep"] = "auto"
    """`skip` sets glass, or air, to a constant and never reads it. `auto` does so on brightfield slides."""
    foreground: str | None = None
    """A column or template of your own masks, at any resolution. Where one is zero is background."""
    augment: bool = True
    """Flip and turn each training image at random, anew each epoch."""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mpp and self.spacing:
            raise ValueError("Give either mpp or spacing, not both.")
        if self.foreground and self.background == "keep":
            raise ValueError("With background: keep, the foreground masks would do nothing.")
        return self


class Model(Section):
    name: str = "resnet18"
    """A timm or torchvision CNN, the built-in `tiny`, `file.py:factory` or `package.module:factory`."""
    args: dict[str, Any] = {}
    """Keyword arguments for the factory or backbone."""
    pretrained: Switch | None = None
    """`true`, `false` or a weights file. By default, true for a timm or torchvision backbone."""
    pooling: Literal["attention", "mean", "max"] = "attention"
    """How a backbone's feature map becomes one vector."""
    pool_background: bool = False
    """Whether skipped background takes part in the pooling."""
    batchnorm: Literal["frozen", "train"] | None = None
    """`frozen` keeps the stored statistics, the default with pretrained weights. `train` uses the whole image's."""

    @property
    def is_factory(self) -> bool:
        return ":" in self.name and not self.name.startswith(("hf-hub:", "hf_hub:"))

    @pydantic.model_validator(mode="after")
    def _settle(self, info: ValidationInfo) -> Self:
        has_weights = not self.is_factory and self.name != "tiny"
        if self.pretrained is True and not has_weights:
            raise ValueError(
                f"{self.name} has no published weights. Set pretrained to a file, or false."
            )
        self.pretrained = has_weights if self.pretrained is None else self.pretrained
        self.batchnorm = self.batchnorm or ("frozen" if self.pretrained else "train")
        source, _, function = self.name.rpartition(":")
        if source.endswith(".py") and not Path(source).is_absolute():
            self.name = f"{_beside_config(Path(source), info)}:{function}"
        return self


class Train(Section):
    epochs: Count = 10
    """Passes over the training images."""
    lr: Positive | None = None
    """AdamW's learning rate. By default 1e-4 with pretrained weights, else 1e-3."""
    images_per_step: Count = 1
    """Images whose gradients are averaged for one optimizer step."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the split, the first weights, the order and the augmentation."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], BeforeValidator(_precision)] = (
        "auto"
    )
    """`auto` is bf16 on a GPU that has it, and fp32 elsewhere. Weights stay in float32."""


class Memory(Section):
    device: Size | None = None
    """The budget on the GPU (or for tiles on a CPU), such as `24GB`. By default, a share of what is free."""
    host: Size | None = None
    """The budget for feature maps kept in RAM. By default, a share of what is free."""
    scratch: Switch | None = None
    """The folder for feature maps that fit in neither; `false` forbids it. By default, the system's temporary folder."""
    tile: Count | None = None
    """Forces tiles of about this many pixels a side, for tests."""


class Config(Section):
    task: Literal["classification"]
    """What to learn."""
    data: Data
    model: Model = Field({}, validate_default=True)
    train: Train = Train()
    memory: Memory = Memory()
    output: Location
    """The run folder. By default `runs/<config name>`, under the current folder."""
