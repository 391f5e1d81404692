"""A results folder of nnU-Net v2, read as a run.

    nnUNetTrainer__nnUNetPlans__3d_fullres/
        plans.json  dataset.json  fold_0/checkpoint_final.pth  fold_1/...

The folder is an ensemble of its folds. A fold's folder or one of its checkpoints is one model.
"""

import json
import logging
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from gigatrain.config.files import apply_override, make_config
from gigatrain.config.model_names import NNUNET
from gigatrain.config.schema import Config, Model
from gigatrain.data.table import column_key, read_table
from gigatrain.errors import Error
from gigatrain.models.nnunet import read_checkpoint
from gigatrain.store import checkpoint, nnunet_plans
from gigatrain.store.card import ModelCard
from gigatrain.store.run import Run
from gigatrain.text import natural, read_text

log = logging.getLogger("gigatrain")

_PLANS, _DATASET, _FINAL = "plans.json", "dataset.json", "checkpoint_final.pth"


def _is_results(folder: Path) -> bool:
    """Whether the folder has plans and folds. Beside its predictions, nnU-Net leaves only plans."""
    return any(folder.glob("fold_*/*.pth")) or (
        (folder / _PLANS).is_file() and any(folder.glob("fold_*/"))
    )


def nnunet_run(path: Path) -> "NnunetRun | None":
    """The run at `path`, if that is a results folder, a part of one, or a data set's folder."""
    fold = path.parent if path.match("checkpoint_*.pth") and path.is_file() else path
    if fold.resolve().name.startswith("fold_") and _is_results(results := fold.resolve().parent):
        return NnunetRun(fold, results, fold / _FINAL if fold == path else path)
    if fold != path:
        raise Error(
            f"{path} is not in a fold's folder, such as fold_0, beside nnU-Net's {_PLANS} and "
            f"{_DATASET}. Give the folder that has them."
        )
    if not _is_results(path):
        inside = [plans.parent for plans in sorted(path.glob(f"*/{_PLANS}"))]
        if not (inside := list(filter(_is_results, inside))):
            if any(path.glob("fold_*/*.model")):
                raise Error(f"{path} is from nnU-Net v1. Only the models of v2 can be read.")
            return None
        if inside[1:]:
            raise Error(
                f"{path} has several models. Name one:" + "".join(f"\n  {p}" for p in inside)
            )
        return nnunet_run(inside[0])
    folds = _finished_folds(path)
    return NnunetRun(path, path, folds[0] / _FINAL, folds if folds[1:] else ())


def _finished_folds(results: Path) -> list[Path]:
    """The numbered folds that are finished, as in nnU-Net, or else the one trained on all cases."""
    folds = sorted(results.glob("fold_*/"), key=lambda path: natural(path.name))
    numbered = [fold for fold in folds if fold.name.removeprefix("fold_").isdecimal()]
    for choice in (numbered, [results / "fold_all"]):
        if finished := [fold for fold in choice if (fold / _FINAL).is_file()]:
            for fold in (fold for fold in choice if fold not in finished):
                log.warning("%s is left out, since it has no %s.", fold, _FINAL)
            return finished
    other = next(iter(sorted(results.glob("fold_*/*.pth"))), None)
    fix = f"Finish its training, or name a checkpoint: {other}" if other else "Train one first"
    raise Error(f"{results} has no fold with a {_FINAL}. {fix}.")


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Error(f"{path} does not exist. Copy it from where the model was trained.")
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError, RecursionError):
        raise Error(f"{path} is damaged. Copy it again.") from None


class NnunetRun(Run):
    has_table: ClassVar = False

    def __init__(
        self, path: Path, results: Path, weights: Path, folds: Sequence[Path] = ()
    ) -> None:
        self.path, self.has_folds, self._folds = path, bool(folds), folds
        self._results, self.weights_file = results, weights

    @cached_property
    def members(self) -> list[Run]:
        return [NnunetRun(fold, self._results, fold / _FINAL) for fold in self._folds] or [self]

    @cached_property
    def card(self) -> ModelCard:
        if self.has_folds:
            raise Error(f"{self} has a model for each fold. Name one, such as {self._folds[0]}.")
        plans, dataset = (_read_json(self._results / name) for name in (_PLANS, _DATASET))
        saved = read_checkpoint(self.weights_file)
        try:
            trainer = str(saved["trainer_name"])
            settings = nnunet_plans.configuration(plans, saved["init_args"]["configuration"])
            reading = nnunet_plans.preprocessing(plans, settings, dataset)
            assert reading.plans
            mirrored = saved.get("inference_allowed_mirroring_axes") or ()
            task = nnunet_plans.task(dataset, reading.plans, mirrored)
            model = Model(name=NNUNET, args=nnunet_plans.network_args(plans, settings, trainer))
        except nnunet_plans.Unsupported as reason:
            raise Error(
                f"{self} cannot be used: the model {reason}. Take another of its configurations, "
                "or predict with nnU-Net itself."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise Error(
                f"{self._results}: {_PLANS}, {_DATASET} or {self.weights_file.name} is not as "
                f"nnU-Net v2 writes it ({type(error).__name__}: {error}). Copy the folder again."
            ) from None
        if not nnunet_plans.is_stock_trainer(trainer):
            log.warning(
                "%s has the trainer %s, which is not one of nnU-Net's own. If that changes the "
                "network or its input, the masks will be wrong. Compare one with nnU-Net's.",
                *(self, trainer),
            )
        return ModelCard(
            format=checkpoint.FORMAT,
            gigatrain=version("gigatrain"),
            task="segmentation",
            classes=task.classes,
            targets=task.stored(),
            model=model,
            library=None,
            preprocessing=reading,
            epoch=0,
            literal_table=False,
        )

    def config(self, overrides: Sequence[str] = ()) -> Config:
        """A config for a table with `mask`, and with `image` or a column for each channel."""
        card = self.members[0].card
        data = {"table": ".", "crop": card.targets["windows"], "alpha": card.preprocessing.alpha}
        data["augment"] = {"flip": card.targets["mirror"] or False}
        model = {"name": card.model.name, "args": dict(card.model.args)}
        settings: dict[str, Any] = {"task": card.task, "data": data, "model": model, "output": "."}
        for override in overrides:
            apply_override(settings, override)
        channels, table = card.preprocessing.channel_files, Path(str(data["table"]))
        if channels and table.is_file():
            columns = set(map(column_key, read_table(table, ()).columns))
            if "image" not in columns or columns.issuperset(map(column_key, channels)):
                data.setdefault("image", channels)
        return make_config(settings, str(self), self.path.absolute())

    @cached_property
    def precision(self) -> str:
        """As in nnU-Net, a GPU predicts in half precision."""
        return "fp16"

    def stored_weights(self) -> dict[str, Tensor]:
        weights = read_checkpoint(self.weights_file)["network_weights"]
        reading = self.card.preprocessing
        if reading.plans and len(reading.plans.spacing) < reading.rank:  # see `on_slices`
            return {key: w.unsqueeze(2) if w.ndim == 4 else w for key, w in weights.items()}
        return weights
