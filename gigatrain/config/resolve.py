"""Every default that depends on other keys, on the data or on the network.

Fixed defaults stand in the schema, and the choices for each kind of task in `recipes`. A run stores
the values that it got here, so a change to them never changes a stored run.
"""

from typing import Any

from gigatrain.config.conditions import DENSE_TASKS, POOLED_TASKS, DataSummary
from gigatrain.config.keys import given_keys
from gigatrain.config.model_names import POOLING
from gigatrain.config.presets import find_preset
from gigatrain.config.recipes import dense, pooled
from gigatrain.config.recipes.augmentation import usual_augmentation
from gigatrain.config.schema import Augment, Config, Model
from gigatrain.config.spec import DataSpec, RunSpec, TrainSpec, TranslationSpec
from gigatrain.errors import Error

_CROPS_ON_LABELS = 1 / 3
_BOTTLENECK = 8  # channels of an autoencoder, at a quarter of the resolution
_PATCH_ENCODER_RATE = 0.1  # of train.lr: pretrained transformers need smaller steps than a new head


def default_model(task: str) -> str:
    return {"segmentation": "unet", "translation": "generator"}.get(task, "resnet18")


def with_defaults(config: Config) -> Config:
    """The config with those defaults that need no data, such as the model of each task."""
    given, data, model = given_keys(config), config.data, config.model
    name = POOLING if data.features else default_model(config.task)
    model = model.model_copy(update={"name": model.name or name})
    model.pretrained = _or(model.pretrained, model.is_published)
    if (preset := find_preset(model.name)) and not (data.mpp or data.spacing or data.scale):
        data = data.model_copy(update={"mpp": preset.mpp})
    if config.task == "segmentation" and not data.boxes:
        data = data.model_copy(update={"mask": data.mask or "mask"})
    elif data.mask == "mask" and (data.boxes or data.features or config.task == "translation"):
        data = data.model_copy(update={"mask": None})  # which a run's config.yaml may list
    # Features can be kept only of images that are the same in every epoch.
    is_frozen = config.task in POOLED_TASKS and model.tune == "none" and not model.is_whole_network
    if (data.features or is_frozen) and "data.augment" not in given:
        data = data.model_copy(update={"augment": False})
    return config.model_copy(update={"data": data, "model": model}).with_given(given)


def resolve(
    config: Config, summary: DataSummary, inherited: dict[str, Any] | None = None
) -> RunSpec:
    """The config with the defaults that suit such data, unless they are `inherited` from a run."""
    recipe = pooled.recipe if config.task in POOLED_TASKS else dense.recipe
    config = _filled(config, recipe(config, summary) | (inherited or {}))
    translation = _translation(config)
    train = _train(config, has_critic=translation.adversarial > 0)
    is_new_translator = config.task == "translation" and not config.model.pretrained
    spec = RunSpec.model_construct(
        task=config.task,
        data=_data(config, summary, train.batch_size),
        model=_model(config, summary),
        train=train,
        translation=translation,
        memory=config.memory,
        output=config.output,
        summary=summary,
        input_statistics=(0.5, 0.5) if is_new_translator else None,
    )
    return spec.with_given(config.given).with_literal_table(config.data.literal)


def with_network(spec: RunSpec, built: Model, is_patch_encoder: bool) -> RunSpec:
    """The spec with the values that only the network could tell. `built` has its settings."""
    model, train = spec.model, spec.train
    if (
        is_patch_encoder
        and (model.pretrained or model.start_from)
        and model.tune not in ("lora", "none")
    ):
        rate = train.backbone_lr or train.patch_encoder_share * train.lr
        train = train.model_copy(update={"backbone_lr": rate})
    model = model.model_copy(update={k: getattr(built, k) for k in ("patch", "multiple", "heads")})
    return spec.model_copy(update={"model": model, "train": train})


