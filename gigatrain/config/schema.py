"""The one schema of a run's settings."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from gigatrain.config import conditions as only
from gigatrain.config.model_names import (
    BUILT_IN,
    TRANSFORMER,
    WEIGHTED,
    Factory,
    absolute_name,
    parse_code,
    parse_model_name,
)
from gigatrain.config.values import (
    Columns,
    Count,
    Location,
    Pattern,
    Positive,
    Precision,
    Section,
    Share,
    Size,
    Switch,
    Text,
    Weight,
    Window,
    beside_config,
    names_published_folds,
)
from gigatrain.text import as_number


def _task_name(name: Any) -> Any:
    if not isinstance(name, str) or name not in only.TASKS:
        *others, last = map(repr, only.TASKS)
        raise ValueError(f"It should be {', '.join(others)} or {last}")
    return name


TaskName = Annotated[str, BeforeValidator(_task_name)]


class Augment(Section):
    """Settings that are not given take a default that depends on the kind of image."""

    flip: bool | tuple[int, ...] | None = None
    """Mirror at random: `true` along any axis, or along those listed, counted from 0."""
    turn: bool | None = None
    """Quarter turns, within the plane of the last two axes."""
    rotate: Annotated[float, Field(ge=0, le=180)] | None = None
    """The largest rotation in that plane, in degrees."""
    scale: Share | None = None
    """The largest change of size, as a fraction."""
    stain: Share | None = None
    """The largest change of haematoxylin and of eosin, as a fraction."""
    colour: Share | None = None
    """The largest change of saturation and tint, as a fraction."""
    gamma: Share | None = None
    """The largest change of gamma, as a fraction."""
    noise: Weight | None = None
    """The largest standard deviation of Gaussian noise, in units of the network's input."""
    blur: Annotated[float, Field(ge=0, le=8)] | None = None
    """The largest standard deviation of a Gaussian blur, in pixels."""
    brightness: Weight | None = None
    """The largest shift of a channel, in units of the network's input."""
    contrast: Share | None = None
    """The largest change of a channel's contrast, as a fraction."""
    low_resolution: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The largest fraction of the resolution that is lost by shrinking the image and enlarging it again."""


class Standardised(Section):
    """nnU-Net's rule for CT."""

    window: Window
    """The lower and upper limit that values are clipped to."""
    mean: Annotated[float, Field(allow_inf_nan=False)]
    """The mean that is subtracted after clipping."""
    std: Positive
    """The standard deviation that values are then divided by."""


Rule = (
    Literal["auto", "ct", "display", "percentiles", "zscore", "minmax", "none"]
    | Window
    | Standardised
)


def _listed(value: Any) -> Any:
    return value if isinstance(value, (list, tuple)) else [value]


def _folds(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, Path):
        return beside_config(value, info)
    if isinstance(value, str) and value and as_number(value) is None:
        is_path = names_published_folds(value, info.context or Path.cwd())
        return beside_config(Path(value), info) if is_path else value
    if (number := as_number(str(value))) is None or number % 1 or number < 2:
        raise ValueError("Give a whole number from 2, or the name of a column, or a path")
    return int(number)


def _fold(value: Any) -> Any:
    if str(value).lower() == "all":
        return "all"
    if (number := as_number(str(value))) is None or number % 1 or number < 0:
        raise ValueError("Give a whole number from 0, or all")
    return int(number)


def _of_one_column(kind: str) -> str:
    if kind == "survival":
        raise ValueError("Give survival as data.time, with data.event or data.censored")
    return kind


def _check_class_masks(masks: dict[str, str], has_regions: bool) -> None:
    if not masks or not all(masks.values()) or len(set(masks.values())) < len(masks):
        raise ValueError("In mask, give each class a column or a template of its own.")
    if taken := [name for name in masks if name.lower() in ("", "0", "background", "ignore")]:
        raise ValueError(f"In mask, '{taken[0]}' cannot be a class. Give it another name.")
    if has_regions:
        raise ValueError("With a mask for each class, classes overlap already. Leave out regions.")


