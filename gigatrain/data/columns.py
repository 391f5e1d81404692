"""How a task declares the columns that it reads from a table, and the strata of its split."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gigatrain.data.cases import Case

# Gives each case a stratum. Splits keep the strata's proportions, and train.balance evens them out.
Strata = Callable[[Sequence[Case]], list[str]]

# A finding is 1, 0 or unknown. A time is a number that is not negative. An event is 1 or 0,
# and so is a column of censoring, which is read as the event that it denies.
LabelKind = Literal["class", "finding", "number", "time", "event", "censored"]

_MOST_GRADES, _QUANTILES = 10, 4


def by_label(cases: Sequence[Case]) -> list[str]:
    """Each case's stratum: its first label. Cases without labels make one stratum."""
    return [case.labels[0] if case.labels else "" for case in cases]


def by_quantile(cases: Sequence[Case]) -> list[str]:
    """The quartile of the first number, or the number itself if there are few distinct ones."""
    labels = by_label(cases)
    if len(set(labels)) <= _MOST_GRADES:
        return labels
    numbers = [float(label) if label[-1].isdigit() else 0 for label in labels]
    edges = np.quantile(numbers, np.arange(1, _QUANTILES) / _QUANTILES)
    return list(map(str, np.searchsorted(edges, numbers)))


def by_rarest_finding(cases: Sequence[Case]) -> list[str]:
    findings = [[k for k, label in enumerate(case.labels) if label == "1"] for case in cases]
    counts = Counter(k for present in findings for k in present)
    return [str(min(present, key=counts.__getitem__, default="none")) for present in findings]


@dataclass(frozen=True)
class TaskColumns:
    """What a task reads from each row, besides the image, the patient and the split."""

    labels: tuple[str, ...] = ()
    label_kind: LabelKind | tuple[LabelKind, ...] = "class"  # for all labels, or for each
    files: Mapping[str, str] = field(default_factory=dict)  # the template of "mask" or "target"
    optional_files: tuple[str, ...] = ()  # those of "image", "mask" and "target" that may be empty
    merge_repeats: bool = True  # whether rows that name one image become one case
    strata: Strata = by_label
    optional_labels: bool = False  # whether an empty cell is an unknown label, and no mistake
    ranked: bool = True  # whether rows with different labels have a highest
    class_masks: Mapping[str, str] = field(default_factory=dict)  # the template of each class
    # What masks and boxes are to the task: its target, or evidence that only some rows have.
    annotations: Literal["target", "evidence"] | None = None

    @property
    def kinds(self) -> tuple[LabelKind, ...]:
        kind = self.label_kind
        return kind if isinstance(kind, tuple) else (kind,) * len(self.labels)
