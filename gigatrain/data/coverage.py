"""Stops a study whose training cases lack something that the model has to learn."""

from collections.abc import Sequence

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case
from gigatrain.data.cells import is_missing
from gigatrain.data.columns import TaskColumns
from gigatrain.data.covariates import fit_covariates
from gigatrain.errors import Error

# Chance leaves some rare categories out of training. It does not explain more patients than both
# this number and this share of a held-out split.
_RARE_PATIENTS, _RARE_SHARE = 2, 0.25
_NAMED = 5  # categories in a message


def check_coverage(data: Data, columns: TaskColumns, cases: Sequence[Case]) -> None:
    """Raise if the training cases lack what the model must learn. `cases` are the whole study."""
    _check_negatives(data, columns, [case for case in cases if case.split == "train"])
    for number, covariate in enumerate(fit_covariates(data.covariates or (), cases)):
        for split in ("val", "test"):
            held_out = (case for case in cases if case.split == split)
            known = [case for case in held_out if not is_missing(case.covariates[number])]
            untrained = [case for case in known if covariate.is_untrained(case.covariates[number])]
            if _patients(untrained) > max(_RARE_PATIENTS, _RARE_SHARE * _patients(known)):
                names = list(dict.fromkeys(case.covariates[number] for case in untrained))
                raise Error(
                    f"{data.table}: in {len(untrained)} of {len(known)} cases of {split}, "
                    f"'{covariate.name}' has a category that no training case has: "
                    f"{', '.join(names[:_NAMED])}. Write the categories alike in all rows, or "
                    "leave the column out of data.covariates."
                )


def _patients(cases: Sequence[Case]) -> int:
    return len({case.cluster or case.patient or case.line for case in cases})


def _check_negatives(data: Data, columns: TaskColumns, training: Sequence[Case]) -> None:
    lacking = [
        name
        for number, (name, kind) in enumerate(zip(columns.labels, columns.kinds, strict=True))
        if kind == "finding" and all(case.labels[number] != "0" for case in training)
    ]
    if lacking:
        raise Error(
            f"{data.table}: no training row has a 0 for {', '.join(map(repr, lacking))}, so the "
            "model would find it in every image. Blank and -1 mean unknown. If they mean absent, "
            'set data.labels: {"": 0} or {-1: 0}.'
        )