class Data(Section):
    table: Location
    """A CSV, TSV or xlsx file with a row for each image. It may be in a .zip or .gz file."""
    image: str | Columns = "image"
    """The column of image paths, or a template such as `"images/{id}.tiff"`, where `{id:stem}` would be the cell without its extension. Both are relative to the table's folder. A list gives [a file for each channel](../how-to/volumes.md#several-files-as-channels)."""
    features: Annotated[str | None, only.POOLED.refused] = None
    """A column or template of [feature files](../how-to/features.md#training-on-feature-files), in place of images."""
    label: Annotated[str | Columns, only.LABELS] = "label"
    """The column of classes or numbers. A list of columns means multi-label, or several numbers."""
    time: Annotated[str | None, only.SURVIVAL.refused] = None
    """For [survival](../how-to/survival.md): the column of times to the event, or to the end of follow-up."""
    event: Annotated[str | None, only.SURVIVAL.refused] = None
    """The column that is 1 if the event happened, and 0 if not."""
    censored: Annotated[str | None, only.SURVIVAL.refused] = None
    """In place of `event`: the column that is 1 if it did not happen."""
    intervals: Annotated[Count, only.SURVIVAL] = 4
    """The number of time intervals, each with a hazard of its own and about the same number of events."""
    targets: Annotated[
        dict[Text, Annotated[only.TargetKind, AfterValidator(_of_one_column)]],
        only.for_tasks("mixed").refused,
    ] = {}
    """For `mixed`: the task of each column. With `time`, survival is a target too."""
    bag: Annotated[Columns | None, only.POOLED.refused] = None
    """One or more columns. Rows that agree in them are [one case](../how-to/bags.md), with its images pooled together: a patient's slides, an exam's views."""
    covariates: Annotated[Columns | None, only.POOLED.refused] = None
    """One or more columns of numbers or categories, which are concatenated to the pooled vector. Cells may be empty."""
    mask: Annotated[
        str | dict[Text, Text] | None, only.LABELLED.now_refused, only.PIXELS.now_refused
    ] = None
    """By default `mask` in segmentation. The column or template of label images or annotation files. Or a map with [one for each class](masks.md#a-file-for-each-class), where classes may overlap and an absent file means an absent class. A pooled task takes masks as [evidence for its labels](../how-to/evidence.md)."""
    boxes: Annotated[Location | None, only.LABELLED.refused, only.PIXELS] = None
    """In place of `mask`: [a table of findings](boxes.md), each with its image, its class, and a box, a circle or a point. In pixels, or for volumes in mm."""
    box_columns: Annotated[dict[Text, Text], only.BOXES] = {}
    """[The columns of that table](boxes.md#columns) whose names are not recognised, as in `{image: file, class: kind}`."""
    box_coordinates: Annotated[
        Literal["auto", "top_left", "bottom_left", "lps", "ras"], only.BOXES
    ] = "auto"
    """The corner that its pixels count from, or the directions of its mm. `auto` is `top_left`, `bottom_left` for MIAS's columns, and `lps` for volumes."""
    point_radius: Annotated[Positive, only.BOXES] = 5
    """The radius of the circle that a point in that table stands for, in its units."""
    unannotated: Annotated[Literal["auto", "background", "ignore"], only.ANNOTATED] = "auto"
    """What [an image without a mask or boxes](boxes.md#images-without-boxes) is: one with no finding (`background`), or one that nobody has annotated (`ignore`). `auto` is the first in segmentation, and the second in a pooled task."""
    target: Annotated[str, only.TRANSLATION.now_refused, only.TARGETS] = "target"
    """For translation: the column or template of the images to translate into."""
    labels: Annotated[
        Annotated[dict[Text, Text], Field(min_length=1)] | None, only.LABELLED.refused
    ] = None
    """A map from labels, mask values or annotation names to classes, or to `ignore`. Where shapes overlap, the smaller is painted over the larger."""
    mask_labels: Annotated[
        Annotated[dict[Text, Text], Field(min_length=1)] | None, only.POOLED.refused, only.ANNOTATED
    ] = None
    """In a pooled task, where `labels` is for the rows' labels: the same for masks and boxes."""
    regions: Annotated[
        Annotated[
            dict[Text, Annotated[tuple[Text, ...], Field(min_length=1), BeforeValidator(_listed)]],
            Field(min_length=1),
        ]
        | None,
        only.SEGMENTATION.refused,
    ] = None
    """[Overlapping classes](../how-to/segmentation.md#regions), each a list of mask values or class names."""
    outside: Annotated[Literal["background", "ignore"], only.ANNOTATED] = "background"
    """What a pixel is where no annotation is drawn."""
    mask_axes: Annotated[Literal["auto", "xy", "yx"], only.MASKS] = "auto"
    """The axis order of a NIfTI mask whose image has no position in space: `xy` as ITK writes it, or `yx` as a picture's array."""
    annotation_origin: Annotated[
        Literal["auto", "bounds", "image"], only.ANNOTATED, only.PLANAR
    ] = "auto"
    """Where GeoJSON and HALO coordinates count from: the slide's scanned area, or the image's corner. `auto` takes the only reading that fits, or stops."""
    where: dict[Text, Text | list[Text]] = {}
    """Use only rows whose column has this value, or one of these. `*` stands for any text."""
    repeats: Annotated[Literal["refuse", "highest"], only.LABELS] = "refuse"
    """What to do if the rows of one image have different labels."""
    patient: str | Literal[False] | None = None
    """The column of patient ids. By default [they are found](splits.md#patients) in the table, the names and DICOM's tags. `false` says that the rows are independent."""
    patient_pattern: Pattern | None = None
    """A regular expression that finds the patient id within that column, or else within the image's path."""
    score_by: Annotated[Columns | None, only.POOLED.refused] = None
    """One or more columns. Rows that agree in them are scored as one, by their mean prediction: a patient, or a breast."""
    split: str | None = None
    """The column that says `train`, `val` or `test`. By default, the column that holds these words, whatever its name."""
    val_fraction: Annotated[float, Field(ge=0, lt=1), only.NO_FOLDS, only.NO_VAL_ROWS] = 0.2
    """The share of each class's patients held out for validation, if the table names none."""
    folds: Annotated[int | str | Path, BeforeValidator(_folds)] | None = None
    """In place of `val_fraction`: divide all patients but those in `test` into this many folds, or as this column says. Or [published folds](../how-to/cross_validation.md#published-folds): a folder of CLAM's `splits_<k>.csv`, or nnU-Net's `splits_final.json`."""
    leaks: Annotated[Literal["refuse", "hold_out"], only.PUBLISHED] = "refuse"
    """What to do if a published fold has a patient in two of its splits. `hold_out` moves all that patient's cases to the held-out split."""
    fold: Annotated[int | Literal["all"], BeforeValidator(_fold)] = 0
    """The fold to validate on, counted from 0; or `all`, for a [cross-validation](../how-to/cross_validation.md)."""
    nested: bool = False
    """Keep the fold for testing, and validate on `val_fraction` of the other patients. Always so with `fold: all`."""
    mpp: Annotated[Positive | None, only.PIXELS] = None
    """The resolution to train at, in µm per pixel. By default a preset's own, or else [the median of the training images](../how-to/resolution.md)."""
    spacing: Annotated[Positive | tuple[Positive, ...] | Literal["stored"] | None, only.PIXELS] = (
        None
    )
    """The resolution to train at, in mm: one number, or one per axis. Volumes go from foot to head first, then from back to front. `stored` reads every image as it is, whatever its resolution."""
    scale: Annotated[Annotated[float, Field(gt=0, le=1)] | None, only.PIXELS] = None
    """For images that state no resolution: read them at [this share of their stored size](../how-to/resolution.md#images-without-a-resolution), such as `0.5`."""
    source_mpp: Annotated[Positive | str, Field(union_mode="left_to_right")] | None = None
    """The true resolution of level 0, whatever the files claim: a number, or a column."""
    source_spacing: Positive | tuple[Positive, ...] | str | Columns | None = None
    """The true spacing of the files in mm: a number or a column, or one for each of the file's axes."""
    orientation: Annotated[
        Literal["exif", "stored", "sform", "qform"] | None, only.PIXELS, only.EXIF, only.AFFINE
    ] = None
    """For pictures with an EXIF orientation, `exif` or `stored`. For NIfTI whose affines differ, `sform` or `qform`. By default `exif` and `sform`, and a command stops where [both readings fit](masks.md#files-with-two-readings)."""
    alpha: Literal["opacity", "channel"] = "opacity"
    """What the alpha channel of a picture holds: its opacity, or a channel like the others."""
    intensity: Annotated[Rule | Annotated[tuple[Rule, ...], Field(min_length=1)], only.PIXELS] = (
        "auto"
    )
    """How values are scaled: `auto`, [`ct`](formats.md#intensity), `display`, `percentiles`, `zscore`, `minmax`, `none`; a window, such as `[-1000, 400]` for CT; or `{window: [-200, 300], mean: 80, std: 40}`. A list of these has one for each channel. `auto` gives Hounsfield units a fixed window, or in segmentation [that of the labelled voxels](recipes.md#segmentation). With any other rule, the training images may be of [several kinds](formats.md#input-that-a-model-refuses)."""
    background: Annotated[Literal["auto", "skip", "keep"], only.PIXELS] = "auto"
    """`skip` sets glass, or air, to a constant and never reads it. `auto` does so on brightfield slides, except for translation."""
    markers: Literal["keep", "remove"] = "keep"
    """`remove` keeps only the breast of a mammogram's foreground, without its burned-in labels. It needs `background: skip`."""
    side: Annotated[Literal["left", "right"] | None, only.POOLED.refused, only.PIXELS] = None
    """Mirror each mammogram that needs it, so that the breast is at this edge of the picture."""
    foreground: Annotated[str | None, only.PIXELS] = None
    """A column or template of your own masks, at any resolution. Zero marks the background."""
    crop: Annotated[Count | tuple[Count, ...] | Literal[False] | None, only.PIXELS] = None
    """Train on [random crops](../how-to/segmentation.md#crops) of this size, or with `false` on whole images. In segmentation, by default [chosen from the data](recipes.md#segmentation). Validation takes whole images, or [windows](../how-to/segmentation.md#windows)."""
    crops: Annotated[Count | None, only.CROPS] = None
    """How many crops are drawn of each image in an epoch. By default one, or in segmentation [chosen from the data](recipes.md#segmentation)."""
    crop_foreground: Annotated[Share | None, only.SEGMENTATION.refused, only.CROPS] = None
    """The share of the crops that are placed on a label. By default [two thirds in 2D and a third in volumes](recipes.md#segmentation). If you set `data.crop` and `train.epochs`, it is a third, or 0 for [a single crop of each image](../how-to/segmentation.md#crops)."""
    crop_shift: Annotated[Share, only.SEGMENTATION.refused, only.CROPS] = 0
    """How far that label may lie from the crop's centre, as a share of the way to its edge. By default [chosen from the data](recipes.md#segmentation)."""
    patches: Annotated[Count | None, only.POOLED.refused] = None
    """Train on this many [random foreground patches](../how-to/baselines.md#random-patches) per image and epoch. Validation takes all."""
    augment: Annotated[bool | Augment, only.PIXELS] = True
    """Random augmentation, drawn for each image and epoch. A map sets the keys below. By default it is on, except where [features are computed once](../how-to/features.md)."""

    _literal: bool = False

    @property
    def literal(self) -> bool:
        """Whether the table's cells are taken literally. A stored run decides this, and no key.

        A word such as `unknown` is then a class, `1.250` is 1.25, and no split column is sought.
        """
        return self._literal

    @property
    def source(self) -> str:
        """What the network's inputs are read from; a key of `data.inputs.SOURCES`."""
        return "features" if self.features else "pixels"

    @property
    def inputs(self) -> str | tuple[str, ...]:
        """The columns or templates of those files."""
        return self.features or self.image

    def with_literal(self, literal: bool) -> Self:
        data = self.model_copy()
        data._literal = literal
        return data

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        for prefix in ("", "source_"):
            if getattr(self, f"{prefix}mpp") and getattr(self, f"{prefix}spacing"):
                raise ValueError(f"Give either {prefix}mpp or {prefix}spacing, not both.")
        if self.scale and (self.mpp or self.spacing not in (None, "stored")):
            raise ValueError("Give either scale or a resolution (mpp or spacing), not both.")
        if self.markers == "remove" and (self.background != "skip" or self.foreground):
            raise ValueError("markers: remove needs background: skip, and no foreground masks.")
        if self.foreground and self.background == "keep":
            raise ValueError("With background: keep, the foreground masks would do nothing.")
        if isinstance(self.image, tuple) and len(set(self.image)) < len(self.image):
            raise ValueError("image names one file twice. Give each channel its own.")
        if self.boxes and (self.regions or self.mask not in (None, "mask")):
            raise ValueError("With boxes, leave out mask and regions.")
        if isinstance(self.mask, dict):
            _check_class_masks(self.mask, bool(self.regions))
        self.nested = self.nested or self.fold == "all"
        if self.nested and not self.folds:
            raise ValueError("Set folds too: a number, such as 5, or a column.")
        if (
            self.fold != "all"
            and not isinstance(self.folds, (str, Path))
            and self.fold >= (self.folds or 1)
        ):
            raise ValueError("Set folds to more than fold, which counts from 0.")
        return self


