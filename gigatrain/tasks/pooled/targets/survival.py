"""The time to an event, with censoring: a hazard for each of a few intervals of time.

The likelihood is that of Gensheimer and Narasimhan (2019). Unlike Cox's, which needs batches, it
is a sum over cases, so it works with one case in a step.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.config.schema import Data, Train
from gigatrain.data.cases import Case
from gigatrain.data.columns import TaskColumns
from gigatrain.errors import Error
from gigatrain.tasks import losses as built_in
from gigatrain.tasks.charts import Chart
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.pooled.targets.survival_metrics import concordance, kaplan_meier
from gigatrain.tasks.pooled.targets.target import CHOOSE_SPLIT, Scored, Shown, Target
from gigatrain.tasks.prediction import Prediction

log = logging.getLogger("gigatrain")

_FEW_EVENTS = 10


def _by_event(cases: Sequence[Case]) -> list[str]:
    return [case.labels[1] for case in cases]


def _likelihood() -> built_in.Loss:
    return built_in.cross_entropy()


class Survival(Target):
    """A survival target, whose labels are time and event.

    The network gives each hazard's logit, less `baseline`. Its scores are the risk, and then the
    chance to have no event by the end of each interval. The risk is 1 less the mean of those.
    """

    built_in_losses: ClassVar = {
        "likelihood": _likelihood,
        "focal": built_in.focal,
        "cox": _likelihood,
    }

    ends: list[float]  # of the intervals; each starts just after the one before
    baseline: list[float] = [0]  # the logit of each interval's hazard in the training set
    proportional: bool = False  # whether all intervals take the mean logit, as Cox's loss needs

    @classmethod
    def columns(cls, data: Data) -> TaskColumns:
        if not data.time or bool(data.event) == bool(data.censored):
            raise Error(
                "Survival needs the column data.time, and either data.event (1: it happened) or "
                "data.censored (1: it did not). Name them in the config."
            )
        labels = data.time, data.event or data.censored or ""
        return TaskColumns(
            labels, ("time", "event" if data.event else "censored"), strata=_by_event, ranked=False
        )

    @classmethod
    def from_cases(cls, data: Data, cases: Sequence[Case]) -> Self:
        count = data.intervals
        times = [float(case.labels[0]) for case in cases if case.labels[1] == "1"]
        if not times:
            raise Error(
                f"{data.table} has no event for training. Check that 1 means an event in "
                "data.event, and none in data.censored."
            )
        quantiles = np.quantile(times, np.arange(1, count + 1) / count, method="inverted_cdf")
        ends = {f"{end:g}": end for end in quantiles.tolist()}  # they name columns
        if len(ends) < count:
            log.info("The events have few distinct times, so there are %d intervals", len(ends))
        target = cls(classes=["risk"], ends=list(ends.values()))
        outcomes = target.outcomes(np.stack([target.truth(case.labels) for case in cases]))
        # The halves keep the logit finite where all who are left have the event.
        target.baseline = np.log(
            ((outcomes == 1).sum(0) + 0.5) / ((outcomes == 0).sum(0) + 0.5)
        ).tolist()
        return target

    @classmethod
    def example(cls, data: Data) -> Self:
        return cls(classes=["risk"], ends=list(range(1, data.intervals + 1)))

    @property
    def label_count(self) -> int:
        return 2

    @property
    def logit_count(self) -> int:
        return len(self.ends)

    @property
    def score_count(self) -> int:
        return 1 + len(self.ends)

    def warnings(self, cases: Sequence[Case]) -> Iterator[str]:
        for side in ("val", "test"):
            events = _by_event([case for case in cases if case.split == side])
            if events and (count := events.count("1")) < _FEW_EVENTS:
                fact = f"{side} has only {count} events, so its concordance says little."
                yield f"{fact} {CHOOSE_SPLIT}"

    def label_counts(self, cases: Sequence[Case]) -> dict[str, int]:
        counts = Counter(_by_event(cases))
        return {"event": counts["1"], "censored": counts["0"]}

    def label_cells(self, labels: Sequence[str], column: str) -> dict[str, str]:
        return dict(zip(("time", "event"), labels, strict=True))

    def truth(self, labels: Sequence[str]) -> np.ndarray:
        return np.array(labels, float)

    def outcomes(self, truth: np.ndarray) -> np.ndarray:
        """For each interval: 1 if the event is in it, 0 if it is survived, and otherwise NaN.

        A censored case survives an interval if it is followed up to the middle of it.
        """
        time, event, ends = truth[..., :1], truth[..., 1:] == 1, np.array(self.ends)
        starts = np.r_[-np.inf, ends[:-1]]
        known = np.where(event, time > starts, time >= (starts.clip(0) + ends) / 2)
        return np.where(known, event & (time <= ends), np.nan)

    def _hazards(self, logits: Tensor) -> Tensor:
        """The hazards' logits. The intervals are the last dimension."""
        offsets = logits.mean(-1, keepdim=True) if self.proportional else logits
        return offsets + logits.new_tensor(self.baseline)

    def scores(self, logits: Tensor) -> Tensor:
        log_survival = F.logsigmoid(-self._hazards(logits.movedim(0, -1)).movedim(-1, 0)).cumsum(0)
        return torch.cat([-log_survival.expm1().mean(0, keepdim=True), log_survival.exp()])

    def configure(self, train: Train) -> None:
        self.proportional = train.loss == "cox"
        if self.proportional and (train.batch_size or 1) < 2:
            raise Error("train.loss: cox compares the cases of a batch. Set train.batch_size.")

    def losses(self, logits: Tensor, truth: np.ndarray, chosen: built_in.Loss | None) -> Tensor:
        """Each case's loss. Cox's only ranks a batch, so the likelihood sets the common level."""
        if not self.proportional or len(logits) == 1:
            return super().losses(logits, truth, chosen)
        risks, (times, events) = logits.mean(1), logits.new_tensor(truth).T
        at_risk = risks.expand(len(risks), -1).masked_fill(times < times[:, None], -torch.inf)
        level = risks.mean()
        likelihood = super().losses(((risks - level).detach() + level)[:, None], truth, chosen)
        return events * (at_risk.logsumexp(1) - risks) + likelihood - likelihood.detach()

    def loss(self, logits: Tensor, truth: np.ndarray, chosen: built_in.Loss | None) -> Tensor:
        wanted = self.outcomes(truth)
        return built_in.loss_of_known(chosen or _likelihood(), self._hazards(logits), wanted, 1)

    @property
    def baseline_outputs(self) -> int:
        return 1

    def baseline_loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Cox's partial likelihood, with Breslow's rule for ties."""
        countdown, order = (-truth[:, 0]).sort()
        risks, last_tied = (
            outputs[order, 0],
            torch.searchsorted(countdown, countdown, right=True) - 1,
        )
        return (truth[order, 1] * (risks.logcumsumexp(0)[last_tied] - risks)).sum()

    def predict(self, record: PooledRecord) -> Prediction:
        names, scores = ["risk", *(f"survival_{end:g}" for end in self.ends)], record.scores
        return Prediction(f"{scores[0]:.6g}", values=dict(zip(names, scores.tolist(), strict=True)))

    def shown(self, record: PooledRecord) -> Shown:
        return Shown(0, "Risk")

    def contrasts(self) -> dict[str, np.ndarray]:
        return {"risk": np.full(self.logit_count, 1 / self.logit_count)}

    def metrics(self, scored: Scored, full: bool) -> dict[str, float]:
        return {"c_index": concordance(scored.truth[:, 0], scored.truth[:, 1], scored.scores[:, 0])}

    def selection_score(self, row: dict[str, float]) -> float:
        return row["val_c_index"]

    def charts(self, scored: Scored, full: bool) -> list[Chart | None]:
        return [kaplan_meier(scored.truth, scored.scores[:, 0])]

    def convert(self, other: Self, record: PooledRecord) -> PooledRecord:
        """A record of `other` on this model's intervals: the curve interpolated, the risk kept."""
        curve = np.interp(self.ends, [0, *other.ends], [1, *record.scores[1:]])
        return PooledRecord(np.r_[record.scores[0], curve], self.cutoffs)
