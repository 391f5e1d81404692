"""The baseline of a run on frozen features: a linear model on each case's mean feature vector."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from gigatrain.data.cases import Case
from gigatrain.data.covariates import encode
from gigatrain.data.inputs import PreparedImage
from gigatrain.data.samples import ScaledImage
from gigatrain.data.splits import patient_of
from gigatrain.engine import Session
from gigatrain.failures import errors_naming
from gigatrain.features.vectors import Vectors
from gigatrain.tasks.network import Network
from gigatrain.tasks.pooled.forward import Forward
from gigatrain.tasks.pooled.frozen import is_frozen
from gigatrain.tasks.pooled.predictor import PooledPredictor
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.pooled.ridge import fit_ridge
from gigatrain.tasks.pooled.task import Pooled
from gigatrain.tasks.prediction import Predictor, check_finite

_BLOCK = 2**20  # values that are read at a time
_SMALLEST_DEVIATION = 0.05  # of the average over features, so that a dead one is not amplified

Mean = np.ndarray | None  # a case's mean vector; None if it is all background


def has_frozen_features(network: Network) -> bool:
    return is_frozen(network) or network.preprocessing.kind == "features"


def mean_vector(
    forward: Forward, case: Case, images: Iterable[ScaledImage], session: Session
) -> Mean:
    """The mean over the vectors of all the case's images. They are read a block at a time."""
    total, count = np.zeros(1), 0
    with errors_naming(case.name):
        for files, image in zip(case.images, images, strict=True):
            if isinstance(vectors := forward.input(files, image, session)[1], Vectors):
                total, count = total + _sum(vectors), count + vectors.count
        check_finite(torch.from_numpy(total))
    return (total / count).astype(np.float32) if count else None


def _sum(vectors: Vectors) -> np.ndarray:
    total, step = np.zeros(vectors.width), max(_BLOCK // vectors.width, 1)
    with vectors.rows() as rows:
        for first in range(0, vectors.count, step):
            total += np.sum(rows[first : min(first + step, vectors.count)], 0, np.float64)
    return total


@dataclass(frozen=True)
class Baseline:
    """A linear model on mean features. No field is of a single case, so it can be stored."""

    centre: np.ndarray  # the mean over the training cases' mean vectors
    weights: np.ndarray  # (features and covariates, logits), with the standardisation folded in
    bias: np.ndarray
    thresholds: np.ndarray  # chosen on validation, as the model's are

    @classmethod
    def fit(cls, task: Pooled, cases: Sequence[Case], means: Sequence[Mean]) -> Self | None:
        """The baseline of these training cases, or None if none of them has features."""
        if not (known := [mean for mean in means if mean is not None]):
            return None
        centre, spread = np.asarray(np.mean(known, 0, float)), np.std(known, 0, float)
        inputs = np.array([_inputs(task, *pair, centre) for pair in zip(cases, means, strict=True)])
        # The covariates are standardised already. Together they get the weight of all features,
        # or else the penalty that hundreds of features need would silence them.
        covariates, varies = task.outputs.covariates, spread.mean() > 1e-6 * abs(centre).mean()
        gain = math.sqrt(len(centre) / max(len(task.covariates), 1))
        scale = 1 / spread.clip(_SMALLEST_DEVIATION * spread.mean()) if varies else 0 * spread
        scale, shift = np.r_[scale, [gain] * covariates], inputs.mean(0)
        inputs -= shift
        inputs *= scale
        weights, bias = np.zeros((len(scale), 0)), np.zeros(0)
        for target, labelled in task.labelled(cases):
            own, own_bias = fit_ridge(
                inputs[list(labelled)],
                np.stack([target.truth(case.labels) for case in labelled.values()]),
                list(map(patient_of, labelled.values())),
                target.baseline_loss,
                target.baseline_outputs,
            )
            own = np.broadcast_to(own * scale[:, None], (len(scale), target.logit_count))
            weights, bias = np.c_[weights, own], np.r_[bias, own_bias - shift @ own]
        return cls(centre, weights, bias, task.record(torch.from_numpy(bias)).thresholds)

    def calibrated(self, task: Pooled, cases: Sequence[Case], means: Sequence[Mean]) -> Self:
        """The baseline with the thresholds that these validation cases suggest."""
        records = task.calibrated(cases, self.records(task, cases, means))[1]
        return replace(self, thresholds=records[0].thresholds) if records else self

    def predict(
        self, predictor: Predictor, case: Case, images: Sequence[PreparedImage], session: Session
    ) -> PooledRecord:
        """The record of a case, from the features that the run's own predictor gets."""
        assert isinstance(predictor, PooledPredictor)
        read = replace(case, images=tuple(image.input.files for image in images))
        mean = mean_vector(predictor.forward, read, (image.scaled for image in images), session)
        return self.records(predictor.task, [case], [mean])[0]

    def records(
        self, task: Pooled, cases: Sequence[Case], means: Sequence[Mean]
    ) -> list[PooledRecord]:
        inputs = (_inputs(task, *pair, self.centre) for pair in zip(cases, means, strict=True))
        logits = (torch.from_numpy(row @ self.weights + self.bias) for row in inputs)
        return [replace(task.record(row), thresholds=self.thresholds) for row in logits]


def _inputs(task: Pooled, case: Case, mean: Mean, centre: np.ndarray) -> np.ndarray:
    """A case's features and covariates. One that is all background gets the average features."""
    features = centre if mean is None else mean
    return np.concatenate([features, encode(task.covariates, case.covariates)], dtype=np.float64)