def _tune(value: Any) -> Any:
    if value in ("all", "none", "lora") or (type(value) is int and value > 0):
        return value
    raise ValueError("Give all, none, lora, or a number of blocks from 1")


def _absolute(name: str, info: ValidationInfo) -> str:
    return absolute_name(name, info.context or Path.cwd())


def _absolute_code(name: str, info: ValidationInfo) -> str:
    return _absolute(name, info) if ":" in name else name


def _pooling(name: Any) -> Any:
    if not (isinstance(name, str) and (name in (*WEIGHTED, TRANSFORMER) or ":" in name)):
        names = ", ".join(map(repr, (*WEIGHTED, TRANSFORMER)))
        raise ValueError(f"It should be {names} or a factory, as in file.py:factory")
    return name


Code = Annotated[str, AfterValidator(_absolute_code)]
ModelName = Annotated[str, AfterValidator(_absolute)]


class Model(Section):
    name: Annotated[ModelName, only.BACKBONE] = ""
    """The network. By default `resnet18`. A timm model or torchvision CNN; [an encoder](../how-to/encoders.md): `hf-hub:owner/name`, `owner/name`, a folder or a preset; `file.py:factory` or `package.module:factory`; or built in: `tiny`, `pooling` (for feature files), `unet` (for segmentation, whose default is [chosen from the data](recipes.md#segmentation)) or `generator` (for translation)."""
    backbone: Annotated[ModelName | None, only.POOLED.refused, only.PIXELS] = None
    """In place of `name`: a factory for the backbone alone, under the built-in pooling."""
    args: dict[str, Any] = {}
    """Keyword arguments for the factory, the backbone or the built-in network."""
    pretrained: Switch | None = None
    """`true`, `false`, a weights file, or a folder with a copy of a hub model. By default, true for a published backbone."""
    start_from: Location | None = None
    """A run folder, whose weights are all taken where names and shapes agree; or [nnU-Net's results folder](../how-to/nnunet.md#fine-tuning)."""
    partial_weights: bool = False
    """Continue even if the weights [fit the network only in part](models.md#weights)."""
    patch: Annotated[Count | None, only.LABELLED.refused, only.PIXELS] = None
    """Run the backbone on each patch of this size. Automatic for a network of fixed input size."""
    tune: Annotated[Literal["all", "none", "lora"] | int, BeforeValidator(_tune), only.TUNABLE] = (
        "all"
    )
    """What is trained of the backbone: `all`, `none`, `lora`, or a number of last blocks."""
    lora_rank: Annotated[Count, only.LORA] = 8
    """The rank of LoRA's adapters."""
    standardize: Annotated[bool, only.POOLED, only.OWN_POOLING] = False
    """Give each feature a mean of 0 and a standard deviation of 1 before pooling, as measured before training. By default [chosen from the data](recipes.md)."""
    pooling: Annotated[Code, BeforeValidator(_pooling), only.POOLED, only.OWN_POOLING] = "attention"
    """How a case's feature vectors become one: `attention`, `mean`, `max`, or [an aggregator](../how-to/aggregators.md): `transformer`, `file.py:factory` or `package.module:factory`."""
    heads: Annotated[Count, only.POOLED, only.OWN_POOLING, only.ATTENTION] = 1
    """Heads of the attention pooling. Each pools its own share of the features. By default [chosen from the data](recipes.md)."""
    pool_background: Annotated[bool, only.POOLED, only.OWN_POOLING, only.SKIPPING] = False
    """Whether skipped background takes part in the pooling. With z-scores it always does."""
    batchnorm: Literal["frozen", "train"] | None = None
    """`frozen` keeps the stored statistics, and `train` uses those of each image or batch. By default, new layers that get batches are [in train mode](models.md#batchnorm), and so is the pretrained ResNet of a 2D segmentation on crops."""
    norm: Annotated[
        Literal["instance", "layer", "batch", "none"] | None,
        only.DENSE.refused,
        only.BUILT_HERE,
        only.UNPLANNED,
    ] = None
    """The normalisation layers of a U-Net or generator. Segmentation has by default `instance` [for volumes](../how-to/segmentation.md#the-network), and `batch` in the decoder of a pretrained encoder that gets four or more crops at once. Translation has `instance`, except on crops and in reconstruction. Otherwise it is `none`. `layer` is over each pixel's channels."""
    decoder: Annotated[Literal["full", "light"], only.SEGMENTATION.refused, only.BUILT_HERE] = (
        "full"
    )
    """The [decoder](../how-to/segmentation.md#the-network) of a timm CNN. By default `light` if that is pretrained. A patch encoder's is always light."""
    multiple: Annotated[Count | tuple[Count, ...] | None, only.DENSE] = None
    """A factory's network gets its input padded to a multiple of this, and its output cropped back. By default it is found by trial."""

    @property
    def is_factory(self) -> bool:
        return bool(self.name) and isinstance(parse_model_name(self.name), Factory)

    @property
    def is_whole_network(self) -> bool:
        """Whether a factory makes all of the network, so that the built-in pooling is not used."""
        return self.is_factory and not self.backbone

    @property
    def has_aggregator(self) -> bool:
        """Whether the pooling is a module that gets all of a case's vectors at once."""
        return self.pooling not in WEIGHTED and not self.is_whole_network

    @property
    def factories(self) -> dict[str, str]:
        """The user's code that building the network runs, by its key."""
        named = {"name": self.name} if self.is_factory else {}
        is_code = self.has_aggregator and parse_code(self.pooling)
        return named | ({"pooling": self.pooling} if is_code else {})

    @property
    def is_published(self) -> bool:
        return not self.is_factory and self.name not in BUILT_IN

    @pydantic.model_validator(mode="before")
    @classmethod
    def _none_is_not_blank(cls, given: Any) -> Any:
        # YAML reads `None` and `null` as a blank, and the default is the opposite of `none`.
        if isinstance(given, dict) and given.get("tune", "") is None:
            raise ValueError(
                "tune has no value. Write all, none (in lower case), lora or a number."
            )
        return given

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.backbone:
            if self.name not in ("", self.backbone):
                raise ValueError("Give either name or backbone, not both.")
            self.name = self.backbone  # so that it is trusted and tracked as any factory is
            if not self.is_factory:
                raise ValueError("Write backbone as file.py:factory, or give it as name.")
        if self.patch and self.is_whole_network:
            raise ValueError("patch is for a backbone. Give the factory as backbone, not as name.")
        return self


