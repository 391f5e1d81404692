"""The record of a pooled task."""

from dataclasses import dataclass

import numpy as np

from gigatrain.tasks.records import Record


@dataclass(frozen=True, eq=False)
class PooledRecord(Record):
    """A case's scores, with the thresholds of the model that gave them.

    So a group, an ensemble and cases from different folds all decide at the right thresholds.
    """

    scores: np.ndarray  # probabilities or values
    thresholds: np.ndarray  # one for each score; only classes use them

    def __getitem__(self, span: slice) -> "PooledRecord":
        return PooledRecord(self.scores[span], self.thresholds[span])
