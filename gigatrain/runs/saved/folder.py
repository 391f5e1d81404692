"""The files of a run folder."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pydantic
import torch
from torch import Tensor, nn

from gigatrain.config.files import (
    dump_config,
    load_config,
    portable_names,
    relative,
    validate,
)
from gigatrain.config.schema import Config, Model, TaskName
from gigatrain.data.cases import Case
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.errors import Error
from gigatrain.models.build import build
from gigatrain.models.hub import WeightFiles
from gigatrain.runs.saved import checkpoint
from gigatrain.runs.saved.cases import CASES, Scored
from gigatrain.runs.saved.sources import SOURCES
from gigatrain.runs.saved.trust import check_trusted, trust
from gigatrain.runs.study.network import Network, network_need
from gigatrain.runs.study.study import Study
from gigatrain.tasks import Task, find_task
from gigatrain.text import read_text, unwritable, write_csv, write_text

log = logging.getLogger("gigatrain")

CARD, WEIGHTS = Path("model", "model.json"), Path("model", "model.safetensors")
PRETRAINED = Path("model", "pretrained")  # where a user may put the weights that a run leaves out
FOLDS = "folds.json"  # marks a run of several folds
_LOCK = checkpoint.LAST.with_name(".lock")
_RUN_FILES = {
    "config.yaml",
    "splits.csv",
    SOURCES,
    CASES,
    "metrics.csv",
    "report.html",
    "checkpoints",
    "model",
    "tensorboard",
}


class ModelCard(pydantic.BaseModel):
    """model.json: all that is needed, besides the weights, to use a model."""

    format: int
    gigatrain: str  # the version that wrote it
    task: TaskName
    classes: list[str]
    targets: dict[str, Any]  # the task's other fields
    model: Model
    library: str | None
    preprocessing: Preprocessing
    epoch: int
    pretrained: WeightFiles | None = None  # has the frozen weights that the run leaves out
    literal_table: bool = True  # see `Data.literal`

    def make_task(self) -> Task:
        return find_task(self.task)(classes=self.classes, **self.targets)


def check_usable(run: Path) -> None:
    """Raise unless the folder is new, has a checkpoint, or is of a fit that saved nothing."""
    if run.is_file():
        raise Error(f"{run} is a file. Set output to a folder.")
    found = {path.name for path in run.glob("[!.]*")}
    if found and not (run / checkpoint.LAST).exists():
        metrics = run / "metrics.csv"
        trained = metrics.is_file() and len(read_text(metrics).splitlines()) > 1
        # Other programs use these names too. Only fit leaves its lock, before anything else.
        begun = (run / _LOCK).exists() or found == {"checkpoints"}
        if trained or not found <= _RUN_FILES or not begun:
            what = "a trained model" if (run / WEIGHTS).exists() else "other files"
            raise Error(f"{run} already holds {what}. Choose another folder, as in output={run}-2.")


@contextmanager
def locked(run: Path, writer: bool) -> Iterator[None]:
    """Lock the folder if this process is its `writer`. Even a kill releases the lock."""
    if not writer:
        yield
        return
    try:
        (run / checkpoint.LAST).parent.mkdir(parents=True, exist_ok=True)
        lock = (run / _LOCK).open("w")
    except OSError as error:
        raise Error(f"{run} cannot be written: {error.strerror}. Choose another output.") from None
    with lock:
        # A `FileLock` would fall back to a marker file, which a kill leaves behind.
        with suppress(OSError):  # some network file systems have no locks
            if not filelock.lock_descriptor(lock.fileno(), blocking=False):
                raise Error(f"Another fit is running in {run}. Wait, or choose another output.")
        yield


def _split_rows(config: Config, cases: Sequence[Case]) -> list[dict[str, str]]:
    """A row for each image."""
    rows = []
    for case in cases:
        labels = {"label": ";".join(case.labels)} if case.labels else {}
        for image in case.images:
            further = {f"image_{k}": path for k, path in enumerate(image.paths[1:], start=2)}
            files = {"image": image.path, **further, "mask": image.mask, "target": image.target}
            row = {name: relative(path, config.output) for name, path in files.items() if path}
            rows.append(row | labels | {"patient": case.patient, "split": case.split})
    return rows


def begin(config: Config, cases: Sequence[Case]) -> None:
    write_text(config.output / "config.yaml", dump_config(config, config.output))
    write_csv(config.output / "splits.csv", _split_rows(config, cases))
    if config.model.is_factory:
        trust(config.model)


def write_metrics(run: Path, history: Sequence[dict[str, float]]) -> None:
    if history:
        write_csv(run / "metrics.csv", history)


def save_model(config: Config, study: Study, network: Network, epoch: int, best: Scored) -> None:
    set_aside_evaluations(config.output)
    _save_weights(config.output, network)
    _save_card(config, study, network, epoch, best)


def _save_weights(run: Path, network: Network) -> None:
    state = checkpoint.stored_state(network.module, network.unstored)
    checkpoint.write_tensors(run / WEIGHTS, state, None)


def set_aside_evaluations(run: Path) -> None:
    """Call it when the run's model changes, so that no earlier score passes for the new one's."""
    if (scores := run / "evaluation").is_dir():
        names = (run / f"evaluation-of-earlier-model-{number}" for number in itertools.count(1))
        kept = next(path for path in names if not path.exists())
        try:
            scores.rename(kept)
        except OSError as error:
            raise unwritable(kept, error) from None
        log.info("The model has changed, so %s is now %s. Run evaluate again.", scores, kept.name)


def _save_card(config: Config, study: Study, network: Network, epoch: int, best: Scored) -> None:
    records = [np.array(record) for _, record in best]
    task = study.task.with_thresholds(study.dataset.of_split("val"), records)
    frozen = network.frozen if network.unstored else None
    card = ModelCard(
        format=checkpoint.FORMAT,
        gigatrain=version("gigatrain"),
        task=config.task,
        classes=study.task.classes,
        targets=task.model_dump(mode="json", exclude={"classes"}),
        model=network.model,
        library=network.library,
        preprocessing=study.preprocessing,
        epoch=epoch,
        pretrained=frozen.files.relative_to(config.output) if frozen else None,
        literal_table=config.data.literal,
    ).model_dump(mode="json", exclude={"model": {"pretrained", "start_from"}})
    card["model"] |= portable_names(network.model, config.output)
    write_text(config.output / CARD, json.dumps(card, indent=2, ensure_ascii=False) + "\n")


def restore_model(
    config: Config,
    study: Study,
    network: Network,
    epoch: int,
    position: checkpoint.Position,
) -> str | None:
    """Rewrite missing files of the model of the best `epoch`. If that fails, say what is lost."""
    run = config.output
    try:
        checkpoint.read_tensors(run / WEIGHTS)
    except Error:
        lost = f"{run / WEIGHTS} is {'damaged' if (run / WEIGHTS).exists() else 'missing'}"
        if epoch < len(position.history) or position.losses:
            return f"{lost}, and the checkpoint is from after the best epoch, {epoch}."
        log.warning("%s. It is written again from the checkpoint.", lost)
        _save_weights(run, network)
    if not (run / CARD).exists():
        if len(position.best) != len(study.dataset.of_split("val")):  # for its thresholds
            return f"{run / CARD} is missing, and so are the best epoch's results in {CASES}."
        log.warning("%s is missing. It is written again.", run / CARD)
        _save_card(config, study, network, epoch, position.best)
    return None


def read_card(run: Path) -> ModelCard:
    path = run / CARD
    if (run / FOLDS).is_file():
        raise Error(f"{run} has a model for each fold. Name one, such as {run / 'fold0'}.")
    if not path.is_file():
        raise Error(f"{run} is not a trained run: it has no {CARD}. Give a folder that fit wrote.")
    try:
        given: Any = json.loads(read_text(path))
        newer = given["format"] > checkpoint.FORMAT
    except (ValueError, KeyError, TypeError):
        raise Error(f"{path} is damaged. Copy the run folder again.") from None
    if newer:
        raise Error(
            f"{path} was written by gigatrain {given.get('gigatrain')}. Upgrade to open it."
        )
    return validate(ModelCard, given, str(path), run.absolute())


def read_config(run: Path, overrides: Sequence[str] = ()) -> Config:
    """The config of a trained run, which reads tables as the run did."""
    config = load_config(run / "config.yaml", overrides)
    return config.with_literal_table(read_card(run).literal_table)


def read_precision(run: Path) -> str:
    """The run's `train.precision`. A model can be used without its config, in float32."""
    path = run / "config.yaml"
    try:
        return load_config(path).train.precision if path.exists() else "fp32"
    except Error as error:
        log.warning("Predicting in float32, since the run's precision cannot be read. %s", error)
        return "fp32"


