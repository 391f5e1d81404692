"""Reads the model cards and checkpoints of formats 1 to 3 as those of today's format.

Nothing here may follow a change of the defaults: it says what earlier runs were trained with.
Format 4 only adds to format 3: where a run lacks a field, its default gives the earlier behaviour.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gigatrain.config.schema import Config
from gigatrain.config.spec import flattened, portable_settings, with_augment_keys
from gigatrain.data.cases import Case
from gigatrain.data.cells import LITERAL_MISSING
from gigatrain.store.card import ModelCard
from gigatrain.tasks import Task
from gigatrain.tasks.segmentation.task import Segmentation
from gigatrain.text import relative

Fields = dict[str, Any]

# Fixed defaults. A run that has one of these keeps it, even if the default is another by now.
_DEFAULTS = {
    "model.pooling": "attention",
    "model.heads": 1,
    "model.standardize": False,
    "train.epochs": 10,
    "train.optimizer": "adamw",
    "train.schedule": "constant",
    "train.warmup": 0,
    "train.images_per_step": 1,
    "train.freeze_epochs": 0,
    "train.balance": False,
    "train.seed": 0,
    "train.precision": "auto",
    "model.tune": "all",
    "model.lora_rank": 8,
    "model.pool_background": False,
    "data.background": "auto",
    "data.intensity": "auto",
    "data.intervals": 4,
    "data.outside": "background",
    "data.mask_axes": "auto",
    "data.annotation_origin": "auto",
    "data.repeats": "refuse",
    "data.val_fraction": 0.2,
    "data.alpha": "opacity",
    "data.markers": "keep",
    "translation.loss": "l1",
    "translation.identity": 0.5,
    "translation.critic_width": 64,
}
_AUGMENTATIONS: dict[str, Fields] = {
    "slide": {"flip": True, "turn": True, "stain": 0.1, "colour": 0.1},
    "picture": {"rotate": 5, "scale": 0.1, "gamma": 0.1},
    "xray": {"rotate": 5, "scale": 0.1, "gamma": 0.2},
    "ct": {"rotate": 10, "scale": 0.1},
    "volume": {"rotate": 10, "scale": 0.1, "gamma": 0.2},
}
_STRENGTHS = "rotate scale stain colour gamma noise blur brightness contrast low_resolution"
# The fields of format 1's tasks, their targets and their covariates.
_TASK_FIELDS = """classes bags covariates name categories mean std multilabel grades ends baseline
numbers outside regions kind channels dtype limits targets task"""


def card(fields: Fields) -> Fields:
    if fields["format"] > 2:
        return fields
    return {"literal_table": True} | fields | {
        "targets": _task(fields["task"], fields["targets"]),
        "preprocessing": _preprocessing(fields["preprocessing"]),
    }  # fmt: skip


def _preprocessing(fields: Fields) -> Fields:
    """Old preprocessing fields in today's format. A missing orientation means "stored"."""
    return fields | {"orientation": fields.get("orientation") or "stored"}


def _task(name: str, fields: Fields) -> Fields:
    """Old task fields in today's format.

    Format 1 stored thresholds, but predicted at 0.5. Its masks were on the model's grid.
    """
    if name == "mixed":
        targets = [t | {"task": _task(t["kind"], t["task"])} for t in fields["targets"]]
        return fields | {"targets": targets}
    if name == "classification":
        applied = fields.get("applies_thresholds", False)
        thresholds = fields.get("thresholds", {}) if applied else {}
        return fields | {"thresholds": thresholds, "chooses_thresholds": applied}
    if name == "segmentation":
        return {"own_grid": False, "blind_validation": False} | fields
    return fields


def left_open(config: Config, stored: ModelCard) -> Fields:
    """The values that a run's config.yaml left open, by their dotted keys."""
    if stored.format > 2:
        return {}
    lacking = {key: value for key, value in _DEFAULTS.items() if key not in config.given}
    settings = flattened(portable_settings(config, config.data.table.parent)) | lacking
    return lacking | _decided(settings, stored.preprocessing.kind, stored.preprocessing.rank)


def _decided(settings: Fields, kind: str, rank: int) -> Fields:
    """The values that formats 1 and 2 decided anew in each command, and never stored."""
    get, task = settings.get, settings["task"]
    translation, crop, crops = get("translation.kind"), get("data.crop"), get("data.crops")
    adversarial = get("translation.adversarial")
    adversarial = (
        (0.1 if translation == "unpaired" else 0.0) if adversarial is None else adversarial
    )
    is_sgd, is_segmentation = get("train.optimizer") == "sgd", task == "segmentation"
    rate = 2e-4 if adversarial else 1e-3
    if get("model.pretrained") or get("model.start_from") or get("data.features"):
        rate = 1e-4
    batch_size = get("train.batch_size") or (2 if crops and is_segmentation else 1)
    classes = [get("data.outside"), *map(str.lower, (get("data.labels") or {}).values())]
    on_labels = crop and is_segmentation and (crops or batch_size > 1 or "ignore" in classes)
    defaults: Fields = {
        "translation.adversarial": adversarial,
        "train.lr": 10 * rate if is_sgd else rate,
        "train.beta1": 0.5 if adversarial else 0.9,
        "train.patch_encoder_share": 0.1,
        "train.weight_decay": 1e-4 if is_sgd else 0.01,
        "train.batch_size": batch_size,
        "train.deep_supervision": bool(settings["model.args"].get("deep_supervision")),
        "data.crops": 1,
        "data.crop_foreground": 1 / 3 if on_labels else 0.0,
    }
    if is_segmentation or task == "translation":
        suits = rank == 3 if is_segmentation else translation != "reconstruction"
        defaults["model.norm"] = "instance" if suits and not crop else "none"
    if get("data.augment"):
        augment = {"flip": False, "turn": False} | dict.fromkeys(_STRENGTHS.split(), 0.0)
        if task != "translation" or kind == "slide":
            augment |= _AUGMENTATIONS[kind]
        if task == "translation":
            augment |= {"stain": 0.0, "colour": 0.0}
        defaults |= {f"data.augment.{name}": value for name, value in augment.items()}
    values = {key: value for key, value in defaults.items() if get(key) is None}
    if not crop:  # crops were never chosen from the data
        values["data.crop"] = None
    elif isinstance(crop, int):
        values["data.crop"] = [crop] * rank
    if translation == "reconstruction" and get("model.name") == "generator":
        values["model.args"] = {"bottleneck": 8} | settings["model.args"]
    if get("data.foreground"):
        values["data.background"] = "skip"
    elif get("data.background") == "auto" and (kind != "slide" or task == "translation"):
        values["data.background"] = "keep"
    return values


