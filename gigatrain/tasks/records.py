"""A record is what is kept of one scored case. Metrics are computed from records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Record:
    """The stored result of a scored case. Each task has a subclass, whose fields are arrays."""

    def as_json(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{name: np.array(value, float) for name, value in fields.items()})

    @classmethod
    def mean(cls, records: Sequence[Self]) -> Self:
        """The record of a group, or of an ensemble."""
        if len(records) == 1:
            return records[0]
        names = vars(records[0])
        return cls(**{name: np.mean([getattr(r, name) for r in records], 0) for name in names})


class SumOfGaps(float):
    """A metric that sums the absolute values of `gaps`, so that noise only raises it."""

    gaps: np.ndarray

    @classmethod
    def of(cls, gaps: np.ndarray) -> Self:
        metric = cls(abs(gaps).sum())
        metric.gaps = gaps
        return metric


def mean_of_known(values: Sequence[float] | np.ndarray) -> float:
    """The mean of the values that are not NaN."""
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else np.nan