def read_network(run: Path, trust_code: bool, weights: bool = False) -> tuple[ModelCard, nn.Module]:
    """The run's network. With `weights`, also those that it left to pretrained files."""
    card = read_card(run)
    if not trust_code:
        check_trusted(run, card.model)
    need, model = network_need(card.make_task(), card.preprocessing), card.model
    files = card.pretrained if weights else None
    if files:
        model = model.model_copy(update={"pretrained": files.locate(run, run / PRETRAINED)})
    with torch.random.fork_rng([]):  # the first weights are thrown away
        module = build(model, need, bool(files), card.library).module
    if weights:
        unstored: set[Tensor] = {p for p in module.parameters() if files and not p.requires_grad}
        state = checkpoint.read_tensors(run / WEIGHTS)[0]
        checkpoint.put_weights(module, state, run / WEIGHTS, unstored)
    return card, module


def read_state(run: Path, trust_code: bool) -> dict[str, Tensor]:
    """All weights of its network, which is only built if the run leaves some out."""
    if read_card(run).pretrained:
        return read_network(run, trust_code, weights=True)[1].state_dict()
    return checkpoint.read_tensors(run / WEIGHTS)[0]


def fingerprint(run: Path) -> str:
    with (run / WEIGHTS).open("rb") as weights:
        return hashlib.file_digest(weights, "sha256").hexdigest()
