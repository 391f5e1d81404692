"""A run stores every value that it uses, so a later release's defaults never change it."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from torch.testing import assert_close

from gigatrain.config import resolve
from gigatrain.config.files import load_config, read_settings
from gigatrain.config.recipes import augmentation, dense, pooled
from gigatrain.config.schema import Config, Data, Model, Train, Translation
from gigatrain.errors import Error
from gigatrain.store import checkpoint
from gigatrain.store.run import Run
from gigatrain.train.trainer import Trainer
from tests.support.project import rows
from tests.support.stored import copy_stored, resumed_spec

LINE = "run.yaml data.mpp=4 train.weight_decay=0.5 train.warmup=0.5 data.augment.stain=0.3"
FIXED = [
    (Train, "schedule", "cosine"),
    (Train, "images_per_step", 2),
    (Train, "seed", 7),
    (Model, "pooling", "mean"),
    (Data, "val_fraction", 0.4),
    (Translation, "identity", 0.25),
]
CHOSEN = {"train.lr": 0.123, "train.epochs": 41, "train.schedule": "constant", "train.warmup": 0.7}
RECIPES = [
    (pooled, CHOSEN | {"train.batch_size": 3, "model.heads": 2, "model.standardize": True}),
    (dense, CHOSEN | {"train.batch_size": 3, "train.precision": "fastest"}),
]


@pytest.fixture(autouse=True)
def without_heatmaps_in_reports(monkeypatch):
    monkeypatch.setattr("gigatrain.train.trainer.Trainer.report_heatmaps", lambda _: None)


def rebuild_schema():
    for section in (Data, Model, Train, Translation, Config):
        section.model_rebuild(force=True)


@contextmanager
def later_defaults():
    """Other defaults than today's, in the schema, in `resolve` and in the recipes."""
    decide = resolve._train

    def train(config, has_critic):
        return decide(config, has_critic).model_copy(update={"beta1": 0.7})

    def changed(recipe, values):
        return lambda config, summary: recipe(config, summary) | values

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(resolve, "_train", train)
            patch.setattr(resolve, "_CROPS_ON_LABELS", 0.9)
            for module, values in RECIPES:
                patch.setattr(module, "recipe", changed(module.recipe, values))
            for kind in augmentation._BY_KIND:
                patch.setitem(augmentation._BY_KIND, kind, {"turn": True, "noise": 0.3})
            for section, name, value in FIXED:
                patch.setattr(section.model_fields[name], "default", value)
            rebuild_schema()
            for name in ("model", "train"):  # for a config without that section
                field = Config.model_fields[name]
                patch.setattr(field, "default", type(field.default)())
            rebuild_schema()
            yield
    finally:
        rebuild_schema()


@pytest.mark.parametrize(
    ("task", "chosen"), [("classification", RECIPES[0][1]), ("segmentation", RECIPES[1][1])]
)
def test_a_new_run_would_get_the_later_defaults(task, chosen, trained):
    """Without this, the tests below could pass with defaults that had not changed."""
    summary = replace(Run(trained(LINE)).card.preprocessing.summary, cases=4, size=(200, 200))
    Path("bare.yaml").write_text(f"task: {task}\ndata: slides.csv\n")
    today = resolve.resolve(load_config(Path("bare.yaml")), summary).values()
    with later_defaults():
        spec = resolve.resolve(load_config(Path("bare.yaml")), summary)
    for key, value in chosen.items():
        assert today[key] != spec.values()[key] == value
    assert (spec.train.beta1, spec.train.seed, spec.model.pooling) == (0.7, 7, "mean")
    assert (spec.data.augment.noise, spec.data.augment.flip) == (0.3, False)
    assert load_config(Path("run.yaml")).train.schedule == "constant"


def test_a_run_stores_the_values_that_were_left_open(trained):
    run = trained(LINE)
    settings, notes = read_settings(run / "config.yaml"), checkpoint.read(run).notes
    assert (settings["train"]["lr"], settings["model"]["pretrained"]) == (1e-3, False)
    augment = settings["data"]["augment"]
    assert (augment["flip"], augment["stain"], augment["noise"]) == (True, 0.3, 0)
    assert None not in augment.values()
    assert notes["format"] == Run(run).card.format == 4
    assert (notes["spec"]["train.lr"], notes["spec"]["train.beta1"]) == (1e-3, 0.9)
    assert {"train.lr", "data.augment.flip"} <= set(notes["defaults"])
    assert not {"train.weight_decay", "data.augment.stain"} & set(notes["defaults"])
    assert notes["spec"].items() <= Run(run).spec().values().items()


