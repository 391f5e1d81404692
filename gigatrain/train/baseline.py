"""Computes a run's frozen features before its first epoch, and fits the baseline to them."""

from gigatrain.data.cases import Case
from gigatrain.distributed.job import Job
from gigatrain.distributed.progress import Progress, TimeLeft
from gigatrain.report.epochs import Row
from gigatrain.store.baselines import save_baseline
from gigatrain.tasks.pooled.baseline import Baseline, Mean, mean_vector
from gigatrain.tasks.pooled.objective import PooledObjective
from gigatrain.tasks.pooled.task import Pooled
from gigatrain.train.step import Step


def mean_vectors(step: Step, job: Job, left: TimeLeft | None) -> dict[Case, Mean]:
    """The mean vector of each training and validation case.

    A frozen backbone's features are in the cache afterwards, so all epochs take equally long.
    """
    study, objective = step.study, step.objective
    assert isinstance(objective, PooledObjective)
    cases = study.dataset.of_split("train") + study.dataset.of_split("val")
    costs = list(map(study.cost, cases))
    step.set_mode(training=False)

    def mean(case: Case) -> Mean:
        return mean_vector(objective.unaugmented, case, study.sample(case).sources, step.session)

    with Progress(sum(costs), job.leads, delay=2, left=left) as progress:
        step.session.on_tile = progress.on_tile
        means = job.map(mean, cases, costs, progress.counting("features of case", len(cases)))
    step.session.on_tile = None
    return dict(zip(cases, means, strict=True))


def fit_baseline(step: Step, means: dict[Case, Mean]) -> Row:
    """Fit and store the baseline, and return its validation metrics, named as an epoch's are."""
    task, (training, validation) = (
        step.study.task,
        map(step.study.dataset.of_split, ("train", "val")),
    )
    assert isinstance(task, Pooled)
    baseline = Baseline.fit(task, training, [means[case] for case in training])
    if not (baseline and validation):
        save_baseline(step.study.spec.output, baseline)
        return {}
    held_out = validation, [means[case] for case in validation]
    save_baseline(step.study.spec.output, baseline.calibrated(task, *held_out))
    metrics = task.metrics(validation, baseline.records(task, *held_out), full=False)
    return {f"val_{name}": value for name, value in metrics.items()}
