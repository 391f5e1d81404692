"""The kinds of value that keys take, and the base of a section of keys."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from gigatrain.errors import Error
from gigatrain.text import as_path
from gigatrain.units import parse_bytes

CLAM_SPLITS, NNUNET_SPLITS = re.compile(r"splits_\d+\.csv"), "splits_final.json"


def names_published_folds(text: str, folder: Path) -> bool:
    """Whether a value of `data.folds` is a path that counts from `folder`, and not a column."""
    if re.match(r"(\.{0,2}|~)[/\\]|.*\.json$", text):
        return True
    if not os.path.isdir(path := folder / as_path(text)):  # noqa: PTH112  (which never raises)
        return False
    names = (file.name for file in path.glob("splits_*"))
    return "/" in text or any(
        name == NNUNET_SPLITS or CLAM_SPLITS.fullmatch(name) for name in names
    )


def beside_config(path: Path, info: ValidationInfo) -> Path:
    return Path(os.path.normpath((info.context or Path.cwd()) / as_path(str(path))))


def _size(size: str) -> str:
    try:
        if parse_bytes(size) and re.fullmatch(r"[\d. ]{1,5}", size):
            raise Error(f"{size} would be bytes. Add a unit, as in '{size}GiB'.")
    except Error as error:
        raise ValueError(str(error)) from None
    return size


def _precision(name: Any) -> Any:
    aliases = {"32": "fp32", "float32": "fp32", "16": "fp16", "float16": "fp16", "bfloat16": "bf16"}
    return aliases.get(str(name).lower(), str(name).lower())


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Give a number.")
    return value


def _text(value: Any) -> Any:
    return value if isinstance(value, (dict, list)) else "" if value is None else str(value)


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"It is no regular expression: {error}") from None
    return text


def _window(limits: tuple[float, float]) -> tuple[float, float]:
    if not limits[0] < limits[1]:
        raise ValueError("Give the lower limit first")
    return limits


Text = Annotated[str, BeforeValidator(_text)]
Columns = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
Window = Annotated[tuple[float, float], AfterValidator(_window)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Location = Annotated[Path, AfterValidator(beside_config)]
Switch = Annotated[bool | Location, Field(union_mode="left_to_right")]
Size = Annotated[str, AfterValidator(_size)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Pattern = Annotated[str, AfterValidator(_pattern)]
Precision = Annotated[
    Literal["auto", "fastest", "fp32", "bf16", "fp16"], BeforeValidator(_precision)
]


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
