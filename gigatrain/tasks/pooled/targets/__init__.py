"""The kinds of target that a pooled network can learn.

To add one, write a subclass of `Target`, list it in `KINDS`, and name it in `TargetKind` of
`config/conditions.py`. It is then a task of its own, and can be part of `mixed`.
"""

from gigatrain.tasks.pooled.targets.classification import Classification
from gigatrain.tasks.pooled.targets.regression import Regression
from gigatrain.tasks.pooled.targets.survival import Survival
from gigatrain.tasks.pooled.targets.target import Target

__all__ = ["KINDS", "Target"]

KINDS: dict[str, type[Target]] = {
    "classification": Classification,
    "regression": Regression,
    "survival": Survival,
}
