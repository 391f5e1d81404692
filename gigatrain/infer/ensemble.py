"""Several runs as one model, which predicts the mean of what they predict."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.data.cases import Case
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.table import column_key
from gigatrain.engine import Session
from gigatrain.errors import Error
from gigatrain.infer.model import Model, OpenCase
from gigatrain.store.run import Run
from gigatrain.tasks import Task, case_table
from gigatrain.tasks.dense.outputs import dense_output
from gigatrain.tasks.dense.task import Dense
from gigatrain.tasks.network import Network
from gigatrain.tasks.pooled.frozen import FrozenBackbone, is_frozen
from gigatrain.tasks.pooled.predictor import PooledPredictor
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.pooled.task import Pooled
from gigatrain.tasks.prediction import Result

# How images are read. A network of a dense ensemble gets the very tensor that the others get.
_READ_ALIKE = "source", "rank", "own_masks"
_SAME_INPUT = (
    "scale",
    "spacing",
    "channels",
    "intensity",
    "mean",
    "std",
    "background",
    "orientation",
    "alpha",
    "plans",
)
_SHOWN_AS = {
    "scale": "data.scale",
    "rank": "the number of axes",
    "orientation": "data.orientation",
    "spacing": "the resolution (data.spacing or data.mpp)",
    "own_masks": "having foreground masks",
    "source": "taking feature files",
}


def merged_task(runs: Sequence[Run]) -> Task:
    """The task of the runs' ensemble. Raises if they do not belong together."""
    if not runs:
        raise Error("There is no run in the list. Give at least one.")
    if len(runs) == 1:
        return runs[0].task
    each = [{"task": run.card.task} | traits(run.task, run.card.preprocessing) for run in runs]
    by_weights: dict[str, Run] = {}
    for run, run_traits in zip(runs, each, strict=True):
        if how := difference(each[0], run_traits):
            raise Error(f"{runs[0]} and {run} cannot form an ensemble: {how}. Use each on its own.")
        if run.fingerprint in by_weights:
            raise Error(
                f"{by_weights[run.fingerprint]} and {run} are the same model. Give it once."
            )
        by_weights[run.fingerprint] = run
    _check_label_columns(runs)
    return runs[0].task.merge([run.task for run in runs])


def traits(task: Task, preprocessing: Preprocessing) -> dict[str, Any]:
    """The properties that the models of an ensemble must share."""
    reading = _READ_ALIKE + _SAME_INPUT if task.outputs.dense else _READ_ALIKE
    return task.traits() | {name: getattr(preprocessing, name) for name in reading}


def difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """The first difference between two models' traits, in words."""
    for name, value in ours.items():
        if value != theirs.get(name):
            return f"they differ in {_SHOWN_AS.get(name, name)}, {value} and {theirs.get(name)}"
    return None


def _check_label_columns(runs: Sequence[Run]) -> None:
    """Raise if the models have learnt different columns, as 0 and 1 may mean anything."""
    columns: dict[tuple[str, ...], str] = {}
    for run in runs:
        with suppress(Error):  # a model can be used without its config
            names = case_table(run.config()).columns.labels
            columns.setdefault(tuple(map(column_key, names)), f"{run} '{', '.join(names)}'")
    if len(columns) > 1:
        raise Error(
            f"The models have learnt different columns: {'; '.join(columns.values())}. Use each on "
            "its own. If the columns mean the same, give them one name in the runs' config.yaml."
        )


class DenseEnsemble(nn.ModuleList):
    """Dense networks as one, so that they are streamed together."""

    def __init__(self, modules: Sequence[nn.Module], task: Dense, tasks: Sequence[Any]) -> None:
        super().__init__(modules)
        self.task, self.tasks = task, tasks

    def forward(self, x: Tensor) -> Tensor:
        outputs = (dense_output(network(x), x, self.task.outputs.channels) for network in self)
        return self.task.mean_output(self.tasks, outputs)


class _OpenForEach(OpenCase):
    """The case as the first member reads it, and as each does."""

    each: Sequence[OpenCase]


