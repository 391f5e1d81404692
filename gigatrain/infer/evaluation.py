"""Scores a cohort: each case is predicted as by `predict`, and then compared with its labels."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case
from gigatrain.data.dataset import for_each
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.problems import Problems
from gigatrain.data.samples import computed_pixels
from gigatrain.distributed.garbage import short_collections
from gigatrain.distributed.job import Job
from gigatrain.distributed.progress import Progress
from gigatrain.infer.cohort import Cohort, holders
from gigatrain.infer.ensemble import closest_to_mean, load_model, merged_task
from gigatrain.infer.flags import MaskFlags
from gigatrain.infer.model import Model, OpenCase
from gigatrain.infer.scores import Scores
from gigatrain.store.baselines import read_baseline
from gigatrain.store.run import Run, members_of
from gigatrain.tasks.pooled.evidence import mask_settings
from gigatrain.tasks.pooled.locating import Located, LocatedScores, Locator
from gigatrain.tasks.pooled.task import Pooled
from gigatrain.tasks.records import Record

log = logging.getLogger("gigatrain")


class _Scored(NamedTuple):
    record: Record
    baseline: Record | None
    located: list[Located]  # of a pooled case's annotated images


@dataclass
class Evaluator:
    cohort: Cohort
    job: Job
    trust_code: bool = False
    masks: MaskFlags = field(default_factory=MaskFlags)

    def scores(self, runs: Sequence[Run]) -> Scores:
        """The scores of one run, of an ensemble, or of a cross-validation out of fold."""
        cohort, members = self.cohort, members_of(runs)
        task, numbers = merged_task(members), list(range(len(cohort.cases)))
        folds: list[int] = []
        if cohort.out_of_fold:
            folds = self._folds(runs[0])
            work = [([m], [n for n in numbers if folds[n] == k]) for k, m in enumerate(members)]
        elif task.outputs.dense:  # these networks run as one. Others are loaded one at a time
            work = [(members, numbers)]
        else:
            work = [([member], numbers) for member in members]
        records, baselines = defaultdict(list), defaultdict[int, list](list)
        located = defaultdict[int, list](list)
        for part, own in (pair for pair in work if pair[1]):
            own_task = merged_task(part)
            for number, scored in zip(own, self._records(part, own), strict=True):
                record, baseline, places = scored
                located[number].append(places)
                records[number].append(task.convert(own_task, record))
                baselines[number].append(baseline and task.convert(own_task, baseline))
        task = task.for_table(cohort.table.data, cohort.translation)
        mean, is_complete = task.record_type.mean, all(map(all, baselines.values()))
        linear = [mean(baselines[n]) for n in numbers] if is_complete else []
        scores = Scores(task, cohort.cases, [mean(records[n]) for n in numbers], folds, linear)
        if not isinstance(task, Pooled) or not any(own[0] for own in located.values()):
            return scores
        each = [located[n][closest_to_mean(records[n])] for n in numbers]
        example = next(record for own in each for record in own)
        return replace(scores, located=each, locating=LocatedScores(task.evidence, example))

    def _folds(self, run: Run) -> list[int]:
        """For each case, the number of the fold that held it out."""
        table = self.cohort.table.data.table
        cases, problems = self.cohort.as_read_by(run.members[0])[1], Problems(table)
        folds, held_out = holders(run, cases, table)
        for case in (case for case, fold in zip(cases, folds, strict=True) if fold is None):
            problems.add(case.line, f"no fold of {run} has {case.name}. Score it with --data.")
        problems.stop_if_any()
        if (left := held_out - sum(len(case.images) for case in cases) - self.cohort.left_out) > 0:
            log.warning(
                "%d cases of the folds of %s are not among those that are scored.", left, run
            )
        return [fold or 0 for fold in folds]

    def _records(self, runs: Sequence[Run], numbers: Sequence[int]) -> list[_Scored]:
        """The records that these runs, as one model, and their baseline give some of the cases."""
        job, (config, cases) = self.job, self.cohort.as_read_by(runs[0])
        cases, trained = [cases[number] for number in numbers], load_model(runs, self.trust_code)
        task = trained.task.for_table(config.data, config.translation)
        data = mask_settings(config.data) if isinstance(task, Pooled) else config.data
        network = replace(trained.network, preprocessing=_for_table(trained.preprocessing, data))
        model = Model(task, network, runs, caches_features=True)
        model.options = replace(self.masks.for_model(model), probabilities=True)
        task.check(cases, problems := Problems(config.data.table))

        def prepare(case: Case) -> tuple[OpenCase, Callable, Callable | None]:
            opened, locate = model.open(case), None
            if isinstance(task, Pooled) and any(image.is_annotated for image in case.images):
                locate = Locator(task.evidence, config.data).scorer(case, opened.images)
            return opened, task.scorer(case, opened.images), locate

        prepared = for_each("Preparing images", prepare, cases, problems, job)
        costs = [sum(computed_pixels(i.scaled.image) for i in prepared[c][0].images) for c in cases]
        after = dict(pairwise(cases[number] for number in job.share(costs)))
        session = model.session(job, config.memory)

        baseline = read_baseline(runs[0].path)  # runs that have one come one at a time

        def record(case: Case) -> _Scored:
            opened, score, locate = prepared[case]
            session.upcoming = iter(
                model.first_input(prepared[after[case]][0]) if case in after else ()
            )
            result = model.predict(opened, session, files=bool(locate))
            linear = baseline.predict(model.predictor, *opened, session) if baseline else None
            places = job.team.from_first(lambda: locate(result, model.options)) if locate else []
            return _Scored(
                job.team.from_first(lambda: score(result, model.options)), linear, places
            )

        with Progress(sum(costs), job.leads) as progress, short_collections():
            session.on_tile = progress.on_tile
            return job.map(record, cases, costs, progress.counting("image", len(cases)))


def _for_table(preprocessing: Preprocessing, data: Data) -> Preprocessing:
    """The preprocessing, with what a table's settings say of its own files."""
    masks = preprocessing.masks.for_table(data.mask_axes, data.annotation_origin, bool(data.labels))
    orientation = data.orientation or preprocessing.orientation
    return preprocessing.model_copy(update={"masks": masks, "orientation": orientation})
