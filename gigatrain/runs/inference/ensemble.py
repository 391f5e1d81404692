"""Several runs as one model, which predicts the mean of what they predict."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.config.files import load_config
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.table import column_key
from gigatrain.errors import Error
from gigatrain.models.classifier import Classifier
from gigatrain.models.encoders import backbone_identity
from gigatrain.runs.failures import errors_naming
from gigatrain.runs.inference.model import LoadedModel, load_model
from gigatrain.runs.saved import folder, folds
from gigatrain.runs.study.frozen import ONLY_FOR_CHECKS
from gigatrain.tasks import Task, find_task
from gigatrain.tasks.base.dense import dense_output
from gigatrain.tasks.base.heatmaps import PooledPredictor
from gigatrain.tasks.base.prediction import OpenedImage, Prediction, Writer

# How images are read. A network of a per-pixel ensemble gets the very tensor that the others get.
_READ_ALIKE = "rank", "own_masks", "orientation", "of_features"
_SAME_INPUT = "spacing", "channels", "intensity", "mean", "std", "background", "read_as", "alpha"
_SHOWN_AS = {
    "rank": "the number of axes",
    "read_as": "data.orientation",
    "spacing": "the resolution (data.spacing or data.mpp)",
    "own_masks": "having foreground masks",
    "of_features": "taking feature files",
}


def joined_task(members: Sequence[Path]) -> Task:
    """The task of the runs' ensemble. Raises if they do not belong together."""
    if not members:
        raise Error("There is no run in the list. Give at least one.")
    cards = [folder.read_card(member) for member in members]
    tasks = [card.make_task() for card in cards]
    if len(members) == 1:
        return tasks[0]
    seen: dict[str, Path] = {}
    first = {"task": cards[0].task} | traits(tasks[0], cards[0].preprocessing)
    for member, card, task in zip(members, cards, tasks, strict=True):
        if how := difference(first, {"task": card.task} | traits(task, card.preprocessing)):
            raise Error(f"{members[0]} and {member} make no ensemble: {how}. Use each on its own.")
        if (weights := folder.fingerprint(member)) in seen:
            raise Error(f"{seen[weights]} and {member} are the same model. Give it once.")
        seen[weights] = member
    _check_label_columns(members)
    return tasks[0].joined(tasks)


def traits(task: Task, preprocessing: Preprocessing) -> dict[str, Any]:
    """What the models of an ensemble have in common."""
    reading = _READ_ALIKE + _SAME_INPUT if task.per_pixel else _READ_ALIKE
    shared = {name: getattr(task, name) for name in task.shared_fields}
    shared["covariates"] = sorted(covariate.name for covariate in task.used_covariates)
    shared["pooling bags"] = task.pools_bags
    return shared | {name: getattr(preprocessing, name) for name in reading}


def difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """The first difference between two models' traits, in words."""
    for name, value in ours.items():
        if value != theirs[name]:
            return f"they differ in {_SHOWN_AS.get(name, name)}, {value} and {theirs[name]}"
    return None


def _check_label_columns(members: Sequence[Path]) -> None:
    """Raise if the models have learnt different columns, as 0 and 1 may mean anything."""
    columns: dict[tuple[str, ...], str] = {}
    for member in (member for member in members if (member / "config.yaml").exists()):
        with suppress(Error):  # reported when the model is loaded
            config = load_config(member / "config.yaml")
            names = find_task(config.task).columns(config).labels
            columns.setdefault(tuple(map(column_key, names)), f"{member} '{', '.join(names)}'")
    if len(columns) > 1:
        raise Error(
            f"The models have learnt different columns: {'; '.join(columns.values())}. Use each on "
            "its own. If the columns mean the same, give them one name in the runs' config.yaml."
        )


class MeanNetwork(nn.ModuleList):
    """The networks of a per-pixel task as one, so that they are streamed together."""

    def __init__(self, modules: Sequence[nn.Module], task: Task, tasks: Sequence[Task]) -> None:
        super().__init__(modules)
        self.task, self.tasks = task, tasks

    def forward(self, x: Tensor) -> Tensor:
        outputs = (dense_output(network(x), x, self.task.outputs) for network in self)
        return self.task.mean_output(self.tasks, outputs)


class _Joined(LoadedModel):
    """An ensemble of a per-pixel task is an ordinary model, with a `MeanNetwork`."""

    def __init__(self, members: Sequence[LoadedModel], task: Task, module: nn.Module) -> None:
        first = members[0]
        super().__init__(first.card, module, first.memory, first.run)
        self.members, self.task, self.predictor = members, task, task.predictor(task)
        weights = " ".join(sorted(member.fingerprint for member in members))
        self.fingerprint = hashlib.sha256(weights.encode()).hexdigest()
        if len({member.precision for member in members}) > 1:
            self.precision = "fp32"


@dataclass
class _OpenedByEach(OpenedImage):
    each: Sequence[OpenedImage] = field(default=(), kw_only=True)