def test_later_defaults_train_a_run_alike_from_either_config(run):
    run(f"fit {LINE} train.epochs=3 output=runs/calm")
    folder, train = Path("runs/run"), Trainer._train

    def fit_until(last, line):
        def failing(trainer, epoch, progress):
            if epoch > last:
                raise Error("The power failed.")
            train(trainer, epoch, progress)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Trainer, "_train", failing)
            assert "The power failed." in run(f"fit {line}", fails=True)
        assert len(rows(folder / "metrics.csv")) == last

    fit_until(1, f"{LINE} train.epochs=3")
    with later_defaults():
        fit_until(2, f"{folder}/config.yaml")
        # That config.yaml gave every key. Those that the user left open still are.
        assert run(f"fit {LINE} train.epochs=3").startswith("epoch 3")
    resumed, calm = checkpoint.read(folder), checkpoint.read(Path("runs/calm"))
    assert_close(resumed.tensors, calm.tensors, rtol=0, atol=0)
    assert resumed.notes["spec"] == calm.notes["spec"]
    ours, theirs = (read_settings(path / "config.yaml") for path in (folder, Path("runs/calm")))
    assert all(ours[section] == theirs[section] for section in ("data", "model", "train"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("decay=0.5", "decay=0.25", "train.weight_decay was 0.5, and is 0.25"),
        ("train.weight_decay=0.5", "", "train.weight_decay was 0.5, and is 0.01"),
        ("train.warmup=0.5", "", "train.warmup was 0.5, and is 0.1"),
        ("data.mpp=4", "", "data.mpp was 4.0, and is None"),
        ("data.augment.stain=0.3", "", "data.augment.stain was 0.3, and is 0.1"),
        ("data.augment.stain=0.3", "data.augment=false", "data.augment was True, and is False"),
        ("yaml", "yaml train.lr=0.5", "train.lr was 0.001, and is 0.5"),
        ("yaml", "yaml train.clip=1", "train.clip was None, and is 1.0"),
        ("yaml", "yaml data.augment.flip=false", "data.augment.flip was True, and is False"),
    ],
)
def test_a_key_that_is_changed_added_or_removed_is_refused(old, new, message, trained):
    trained(LINE)
    with pytest.raises(Error, match=message):
        resumed_spec(LINE.replace(old, new))


def test_a_key_may_be_given_at_its_stored_value_and_some_may_change(trained):
    trained(LINE)
    spec = resumed_spec(f"{LINE} train.lr=1e-3 train.epochs=7 train.patience=2 memory.tile=64")
    assert (spec.train.lr, spec.train.epochs, spec.memory.tile) == (1e-3, 7, 64)


def test_folds_on_feature_files_go_on_from_the_configs_that_they_wrote(run):
    copy_stored("aacfe37/bags")
    Path("new.yaml").write_text("task: classification\ndata: {table: features.csv, features: file}")
    run("fit new.yaml data.folds=2 data.fold=all data.val_fraction=0 train.epochs=1 output=cv")
    written = read_settings(Path("cv/fold0/config.yaml"))
    with later_defaults():
        assert resumed_spec("cv/config.yaml data.fold=0 output=cv/fold0").train.lr == 1e-3
    run("fit cv/fold0/config.yaml")
    assert read_settings(Path("cv/fold0/config.yaml")) == written


@pytest.mark.parametrize(
    ("name", "lr"),
    [
        ("fa0cd86/crops", 0.02),
        ("fa0cd86/mixed", 0.01),
        ("aacfe37/threshold", 1e-3),
        ("aacfe37/bags", 1e-4),
        ("aacfe37/crops", 1e-3),
        ("aacfe37/critic", 2e-4),
    ],
)
@pytest.mark.parametrize("config", ["{0}.yaml output={0}", "{0}/config.yaml"])
def test_earlier_formats_keep_their_defaults(name, lr, config, run):
    line = config.format(folder := copy_stored(name))
    today, trained_with = resumed_spec(line).values(), Run(folder).spec().values()
    assert today["train.lr"] == trained_with["train.lr"] == lr
    with later_defaults():
        assert resumed_spec(line).values() == today
        assert Run(folder).spec().values() == trained_with
        assert Run(folder).spec().data == resumed_spec(line).data


@pytest.mark.parametrize("name", ["fa0cd86/factory", "aacfe37/threshold"])
def test_a_migrated_run_keeps_its_defaults_in_todays_format(name, run):
    line = "{0}.yaml output={0} train.epochs=3".format(folder := copy_stored(name))
    today = resumed_spec(line).values()
    with later_defaults():
        run(f"fit {line}")
        assert checkpoint.read(folder).notes["format"] == 4
        assert resumed_spec(line).values() == today


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("fa0cd86/crops", ", lr: 0.02", "", "train.lr was 0.02, and is 0.001"),
        ("aacfe37/crops", "epochs: 12", "lr: 0.02", "train.lr was 0.001, and is 0.02"),
        ("aacfe37/crops", ", crops: 2", "", "data.crops was 2, and is 1"),
        ("aacfe37/critic", ", critic_width: 2", "", "critic_width was 2, and is 64"),
        ("aacfe37/critic", "adversarial: 0.1, ", "", "adversarial was 0.1, and is 0.0"),
    ],
)
def test_earlier_formats_refuse_a_key_that_is_added_or_removed(name, old, new, message, run):
    config = Path(f"{(folder := copy_stored(name))}.yaml")
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(Error, match=message):
        resumed_spec(f"{config} output={folder}")


def test_a_key_that_is_newer_than_a_runs_config_is_not_chosen_by_a_recipe(run):
    stored = Run(copy_stored("format1/classification"))
    assert not {"model.heads", "model.standardize"} & stored.config().given
    trained_with = stored.spec().values()
    assert (trained_with["model.heads"], trained_with["model.standardize"]) == (1, False)
    with later_defaults():
        assert stored.spec().values() == trained_with
    assert stored.spec(["model.heads=2"]).model.heads == 2
