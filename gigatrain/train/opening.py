"""Opens the study that a config describes, and finds its mistakes before any training."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from gigatrain.config import keys
from gigatrain.config.resolve import resolve
from gigatrain.config.schema import Config, Data
from gigatrain.data import clusters, published, splits
from gigatrain.data.case_table import CaseTable
from gigatrain.data.cases import Case
from gigatrain.data.coverage import check_coverage
from gigatrain.data.dataset import Dataset
from gigatrain.data.inputs import SOURCES, Input
from gigatrain.data.masks import can_go_by_names
from gigatrain.data.problems import Problems
from gigatrain.data.table import Table
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.store.resuming import Resumed
from gigatrain.store.seen import Seen, check_held_out
from gigatrain.tasks import TASKS, case_table
from gigatrain.tasks.network import warn_of_scale
from gigatrain.train.planned_start import planned_card, planned_task, with_kept_settings, with_plans
from gigatrain.train.start import earlier_network
from gigatrain.train.study import Study

log = logging.getLogger("gigatrain")

_OF_EACH_FOLD = "data.fold", "model.start_from"


def open_study(
    config: Config,
    job: Job,
    problems: Problems | None = None,
    decode: Literal["none", "some", "all"] = "none",
    resumed: Resumed | None = None,
    exact_split: bool = True,
    begun: Resumed | None = None,
) -> Study:
    """Read the table, open the cases that are used, and resolve the config for them.

    With tolerant `problems`, the test set is opened too. With `decode`, it also warns of what is
    suspicious. A `resumed` run decides nothing again. Without `exact_split`, no file is read to
    decide the split, which will do for an estimate. `begun` is a fold of the same cross-validation
    that an earlier command began. A new fold takes its defaults, even if today's are others.
    """
    problems, stored = problems or Problems(config.data.table), resumed or begun
    spec = stored.spec(config, () if resumed else _OF_EACH_FOLD) if stored else None
    source = case_table(spec or config)
    data, columns = source.data, source.columns
    table, given = splits.read_given(data, columns, problems)
    problems.stop_if_any()
    given = published.in_fold(data, table, given)
    if resumed:
        cases = resumed.with_splits(given, data, table)
    else:
        given = clusters.clustered(data, columns, table, given, job, exact_split)
        start = config.model.start_from
        cases = _with_splits(source, table, given, config.train.seed, start, problems, job)
    used = [case for case in cases if case.split != "test" or problems.tolerant]
    dataset = Dataset(used, problems, job, stored.preprocessing.orientation if stored else "auto")
    dataset.all_cases = cases
    if decode != "none":
        dataset.decode(data, everything=decode == "all")
    if not dataset.of_split("train"):
        raise Error(f"{data.table} has no usable row for training. Add some.")
    if not resumed:
        check_coverage(data, columns, cases)
    planned = None if resumed else planned_card(config)
    if stored and spec:
        preprocessing = stored.preprocessing
    else:
        config = with_kept_settings(config, planned.preprocessing) if planned else config
        inputs, kind = _training_inputs(given if data.folds else (), dataset), SOURCES[data.source]
        count = _cases_in_fold(data, table, given) if data.folds else len(dataset.of_split("train"))
        is_pooled = columns.annotations == "evidence"
        if is_pooled:  # whose images are read as they would be without masks
            inputs = [one.with_files(one.files.without_annotations()) for one in inputs]
        summary = replace(kind.summarize(config.data, inputs), cases=count)
        spec = resolve(config, summary, earlier_network(config))
        masks = [image.mask for case in dataset.cases for image in case.images]
        labels, weighted = (
            (data.mask_labels, {}) if is_pooled else (data.labels, spec.train.class_weights)
        )
        by_names = not labels and can_go_by_names(masks, weighted)
        preprocessing = kind.measure(spec.data, inputs, spec.summary, by_names)
        if planned:
            preprocessing = with_plans(preprocessing, planned.preprocessing, spec.model.start_from)
    dataset.for_each(
        "Opening images",
        lambda case: case.paths and [i.view(preprocessing).shape for i in dataset.inputs([case])],
    )
    if resumed:
        task = resumed.task(spec, dataset)
    else:
        task = TASKS[spec.task].from_data(spec, dataset, preprocessing)
    if planned:
        task, spec = planned_task(task, spec, planned)
    task.choose_loss(spec.train)
    task.check(cases, problems)
    problems.stop_if_any()
    study = Study(spec, task, preprocessing, dataset, resumed)
    if decode != "none":
        if job.leads:
            summary = replace(
                preprocessing.summary,
                table_names_validation=any(case.split == "val" for case in given),
                has_validation=bool(dataset.of_split("val")),
            )
            for warning in keys.warnings(config, summary):
                log.warning("%s", warning)
            warn_of_scale(spec.model, preprocessing)
            clusters.log_summary(cases)
            clusters.warn_of_labels(cases, problems)
        task.warn(dataset, preprocessing, study.sample, thorough=decode == "all")
    return study


def _with_splits(
    source: CaseTable,
    table: Table,
    given: list[Case],
    seed: int,
    start_from: Path | None,
    problems: Problems,
    job: Job,
) -> list[Case]:
    """Decide the split of a new run. Nothing is held out that its first weights have seen."""
    data, start = source.data, job.world.from_first(lambda: Seen.read(start_from))
    trained = {case.cluster for seen in start.match(data.table, given, ["train"]) for case in seen}
    cases = splits.assign(data, seed, given, source.columns.strata, problems, table, trained)
    check_held_out(data, start_from, start, cases, problems)
    problems.stop_if_any()
    return cases


def _cases_in_fold(data: Data, table: Table, given: Sequence[Case]) -> int:
    """About how many cases a fold trains on. It is the same for all, and so is their recipe."""
    folds = max(len(splits.fold_names(data, table, given)), 2)
    share = (1 - 1 / folds) * (1 - data.val_fraction)
    return max(round(share * sum(case.split != "test" for case in given)), 1)


def _training_inputs(in_folds: Sequence[Case], dataset: Dataset) -> list[Input]:
    """The training inputs. With folds, those of any fold, so that all folds read them alike."""
    if not in_folds:
        return dataset.inputs(dataset.of_split("train"))
    pool = {case.line for case in in_folds if case.split != "test" and case.paths}
    unopened = pool - {case.line for case in dataset.cases}
    rest = Dataset([c for c in in_folds if c.line in unopened], dataset.problems, dataset.job)
    inputs = {
        c.line: part.inputs([c]) for part in (dataset, rest) for c in part.cases if c.line in pool
    }
    return [opened for line in sorted(inputs) for opened in inputs[line]]