def notes(stored: Fields) -> Fields:
    """A checkpoint's notes. Those of format 1 lack what the functions below find again."""
    stored = stored if stored["format"] > 2 else _as_format_3(stored)
    spec = stored["spec"]
    if "data.boxes" in spec or spec["task"] == "segmentation":
        return stored
    # No other task read data.mask, whatever its value.
    return stored | {"spec": spec | {"data.mask": None}, "idle_mask": spec.get("data.mask")}


def has_idle_mask(stored: ModelCard) -> bool:
    """Whether the data.mask in a run's config.yaml was never read."""
    return stored.format < 4 and stored.task != "segmentation"


def _as_format_3(stored: Fields) -> Fields:
    if stored["format"] == 1:  # one mapping had the settings, the preprocessing and the cases
        settings = stored["identity"]
        parts = ((*key.partition("."), value) for key, value in settings.items())
        preprocessing = {key: v for section, _, key, v in parts if section == "preprocessing"}
        stored = stored | {"literal_table": True, "pretrained": settings.get("pretrained weights")}
        classes = settings["classes"]
    else:
        settings, preprocessing = stored["settings"], stored["preprocessing"]
        classes = stored["task"]["classes"]
    settings = _DEFAULTS | with_augment_keys(settings)
    decided = _decided(settings, preprocessing["kind"], preprocessing["rank"])
    defaults = {key for key, value in settings.items() if value == _DEFAULTS.get(key)}
    defaults |= decided.keys() - {"data.crop"} | {"data.augment", "model.batchnorm"}
    return stored | {
        "spec": settings | decided,
        "defaults": sorted(defaults),
        "preprocessing": _preprocessing(preprocessing),
        "classes": classes,
    }


def resumed_task(stored: Fields, name: str, found_again: Callable[[], Fields]) -> Fields:
    """The fields of a checkpoint's task. In format 1, only the card or the data had them."""
    if stored["format"] > 2:
        return stored["task"]
    fields = stored["task"] if stored["format"] == 2 else _of_format_1(found_again())
    return _task(name, {key: value for key, value in fields.items() if key != "classes"})


def _of_format_1(value: Any, is_mapping: bool = False) -> Any:
    """A task's fields without the later ones. `is_mapping` is for keys that the user chose."""
    if isinstance(value, dict) and not is_mapping:
        names = filter(_TASK_FIELDS.split().__contains__, value)
        return {name: _of_format_1(value[name], name in ("numbers", "regions")) for name in names}
    return list(map(_of_format_1, value)) if isinstance(value, list) else value


def best_records(stored: Fields, best: Sequence[Any], task: Task) -> list[tuple[float, Fields]]:
    """The best epoch's losses and records. Records were bare arrays, and in format 1's notes."""

    def named(record: Any) -> Fields:
        if isinstance(record, dict):
            return record
        if isinstance(task, Segmentation):
            rows = (row[task.channels.first_scored :] for row in record)
            return dict(zip(("correct", "predicted", "labelled"), rows, strict=True))
        if task.outputs.dense:
            return dict(zip(("absolute", "squared"), record, strict=True))
        return {"scores": record, "thresholds": [0.5] * len(record)}

    return [
        (loss, named(record))
        for loss, record in (stored["best"] if stored["format"] == 1 else best)
    ]


class Described(NamedTuple):
    now: list[str]  # the text of each case of the table; empty if the run had no such case
    before: list[str]
    splits: list[str]


def described_cases(stored: Fields, cases: Sequence[Case], folder: Path) -> Described | None:
    """Match the cases to format 1's text for each, which includes its split. None if newer.

    A text cannot be taken apart, since a label may be `test`. So each split is tried.
    """
    if stored["format"] > 1:
        return None
    before = [text for key, text in stored["identity"].items() if key.startswith("case ")]
    result, known = Described([], before, []), set(before)
    for case in cases:
        splits = {_case_text(replace(case, split=s), folder): s for s in ("train", "val", "test")}
        result.now.append(text := next((text for text in splits if text in known), ""))
        result.splits.append(splits.get(text, ""))
    return result


def _case_text(case: Case, table_folder: Path) -> str:
    if len(case.images) > 1:
        return " + ".join(_case_text(part, table_folder) for part in case.parts)
    image = case.only_image
    parts = [
        *(*image.paths, case.labels, case.patient, case.split),
        *(image.mask, image.target, image.foreground),
        *(case.group, image.source_spacing, image.orientation),
        *(case.bag, tuple("" if c.casefold() in LITERAL_MISSING else c for c in case.covariates)),
    ]
    named = (relative(p, table_folder) if isinstance(p, Path) else p for p in parts)
    return ", ".join(";".join(map(str, p)) if isinstance(p, tuple) else str(p) for p in named if p)