class PooledEnsemble(Model):
    """A pooled ensemble. Members read cases as trained; a shared frozen backbone runs once."""

    def __init__(self, task: Pooled, members: Sequence[Model]) -> None:
        modules = nn.ModuleList(member.network.module for member in members).eval()
        runs = [run for member in members for run in member.runs]
        super().__init__(task, replace(members[0].network, module=modules), runs)
        self.members, self._pooled = members, task
        frozen = [member for member in members if is_frozen(member.network)]
        backbones = [FrozenBackbone(member.network, None) for member in frozen]
        for member, backbone in zip(frozen, backbones, strict=True):
            first, *others = (other for other in backbones if other.identity == backbone.identity)
            assert isinstance(member.predictor, PooledPredictor)
            member.predictor.forward.backbone = first if others else None

    def with_module(self, module: nn.Module) -> Model:
        modules = list(module.children())
        if modules == [member.network.module for member in self.members]:
            return self
        pairs = zip(self.members, modules, strict=True)
        return PooledEnsemble(self._pooled, [member.with_module(own) for member, own in pairs])

    def open(self, case: Case) -> OpenCase:
        each: list[OpenCase] = []
        cells = dict(zip(self.covariates, case.covariates, strict=True))
        for member in self.members:
            ordered = replace(case, covariates=tuple(cells[name] for name in member.covariates))
            reading = member.preprocessing.pixel_settings()
            alike = [o for o in each if o.images[0].preprocessing.pixel_settings() == reading]
            each.append(OpenCase(ordered, (alike[0] if alike else member.open(ordered)).images))
        opened = _OpenForEach(*each[0])
        opened.each = each
        return opened

    def predict(self, opened: OpenCase, session: Session, files: bool = False) -> Result:
        """The members' mean prediction, with the files of the member that is closest to it."""
        assert isinstance(opened, _OpenForEach)
        records = []
        for member, member_case in zip(self.members, opened.each, strict=True):
            record = member.predict(member_case, session).record
            assert isinstance(record, PooledRecord) and isinstance(member.task, Pooled)
            records.append(self._pooled.convert(member.task, record))
        mean = PooledRecord.mean(records)
        result = Result(self._pooled.predict(mean), mean)
        if not files:
            return result
        closest = closest_to_mean(records)
        member, (case, images) = self.members[closest], opened.each[closest]
        member.options = self.options
        alone = f", by {member.runs[0].path.absolute().name} alone"
        named = OpenCase(case, [replace(image, suffix=alone) for image in images])
        own = member.predict(named, session, files)
        prediction = replace(result.prediction, dense=own.prediction.dense)
        return replace(result, prediction=prediction, writers=own.writers)


def closest_to_mean(records: Sequence[PooledRecord]) -> int:
    """The number of the member whose heatmaps and masks stand for an ensemble's."""
    mean = PooledRecord.mean(records)
    distances = np.array([np.linalg.norm(one.scores - mean.scores) for one in records])
    # Two members are always equally close, and rounding must not choose between them.
    return int(np.isclose(distances, distances.min(), 1e-3, 1e-6).argmax())


def load_model(runs: Sequence[Run], trust_code: bool = False) -> Model:
    """One run's model, or the ensemble of several. None of the `runs` may have folds."""
    task, networks = merged_task(runs), list[Network]()
    for run in runs:
        networks.append(run.network(trust_code))
        _share_equal_weights(networks[0].module, networks[-1].module)
    if len(runs) == 1:
        return Model(task, networks[0], runs)
    if isinstance(task, Dense):
        modules, tasks = [network.module for network in networks], [run.task for run in runs]
        return Model(
            task, replace(networks[0], module=DenseEnsemble(modules, task, tasks).eval()), runs
        )
    assert isinstance(task, Pooled)
    pairs = zip(runs, networks, strict=True)
    return PooledEnsemble(task, [Model(run.task, network, [run]) for run, network in pairs])


def _share_equal_weights(first: nn.Module, other: nn.Module) -> None:
    """Keep a frozen backbone in memory once."""
    known = dict(first.named_parameters())
    for name, parameter in list(other.named_parameters()):
        same = known.get(name)
        if same is not None and not parameter.requires_grad and torch.equal(same, parameter):
            owner, _, attribute = name.rpartition(".")
            setattr(other.get_submodule(owner), attribute, same)
