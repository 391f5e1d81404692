"""Warns of mask classes that resampling loses, and of classes that validation lacks."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gigatrain.data.cases import Case
from gigatrain.data.class_masks import has_class
from gigatrain.data.dataset import Dataset
from gigatrain.data.masks import labels_in, open_mask
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import Sample
from gigatrain.errors import Error
from gigatrain.images.masks.annotations import is_annotation
from gigatrain.images.masks.labels import IGNORED, label_counts
from gigatrain.images.masks.layers import class_counts
from gigatrain.images.views.masked import unmasked

log = logging.getLogger("gigatrain")

_COUNTED_PIXELS = 2**30  # of masks before training, over all images together


def _file(case: Case, name: str) -> Path | None:
    return case.only_image.mask or case.only_image.masks_of([name])[0]


@dataclass
class MaskCheck:
    dataset: Dataset
    preprocessing: Preprocessing
    classes: Sequence[str]
    numbers: Mapping[str, int]  # the class of each mask value and annotation name

    def warn(self, sample_of: Callable[[Case], Sample], everything: bool) -> None:
        """Warn of lost or absent classes. Reads only the smallest masks, unless `everything`."""
        dataset = self.dataset
        chosen = self._smallest(math.inf if everything else _COUNTED_PIXELS)

        def kept_and_lost(case: Case) -> tuple[set[int], list[str]] | None:
            if case not in chosen:
                return None
            try:
                labels = sample_of(case).labels
                kept = set(class_counts(unmasked(labels))) if labels else set()
                return kept, self._lost(case, kept)
            except Error:  # reported when the mask is used
                return None

        by_case = dataset.for_each("Counting labels", kept_and_lost)
        dataset.problems.warn(
            [
                (case.line, f"the class '{name}' of {_file(case, name)} vanishes in resampling")
                for case, own in by_case.items()
                for name in (own[1] if own else ())
            ],
            "It has no pixel at the training resolution. Lower data.mpp or data.spacing, unless "
            "other outlines cover it.",
        )
        validation = [by_case[case] for case in dataset.of_split("val")]
        if validation and all(validation):
            present = {number for own in validation if own for number in own[0]}
            if absent := [name for n, name in enumerate(self.classes) if n and n not in present]:
                log.warning(
                    "%s: no val mask has the class '%s', so its Dice says nothing of how well it "
                    "is found. Choose the validation images in a column 'split'.",
                    dataset.problems.table,
                    "' or '".join(absent),
                )

    def _lost(self, case: Case, kept: set[int]) -> list[str]:
        """The classes of a case's mask file that resampling loses."""
        path, pyramid = case.only_image.mask, self.dataset.image(case)
        options = self.preprocessing.masks
        if not self._is_resampled(case):
            return []
        if not path:
            files, numbers = case.only_image.class_masks, self.numbers
            missed = [(name, file) for name, file in files if self.classes.index(name) not in kept]
            return [name for name, file in missed if has_class(file, pyramid, numbers, options)]
        if is_annotation(path):  # its names tell, and painting a whole slide takes long
            stored = {self.numbers[name] for name in labels_in(path, pyramid, None, options)}
        else:
            mask = open_mask(path, pyramid, None, self.numbers, 0, options, self.classes)
            stored = set(label_counts(mask))
        return [self.classes[n] for n in sorted(stored - {0, IGNORED, *kept})]

    def _is_resampled(self, case: Case) -> bool:
        return set(self.dataset.image(case).grid(self.preprocessing.spacing)[1]) != {1}

    def _smallest(self, pixels: float) -> set[Case]:
        """The cases with the smallest masks, until they add up to `pixels`."""

        def cost(case: Case) -> int:
            mask, pyramid = case.only_image.mask, self.dataset.image(case)
            if mask and not is_annotation(mask):
                return math.prod(pyramid.levels[0].shape[1:])
            return math.prod(self.preprocessing.view(pyramid).shape[1:])

        cases = (c for c in self.dataset.cases if self._is_resampled(c) or c.split == "val")
        costs, chosen = {case: cost(case) for case in cases}, set()
        for case in sorted(costs, key=costs.__getitem__):
            if pixels <= 0:
                break
            chosen.add(case)
            pixels -= costs[case]
        return chosen