class Train(Section):
    epochs: Count = 10
    """Passes over the training images. By default [chosen from the data](recipes.md)."""
    lr: Positive | None = None
    """The highest learning rate. By default [chosen from the data](recipes.md)."""
    backbone_lr: Annotated[Positive | None, only.PIXELS, only.TUNED] = None
    """The backbone's highest learning rate. By default `lr`, but a tenth of it for a pretrained patch encoder's own weights. A pretrained 2D encoder in segmentation gets [a rate of its own](recipes.md#segmentation)."""
    backward_samples: Annotated[Count | None, only.TUNED] = None
    """Run the backbone's backward on about this many cells of each image, [drawn by importance](../explanation/sampling.md). By default it is exact."""
    optimizer: Literal["adamw", "sgd", "muon"] = "adamw"
    """The optimizer. SGD has a momentum of 0.9. [Muon](../how-to/training.md#muon) needs fewer steps from random weights."""
    weight_decay: Weight | None = None
    """The optimizer's weight decay. By default 1e-4 for SGD, else 0.01."""
    schedule: Literal["constant", "cosine"] = "constant"
    """`cosine` lowers the learning rate to zero by the last step. By default [chosen from the data](recipes.md)."""
    warmup: Weight = 0
    """Epochs, or a part of one, over which the learning rate first rises from zero. By default [chosen from the data](recipes.md)."""
    clip: Positive | None = None
    """The largest norm of a step's gradient."""
    patience: Annotated[Count | None, only.VALIDATION] = None
    """Stop after this many epochs without a better validation result."""
    freeze_epochs: Annotated[int, Field(ge=0), only.PIXELS, only.TUNED] = 0
    """For this many epochs the backbone is not trained, and needs no backward pass."""
    balance: Annotated[bool, only.POOLED.refused] = False
    """Draw each epoch's images so that the classes are equally likely."""
    class_weights: Annotated[
        dict[Text, Weight], only.for_tasks("classification", "segmentation").refused
    ] = {}
    """For classification and segmentation: the weight of a class in the loss, where it is not 1."""
    loss: Code | None = None
    """[A built-in loss](../how-to/training.md#losses), `file.py:factory` or `package.module:factory`. By default, the task's own."""
    loss_args: dict[str, Any] = {}
    """Keyword arguments for the loss."""
    mask_weight: Annotated[Weight, only.POOLED.refused, only.ANNOTATED] = 1
    """In a pooled task: the weight of [the loss on masks or boxes](../how-to/evidence.md). With 0 there is no dense head, and they only serve `evaluate`."""
    deep_supervision: Annotated[bool | None, only.SEGMENTATION.refused] = None
    """Whether the network's further outputs are coarser logits, [each with a loss](../how-to/segmentation.md#deep-supervision). By default as `model.args.deep_supervision`."""
    batch_size: Annotated[Count | None, only.LABELLED.refused] = None
    """Crops, whole images of one size or cases of feature vectors that go through the network [together](../how-to/training.md#batches). By default [chosen from the data](recipes.md)."""
    images_per_step: Count = 1
    """Images, or batches, whose gradients are averaged for one optimizer step, counted across all devices."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed of the split, the initial weights, the order and the augmentation."""
    precision: Precision = "auto"
    """`auto` is bf16 on a GPU that has it, and fp32 elsewhere. `fastest` is bf16 on a CPU that has it, too. `fp32` is true float32, without TF32. Weights stay in float32. `predict` and `evaluate` [follow it](../how-to/training.md#precision)."""
    hours: Positive | None = None
    """The time for the command, with all its folds. The schedule is [shortened](../how-to/resume.md#time) to end within it. If you give `epochs`, the run stops then instead, with a checkpoint to resume from."""
    tensorboard: bool = False
    """Also log the metrics for TensorBoard, which needs the extra `gigatrain[tensorboard]`."""
    logger: Code | None = None
    """`file.py:factory` or `package.module:factory`, for [a function that gets each epoch's metrics](../how-to/training.md#loggers)."""
    logger_args: Annotated[dict[str, Any], only.LOGGER] = {}
    """Keyword arguments for the logger's factory."""
    checkpoint_minutes: Weight = 15
    """The minutes between checkpoints within an epoch. One is also saved after each epoch."""


