"""A run folder as it is read: one trained model, or the folds of a cross-validation."""

import copy
import hashlib
import json
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from gigatrain.config.files import load_config, validate
from gigatrain.config.resolve import resolve
from gigatrain.config.schema import Config
from gigatrain.config.spec import RunSpec
from gigatrain.data.table import read_table
from gigatrain.errors import Error
from gigatrain.models.build import build
from gigatrain.store import checkpoint, migrate
from gigatrain.store.card import ModelCard
from gigatrain.store.trust import check_trusted
from gigatrain.tasks import Task
from gigatrain.tasks.network import Network, requirements
from gigatrain.text import printable, read_text, relative

log = logging.getLogger("gigatrain")

CONFIG, SPLITS = "config.yaml", "splits.csv"
CARD, WEIGHTS = Path("model", "model.json"), Path("model", "model.safetensors")
PRETRAINED = Path("model", "pretrained")  # where a user may put the weights that a run leaves out
FOLDS = "folds.json"  # marks a cross-validation


def fold_folder(run: Path, number: int) -> Path:
    return run / f"fold{number}"


class Run:
    """A run folder. A cross-validation has only `members`, which answer everything else."""

    has_table: ClassVar[bool] = True  # whether it knows the cases that it was trained on

    def __init__(self, path: Path) -> None:
        self.path, self.has_folds = path, (path / FOLDS).is_file()
        self.weights_file = path / WEIGHTS

    @staticmethod
    def at(path: Path) -> "Run":
        """The run at a path that the user gave: one of ours, or a model of nnU-Net."""
        from gigatrain.store.nnunet import nnunet_run  # which imports this module

        return nnunet_run(path) or Run(path)

    @classmethod
    def open(cls, path: Path) -> "Run":
        """Open a run. Raises unless the folder has a finished model, or one for each fold."""
        run = cls.at(path)
        for member in run.members:
            _ = member.card
        return run

    @classmethod
    def only(cls, parent: Path = Path("runs")) -> "Run":
        """The one run in a folder."""
        paths = [path.parents[1] for path in parent.glob(f"*/{CARD}")]
        paths = sorted(paths + [path.parent for path in parent.glob(f"*/{FOLDS}")])
        if not paths:
            raise Error(
                f"There is no trained run under {parent}/. Name one with --model, or run fit first."
            )
        if paths[1:]:
            choices = "".join(f"\n  --model {path}" for path in paths)
            raise Error(f"There are several runs. Choose one:{choices}")
        return cls.open(paths[0])

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def members(self) -> list["Run"]:
        """The runs of its folds, or else itself."""
        if not self.has_folds:
            return [self]
        try:
            state = json.loads(read_text(self.path / FOLDS))
            paths = [fold_folder(self.path, number) for number in range(state["folds"])]
            finished = state["finished"]
        except (ValueError, KeyError, TypeError):
            raise Error(f"{self.path / FOLDS} is damaged. Copy the run folder again.") from None
        if not finished:
            raise Error(
                f"{self} has folds that are not finished. Run the same fit command again, or name "
                f"a single fold, such as {paths[0]}."
            )
        return list(map(Run, paths))

    @cached_property
    def card(self) -> ModelCard:
        path = self.path / CARD
        if self.has_folds:
            first = fold_folder(self.path, 0)
            raise Error(f"{self} has a model for each fold. Name one, such as {first}.")
        if not path.is_file() and (self.path / CONFIG).is_file() and (self.path / SPLITS).is_file():
            raise Error(
                f"{self} has no model yet, since no epoch has finished. Run the same fit again, "
                "which resumes it."
            )
        if not path.is_file():
            raise Error(
                f"{self} is not a trained run: it has no {CARD}. Give a folder that fit wrote, "
                "or one of nnU-Net with plans.json and fold_0."
            )
        try:
            fields: Any = json.loads(read_text(path))
            if fields["format"] > checkpoint.FORMAT:
                version = fields.get("gigatrain")
                raise Error(f"{path} was written by gigatrain {version}. Upgrade to open it.")
            fields = migrate.card(fields)
        except (ValueError, KeyError, TypeError):
            raise Error(f"{path} is damaged. Copy the run folder again.") from None
        return validate(ModelCard, fields, str(path), self.path.absolute())

    @cached_property
    def task(self) -> Task:
        return self.card.make_task()

    def config(self, overrides: Sequence[str] = ()) -> Config:
        """The run's config, which reads tables as the run did."""
        idle = ["data.mask=null"] if migrate.has_idle_mask(self.card) else []
        config = load_config(self.path / CONFIG, [*idle, *overrides])
        return config.with_literal_table(self.card.literal_table)

    def spec(self, overrides: Sequence[str] = ()) -> RunSpec:
        """The resolved settings that the run was trained with."""
        config, summary = self.config(overrides), self.card.preprocessing.summary
        return resolve(config, summary).with_values(migrate.left_open(config, self.card))

    @cached_property
    def precision(self) -> str:
        """The run's `train.precision`. A model can be used without its config, in float32."""
        try:
            return self.config().train.precision if (self.path / CONFIG).exists() else "fp32"
        except Error as error:
            log.warning(
                "Predicting in float32, since the run's precision cannot be read. %s", error
            )
            return "fp32"

    def splits(self) -> dict[str, str]:
        """The split of each image, which is named by its path from the table's folder."""
        rows = read_table(self.path / SPLITS, ["split"]).rows
        folders = self.path.absolute(), self.config().data.table.parent
        run, table = (Path(printable(str(folder))) for folder in folders)
        return {relative(run / row["image"], table): row["split"] for row in rows if row["image"]}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the run's weights."""
        with self.weights_file.open("rb") as weights:
            return hashlib.file_digest(weights, "sha256").hexdigest()

    def network(self, trust_code: bool, weights: bool = True) -> Network:
        """The run's network, on the CPU and in eval mode."""
        card, model = self.card, self.card.model
        if not trust_code:
            check_trusted(self.path, model)
        files = card.pretrained if weights else None
        if files:
            located = files.locate(self.path, self.path / PRETRAINED)
            model = model.model_copy(update={"pretrained": located})
        required = requirements(self.task.outputs, card.preprocessing)
        with torch.random.fork_rng([]):  # the first weights are thrown away
            module = build(model, required, bool(files), card.library).module.eval()
        if weights:
            unstored: set[Tensor] = {
                p for p in module.parameters() if files and not p.requires_grad
            }
            checkpoint.put_weights(module, self.stored_weights(), self.weights_file, unstored)
        return Network(
            module,
            card.model,
            card.preprocessing,
            card.library,
            make_another=lambda *_: copy.deepcopy(module),  # which is enough for an estimate
        )

    def weights(self, trust_code: bool) -> dict[str, Tensor]:
        """All weights of its network, which is only built if the run leaves some out."""
        if self.card.pretrained:
            return self.network(trust_code).module.state_dict()
        return self.stored_weights()

    def stored_weights(self) -> dict[str, Tensor]:
        return checkpoint.read_tensors(self.weights_file)[0]


def members_of(runs: Sequence[Run]) -> list[Run]:
    return [member for run in runs for member in run.members]