class _OneBackbone(nn.Module):
    """The logits of classifiers that have the same backbone, which runs once."""

    def __init__(self, classifiers: Sequence[Classifier]) -> None:
        super().__init__()
        self.first, self.all = classifiers[0], nn.ModuleList(classifiers)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = self.first.features(x)
        return [cast(Classifier, classifier).classify(*features) for classifier in self.all]


class _InTurn(_Joined):
    """Where a result is a few numbers, each member reads the image as it was trained to."""

    def __init__(self, members: Sequence[LoadedModel], task: Task) -> None:
        super().__init__(members, task, nn.ModuleList(m.module for m in members).eval())
        for member in members:  # the others' weights are within its budget
            member.reserved = _bytes(self.module) - _bytes(member.module)
        facts = list(map(_feature_facts, members))
        self._alike = (
            list(self.module.children()) if all(f and f == facts[0] for f in facts) else []
        )

    def open(self, *arguments: Any) -> OpenedImage:
        each: list[OpenedImage] = []
        for member in self.members:
            alike = (
                o for o in each if _reading(o.preprocessing) == _reading(member.card.preprocessing)
            )
            each.append(next(alike, None) or member.open(*arguments))
        return _OpenedByEach(**vars(each[0]), each=each)

    def place(self, opened: OpenedImage, *arguments: Any) -> None:
        assert isinstance(opened, _OpenedByEach)
        self.members[0].team = self.team
        self.members[0].place(opened, *arguments)
        for own in opened.each:
            own.slide = opened.slide

    def predict(
        self, images: Sequence[OpenedImage], covariates: Mapping[str, str], files: bool
    ) -> tuple[Prediction, Sequence[Writer]]:
        """The files are those of the member whose result is closest to the mean."""
        assert isinstance(self.module, nn.ModuleList)
        for member, module in zip(self.members, self.module, strict=True):
            member.module, member.team, member.on_tile = module, self.team, self.on_tile

        @cache
        def alone(number: int) -> tuple[Prediction, Sequence[Writer]]:
            member = self.members[number]
            own = [
                replace(opened.each[number], name=f"{opened.name}, by {member.run.name} alone")
                for opened in cast(Sequence[_OpenedByEach], images)
            ]
            return member.predict(own, covariates, files)

        if list(self.module) == self._alike:  # unless the caller has replaced a network
            own = self._records_from_one_pass(*images)
        else:
            own = [cast(np.ndarray, alone(n)[0]._record) for n in range(len(self.members))]
        records = [self.task.converted(m.task, r) for m, r in zip(self.members, own, strict=True)]
        mean = np.mean(records, 0)
        result = replace(cast(PooledPredictor, self.predictor).from_scores(mean), _record=mean)
        closest = int(np.argmin([np.square(record - mean).sum() for record in records]))
        return result, alone(closest)[1] if files else [lambda folder: None] * len(images)

    @torch.no_grad()
    def _records_from_one_pass(self, opened: OpenedImage) -> list[np.ndarray]:
        with errors_naming(opened.pyramid.levels[0]._name):
            network = _OneBackbone(cast(list[Classifier], self._alike)).eval()
            pairs = zip(self.members, self._stream(network)(opened.normalized), strict=True)
            return [cast(PooledPredictor, m.predictor).record(logits) for m, logits in pairs]


def _reading(preprocessing: Preprocessing) -> dict[str, Any]:
    return preprocessing.model_dump(exclude=ONLY_FOR_CHECKS)


def _feature_facts(model: LoadedModel) -> tuple | None:
    """All that the feature map of a frozen backbone depends on, besides the image."""
    module, settings = model.module, model.card.model
    if settings.tune != "none" or not isinstance(module, Classifier):
        return None
    if model.task.pools_bags or model.task.used_covariates:  # its logits need more than that map
        return None
    foreground = module.foreground and (module.foreground.level, module.foreground.stride)
    backbone = backbone_identity(module.backbone, settings)
    return backbone, foreground, _reading(model.card.preprocessing), model.precision


def load_models(
    runs: Sequence[Path],
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    trust_code: bool = False,
) -> LoadedModel:
    """One run's model, or the ensemble of several runs or of a run's folds."""
    paths = folds.members_of(runs)
    task, members = joined_task(paths), []
    for path in paths:
        members.append(load_model(path, memory, host_memory, trust_code))
        _share_equal_weights(members[0].module, members[-1].module)
    if len(members) == 1:
        return members[0]
    if not task.per_pixel:
        return _InTurn(members, task)
    network = MeanNetwork([m.module for m in members], task, [m.task for m in members])
    return _Joined(members, task, network.eval())


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _share_equal_weights(first: nn.Module, other: nn.Module) -> None:
    """So that a frozen backbone is in memory once."""
    known = dict(first.named_parameters())
    for name, parameter in list(other.named_parameters()):
        same = known.get(name)
        if same is not None and not parameter.requires_grad and torch.equal(same, parameter):
            owner, _, attribute = name.rpartition(".")
            setattr(other.get_submodule(owner), attribute, same)