def _filled(config: Config, values: dict[str, Any]) -> Config:
    """The config with those of a recipe's values whose keys the user has not given."""
    for key in values.keys() - config.given:
        section, _, name = key.partition(".")
        filled = getattr(config, section).model_copy(update={name: values[key]})
        config = config.model_copy(update={section: filled})
    return config


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value


def _translation(config: Config) -> TranslationSpec:
    given = config.translation
    weight = _or(given.adversarial, 0.1 if given.kind == "unpaired" else 0.0)
    return TranslationSpec.model_construct(**dict(given) | {"adversarial": weight})


def _train(config: Config, has_critic: bool) -> TrainSpec:
    given, model = config.train, config.model
    rate = 2e-4 if has_critic else 1e-3  # a lower rate and beta1 stabilise a GAN
    if model.pretrained or model.start_from or config.data.features:
        rate = 1e-4
    is_sgd, in_batches = (
        given.optimizer == "sgd",
        config.data.crops and config.task == "segmentation",
    )
    chosen = {
        "lr": given.lr or (10 * rate if is_sgd else rate),
        "beta1": 0.5 if has_critic else 0.9,
        "patch_encoder_share": _PATCH_ENCODER_RATE,
        "weight_decay": _or(given.weight_decay, 1e-4 if is_sgd else 0.01),
        "batch_size": given.batch_size or (2 if in_batches else 1),
        "deep_supervision": _or(given.deep_supervision, bool(model.args.get("deep_supervision"))),
    }
    return TrainSpec.model_construct(**dict(given) | chosen)


def _model(config: Config, summary: DataSummary) -> Model:
    model, chosen = config.model, dict[str, Any]()
    reconstructs = config.translation.kind == "reconstruction"
    if config.task in DENSE_TASKS and not model.norm:
        suits = summary.rank == 3 if config.task == "segmentation" else not reconstructs
        chosen["norm"] = "instance" if suits and not config.data.crop else "none"
    if reconstructs and model.name == "generator":
        chosen["args"] = {"bottleneck": _BOTTLENECK} | model.args
    return model.model_copy(update=chosen)


def _data(config: Config, summary: DataSummary, batch_size: int) -> DataSpec:
    given, rank = config.data, summary.rank
    crop = given.crop or None
    crop = (crop,) * rank if isinstance(crop, int) else crop
    if crop and len(crop) != rank:
        raise Error(f"data.crop: give one number, or one for each of the {rank} axes.")
    if given.patches and not given.features and rank != 2:
        raise Error("data.patches is for 2D images. For volumes, set data.crop.")
    if given.side and rank != 2:
        raise Error("data.side is for mammograms, and these are volumes. Leave it out.")
    classes = (given.outside, *(name.lower() for name in (given.labels or {}).values()))
    follows_labels = config.task == "segmentation" and (
        given.crops or batch_size > 1 or "ignore" in classes
    )
    chosen = {
        "crop": crop,
        "crops": given.crops or 1,
        "crop_foreground": _or(
            given.crop_foreground, _CROPS_ON_LABELS if crop and follows_labels else 0.0
        ),
        "augment": _augment(config, summary) if given.augment else False,
        "background": _background(config, summary),
    }
    return DataSpec.model_construct(**dict(given) | chosen)


def _background(config: Config, summary: DataSummary) -> str:
    """The value of `data.background`. Slides keep `auto`, which skips glass in brightfield."""
    if config.data.foreground:
        return "skip"
    if config.data.background != "auto":
        return config.data.background
    return "auto" if summary.kind == "slide" and config.task != "translation" else "keep"


def _augment(config: Config, summary: DataSummary) -> Augment:
    given = config.data.augment
    settings = given.model_dump(exclude_none=True) if isinstance(given, Augment) else {}
    augment = Augment.model_validate(usual_augmentation(config.task, summary) | settings)
    if isinstance(augment.flip, tuple) and not set(augment.flip) <= set(range(summary.rank)):
        raise Error(f"data.augment.flip: these images have the axes 0 to {summary.rank - 1}.")
    return augment
