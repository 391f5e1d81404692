"""Opens the study that a config describes, and finds its mistakes before any training."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from gigatrain.config.idle import idle_keys, is_set
from gigatrain.config.schema import Config
from gigatrain.data import clusters, splits
from gigatrain.data.cases import Case
from gigatrain.data.columns import TaskColumns
from gigatrain.data.coverage import check_coverage
from gigatrain.data.dataset import Dataset
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.problems import Problems
from gigatrain.data.table import Table
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.errors import Error
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.runs.study.network import warn_of_scale
from gigatrain.runs.study.seen import Seen, check_held_out
from gigatrain.runs.study.study import Study
from gigatrain.tasks import find_task

if TYPE_CHECKING:
    from gigatrain.runs.saved.resuming import Resumed

log = logging.getLogger("gigatrain")


def open_study(
    config: Config,
    problems: Problems,
    ranks: Ranks,
    decode: Literal["none", "some", "all"] = "none",
    resumed: "Resumed | None" = None,
    exact_split: bool = True,
) -> tuple[list[Case], Study]:
    """Return all cases, and a study of those that are used. `check` uses the test set too.

    With `decode`, it also warns of what is suspicious. A `resumed` run decides nothing again.
    Without `exact_split`, no file is read to decide the split, which will do for an estimate.
    """
    task_type = find_task(config.task)
    columns = task_type.columns(config)
    table, given = splits.read_given(config.data, columns, problems)
    problems.stop_if_any()
    if resumed:
        cases = resumed.with_splits(given, config, table)
    else:
        given = clusters.clustered(config, columns, table, given, ranks, exact_split)
        cases = _with_splits(config, columns, table, given, problems, ranks)
    used = [case for case in cases if case.split != "test" or problems.tolerant]
    dataset = Dataset(used, problems, ranks, resumed.preprocessing.read_as if resumed else "auto")
    dataset.all_cases = cases
    if decode != "none":
        dataset.decode(config.data, everything=decode == "all")
    if not dataset.of_split("train"):
        raise Error(f"{config.data.table} has no usable row for training. Add some.")
    if resumed:
        preprocessing = resumed.preprocessing
    else:
        check_coverage(config.data, columns, cases)
        pyramids = _training_images(config, given, dataset)
        masks = [image.mask for case in dataset.cases for image in case.images]
        skip_glass = task_type.defaults(config).skip_glass
        preprocessing = Preprocessing.of(config, pyramids, masks, skip_glass)
    dataset.for_each(
        "Opening images",
        lambda c: c.paths and [preprocessing.view(p).shape for p in dataset.images([c])],
    )
    if resumed:
        task = resumed.task(config, dataset)
    else:
        task = task_type.of(config, dataset, preprocessing).for_training(config, dataset)
    task.check(cases, problems)
    problems.stop_if_any()
    study = Study(dataset, task, preprocessing)
    if decode != "none":
        if ranks.rank == 0:
            _warn_of_idle_keys(config, given, study)
            warn_of_scale(config.model, preprocessing)
            clusters.log_summary(cases)
            clusters.warn_of_labels(cases, problems)
            for warning in task.label_warnings(cases):
                log.warning("%s: %s", config.data.table, warning)
        task.warn_of_samples(
            config, dataset, preprocessing, study.sample, everything=decode == "all"
        )
    return cases, study


def _with_splits(
    config: Config,
    columns: TaskColumns,
    table: Table,
    given: list[Case],
    problems: Problems,
    ranks: Ranks,
) -> list[Case]:
    """Decide the split of a new run. Nothing is held out that its first weights have seen."""
    start = ranks.from_first(lambda: Seen.read(config.model.start_from))
    trained = {case.cluster for found in start.match(config, given, ["train"]) for case in found}
    cases = splits.assign(config, given, columns.strata, problems, table, trained)
    check_held_out(config, start, cases, problems)
    problems.stop_if_any()
    return cases


def _training_images(config: Config, given: Sequence[Case], dataset: Dataset) -> list[Pyramid]:
    """Of folds, the images that any fold trains on, so that all folds read images alike."""
    if not config.data.folds:
        return dataset.images(dataset.of_split("train"))
    pool = {case.line for case in given if case.split != "test" and case.paths}
    unopened = pool - {case.line for case in dataset.cases}
    rest = Dataset([c for c in given if c.line in unopened], dataset.problems, dataset.ranks)
    images = {
        c.line: part.images([c]) for part in (dataset, rest) for c in part.cases if c.line in pool
    }
    return [image for line in sorted(images) for image in images[line]]


def _warn_of_idle_keys(config: Config, given: Sequence[Case], study: Study) -> None:
    """`given` are the cases with the splits that the table gives them."""
    idle = dict(idle_keys(config, study.preprocessing.rank))
    conditions = {
        "data.val_fraction": (
            not config.data.folds and any(c.split == "val" for c in given),
            "beside the table's val rows",
        ),
        "train.patience": (not study.dataset.of_split("val"), "without validation images"),
        "model.pool_background": (
            not study.preprocessing.background,
            "where no background is skipped",
        ),
    }
    for key, (applies, where) in conditions.items():
        if applies and is_set(config, key):
            idle.setdefault(key, where)
    for key, where in idle.items():
        log.warning("%s does nothing %s. Leave it out.", key, where)
