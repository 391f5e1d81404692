"""Writes a run folder."""

import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from gigatrain import locks
from gigatrain.config.files import as_yaml
from gigatrain.config.model_names import portable_name
from gigatrain.config.spec import RunSpec
from gigatrain.data.cases import Case
from gigatrain.errors import Error
from gigatrain.store import checkpoint
from gigatrain.store.card import ModelCard
from gigatrain.store.cases import CASES
from gigatrain.store.outputs import OutputFolder
from gigatrain.store.run import CARD, CONFIG, FOLDS, SPLITS, WEIGHTS
from gigatrain.store.seen import SOURCES
from gigatrain.store.trust import trust
from gigatrain.tasks import Task
from gigatrain.tasks.network import Network
from gigatrain.text import read_text, relative, unwritable, write_csv, write_text

log = logging.getLogger("gigatrain")

METRICS = "metrics.csv"
_LOCK = checkpoint.LAST.with_name(".lock")
_RUN_FILES = {CONFIG, SPLITS, SOURCES, CASES, METRICS, "report.html"}
_RUN_FILES |= {"checkpoints", "model", "tensorboard"}
_FOLD = re.compile(r"fold\d+")


def check_usable(run: Path, for_folds: bool = False) -> None:
    """Raise unless the folder is new, or is of a fit of this kind that can go on."""
    if run.is_file():
        raise Error(f"{run} is a file. Set output to a folder.")
    names = {path.name for path in run.glob("[!.]*")}
    if for_folds:  # they may have been trained beforehand, each by a job of its own
        usable = FOLDS in names or all(map(_FOLD.fullmatch, names))
    else:
        usable = not names or (run / checkpoint.LAST).exists() or _saved_nothing(run, names)
    if not usable:
        model = "a run of one model" if for_folds else "a trained model"
        what = model if (run / WEIGHTS).exists() else "other files"
        raise Error(f"{run} already holds {what}. Choose another folder, as in output={run}-2.")


def _saved_nothing(run: Path, names: set[str]) -> bool:
    """Whether a fit began in the folder, and ended before its first checkpoint."""
    trained = (run / METRICS).is_file() and len(read_text(run / METRICS).splitlines()) > 1
    # Other programs use these names too. Only fit leaves its lock, before anything else.
    begun = (run / _LOCK).exists() or names == {"checkpoints"}
    return begun and not trained and names <= _RUN_FILES


@contextmanager
def locked(run: Path) -> Iterator[None]:
    def refuse() -> None:
        raise Error(f"Another fit is running in {run}. Wait, or choose another output.")

    with ExitStack() as stack:
        try:
            (run / _LOCK).parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locks.locked(run / _LOCK, refuse))
        except OSError as error:
            advice = "Choose another output."
            raise Error(f"{run} cannot be written: {error.strerror}. {advice}") from None
        yield


def begin(spec: RunSpec, cases: Sequence[Case]) -> None:
    """Write the config with every value that the run uses, and a row for each image."""
    run, rows = spec.output, []
    for case in cases:
        labels = {"label": ";".join(case.labels)} if case.labels else {}
        for image in case.images:
            further = {f"image_{k}": path for k, path in enumerate(image.paths[1:], start=2)}
            files = {"image": image.path, **further, "mask": image.mask, "target": image.target}
            files |= {f"mask_{name}": path for name, path in image.class_masks}
            row = {name: relative(path, run) for name, path in files.items() if path}
            rows.append(row | labels | {"patient": case.patient, "split": case.split})
    write_text(run / CONFIG, as_yaml(spec.as_settings(run)))
    write_csv(run / SPLITS, rows)
    trust(spec.model)


def save_weights(run: Path, network: Network) -> None:
    state = checkpoint.stored_state(network.module, network.unstored)
    checkpoint.write_tensors(run / WEIGHTS, state, None)


def save_card(spec: RunSpec, task: Task, network: Network, epoch: int) -> None:
    run, model = spec.output, network.settings
    frozen = network.frozen if network.unstored else None
    card = ModelCard(
        format=checkpoint.FORMAT,
        gigatrain=version("gigatrain"),
        task=spec.task,
        classes=task.classes,
        targets=task.stored(),
        model=model,
        library=network.library,
        preprocessing=network.preprocessing,
        epoch=epoch,
        pretrained=frozen.files.relative_to(run) if frozen else None,
        literal_table=spec.data.literal,
    ).model_dump(mode="json", exclude={"model": {"pretrained", "start_from"}})
    name = portable_name(model.name, run)
    card["model"] |= {"name": name, "backbone": name if model.backbone else None}
    card["model"]["pooling"] = portable_name(model.pooling, run)
    write_text(run / CARD, json.dumps(card, indent=2, ensure_ascii=False) + "\n")


def mark_folds(run: Path, count: int, finished: bool) -> None:
    write_text(run / FOLDS, json.dumps({"folds": count, "finished": finished}) + "\n")


def withdraw_scores(run: Path) -> None:
    """Withdraw a run's scores when its model changes, so that none passes for the new one's.

    If the run is a fold, its cross-validation loses its scores too, and is unfinished again.
    """
    _set_aside_evaluations(run)
    if _FOLD.fullmatch(run.name) and (run.parent / FOLDS).is_file():
        with suppress(ValueError, KeyError, TypeError):  # a damaged file is reported when read
            mark_folds(run.parent, json.loads(read_text(run.parent / FOLDS))["folds"], False)
        OutputFolder(run.parent, "fit").remove_all()
        _set_aside_evaluations(run.parent)


def _set_aside_evaluations(run: Path) -> None:
    if (scores := run / "evaluation").is_dir():
        names = (run / f"evaluation-of-earlier-model-{number}" for number in itertools.count(1))
        kept = next(path for path in names if not path.exists())
        try:
            scores.rename(kept)
        except FileNotFoundError:  # the job of another fold was first
            return
        except OSError as error:
            raise unwritable(kept, error) from None
        log.info("The model has changed, so %s is now %s. Run evaluate again.", scores, kept.name)