class Translation(Section):
    kind: Literal["paired", "unpaired", "reconstruction"] = "paired"
    """`unpaired` trains a CycleGAN. `reconstruction` trains an autoencoder, and needs no targets."""
    loss: Annotated[Literal["l1", "mse"], only.DEFAULT_LOSS] = "l1"
    """The loss between output and target pixels."""
    adversarial: Weight | None = None
    """The weight of a PatchGAN's loss, added to the pixel loss. By default 0.1 if unpaired, else 0; pix2pix has 0.01."""
    identity: Annotated[Weight, only.UNPAIRED] = 0.5
    """If unpaired: the weight of the identity loss, which keeps an image that is in the target style unchanged."""
    critic_width: Annotated[Count, only.CRITIC] = 64
    """Channels of the PatchGAN's first layer."""


class Memory(Section):
    device: Size | None = None
    """The budget on the GPU (or for tiles on a CPU), such as `24GB`. By default, a share of what is free."""
    host: Size | None = None
    """The budget for feature maps and decoded pixels kept in RAM. By default, a share of what is free."""
    scratch: Switch | None = None
    """The folder for feature maps that fit in neither budget; `false` forbids it. By default, the system's temporary folder."""
    tile: Count | None = None
    """Forces tiles of about this many pixels a side, for tests."""


class Config(Section):
    task: TaskName
    """`classification`, `regression`, `survival`, `mixed`, `segmentation` or `translation`."""
    data: Data
    model: Model = Model()
    train: Train = Train()
    translation: Annotated[Translation, only.TRANSLATION.refused] = Translation()
    memory: Memory = Memory()
    output: Location
    """The run folder. By default `runs/<config name>`, under the current folder."""

    _given: frozenset[str] = frozenset()

    @property
    def given(self) -> frozenset[str]:
        """The dotted keys that the user wrote. All others have defaults."""
        return self._given

    def with_given(self, keys: Iterable[str]) -> Self:
        config = self.model_copy()
        config._given = frozenset(keys)
        return config

    def with_literal_table(self, literal: bool) -> Self:
        return self.model_copy(update={"data": self.data.with_literal(literal)})
