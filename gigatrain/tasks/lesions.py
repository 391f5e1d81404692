"""Metrics by lesion, for any task that makes findings: recall, precision and FROC.

findings = Findings.above("nodule", probabilities)    # a lazy one-channel image
hits = match(findings, mask_or_shapes)                # what a case's record keeps
lesion_metrics([hits, ...])                           # over all cases
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gigatrain.images.masks.matching import Hits

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RATES = 2.0 ** np.arange(-3, 4)  # the false findings a case at which `froc` is taken

CaseHits = Mapping[str, Hits]  # by class


def together(parts: Sequence[Hits]) -> Hits:
    """The hits of several images as one."""
    lesion_scores, false_scores, *counts = zip(*parts, strict=True)
    return Hits(np.concatenate(lesion_scores), np.concatenate(false_scores), *map(sum, counts))


def _by_class(cases: Sequence[CaseHits]) -> dict[str, Hits]:
    return {name: together([case[name] for case in cases]) for name in cases[0]} if cases else {}


def _curve(hits: Hits, cases: int, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The false findings a case and the sensitivity, at each of some falling thresholds."""

    def reaching(scores: np.ndarray) -> np.ndarray:
        firsts = np.searchsorted(-thresholds, -scores)
        return np.bincount(firsts, minlength=len(thresholds) + 1)[:-1].cumsum()

    lesions = len(hits.lesion_scores) or np.nan
    return reaching(hits.false_scores) / cases, reaching(hits.lesion_scores) / lesions


def _froc(hits: Hits, cases: int) -> float:
    """The mean sensitivity at `RATES`, on the curve whose points are joined by straight lines.

    Beyond its last point the curve is level. Only the points next to each rate are computed, since
    an interval takes a thousand curves.
    """
    ranks = (RATES * cases).astype(int)  # of the false findings that exceed each rate
    ranks = ranks[ranks < len(hits.false_scores)]
    scores = -np.partition(-hits.false_scores, ranks)[ranks] if len(ranks) else np.zeros(0, "f4")
    ends = np.array([np.inf, np.finfo(np.float32).min], np.float32)
    thresholds = np.unique(np.concatenate([scores, np.nextafter(scores, np.inf), ends]))[::-1]
    return float(np.interp(RATES, *_curve(hits, cases, thresholds)).mean())


def lesion_metrics(cases: Sequence[CaseHits], froc: bool = True) -> dict[str, np.ndarray]:
    """The metrics over the lesions of all cases together, each with a value for each class."""
    each = _by_class(cases).values()
    metrics = {
        "lesion_recall": [h.lesions_found / (len(h.lesion_scores) or np.nan) for h in each],
        "lesion_precision": [h.findings_true / (h.findings or np.nan) for h in each],
    }
    if froc:
        metrics["froc"] = [_froc(hits, len(cases)) for hits in each]
    return {name: np.array(values) for name, values in metrics.items()} if each else {}


@dataclass
class FrocChart:
    """The FROC curve of each class that has lesions."""

    cases: Sequence[CaseHits]
    title: str = "FROC: the share of lesions that are hit"

    def _curves(self) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
        for name, hits in _by_class(self.cases).items():
            if len(hits.lesion_scores):
                scores = np.concatenate([hits.lesion_scores, hits.false_scores, [np.inf]])
                thresholds = np.unique(scores[scores > -np.inf])[::-1]
                yield name, thresholds, *_curve(hits, len(self.cases), thresholds)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield the points of the curves, from the highest threshold to the lowest."""
        for name, thresholds, rates, shares in self._curves():
            for point in zip(thresholds.tolist(), rates.tolist(), shares.tolist(), strict=True):
                columns = "threshold", "false_findings_per_case", "sensitivity"
                yield {"class": name} | dict(zip(columns, point, strict=True))

    def draw(self, axes: "Axes") -> None:
        # At 257 places, among which are the rates, a curve of a million points stays small.
        along = 2 ** np.linspace(-4, 4, 257)
        marked = np.flatnonzero(np.isin(along, RATES)).tolist()
        for name, _, rates, shares in self._curves():
            line = np.interp(along, rates, shares)
            axes.plot(along, line, "o-", label=name, markevery=marked, clip_on=False, zorder=3)
        axes.set_xscale("log", base=2)
        axes.set_xticks(RATES, ["1/8", "1/4", "1/2", "1", "2", "4", "8"])
        axes.set(xlabel="false findings a case", ylabel="sensitivity", ylim=(0, 1))
        axes.set_xlim(along[0], along[-1])
