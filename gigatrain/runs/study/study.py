"""A study: the cases of a run with their files opened, its task and its preprocessing."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import PIL.Image

from gigatrain.config.schema import Config
from gigatrain.data.augment import Augmenter
from gigatrain.data.cases import Case, parts_of
from gigatrain.data.crops import LabelPlaces
from gigatrain.data.dataset import Dataset
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import Batch, BatchOfImages, Sample
from gigatrain.features.files import FeatureFile
from gigatrain.features.places import outline
from gigatrain.images import preview
from gigatrain.images.image import Image
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.masked import masked_like, unmasked
from gigatrain.tasks import Task


@dataclass
class Study:
    dataset: Dataset
    task: Task
    preprocessing: Preprocessing
    patch: int | None = None  # the side of the network's patches, if it has some
    _samples: dict[Case, Sample] = field(default_factory=dict)

    def sample(self, case: Case) -> Sample:
        """Cached, since finding the background reads pixels."""
        if len(case.images) > 1:
            return Sample.of_bag([self.sample(part).source for part in case.parts])
        if case not in self._samples:
            self._samples[case] = self.task.sample(self.dataset, case, self.preprocessing)
        return self._samples[case]

    def arguments(self, batch: Batch) -> list[Image]:
        """What the objective is called with."""
        each = (self.task.arguments(sample, self.preprocessing) for sample in batch.samples)
        if len(batch.samples) == 1:
            return next(each)
        if not batch.arguments:
            batch.arguments.extend(map(BatchOfImages, zip(*each, strict=True)))
        return batch.arguments

    def whole(self, case: Case) -> Batch:
        """A case as it is validated: not cropped, and not augmented."""
        return Batch((case,), (self.task.with_target(self.sample(case), (), None),))

    def augmenter(self, config: Config) -> Augmenter:
        defaults = self.task.defaults(config).augmentations
        return replace(Augmenter.of(config, self.preprocessing, defaults), patch=self.patch)

    def count(self, split: str) -> str:
        """The number of images in a split, and of each class, as in "4 (2 'a', 2 'b')"."""
        cases = self.dataset.of_split(split)
        counts = self.task.label_counts(cases) if cases else {}
        by_class = ", ".join(f"{count} '{name}'" for name, count in counts.items())
        total = str(len(cases))
        if any(case.bag for case in cases):
            total = f"{len(parts_of(cases))} in {total} bags"
        return f"{total} ({by_class})" if counts else total

    def prepare(self) -> None:
        """Make every sample now, with the ranks sharing the work, and report those that fail."""
        found = self.dataset.for_each(
            "Preparing images", lambda case: {part: self.sample(part) for part in case.parts}
        )
        self._samples = {part: sample for own in found.values() for part, sample in own.items()}

    def find_labels(self) -> None:
        """Note where the labels of the training images lie, for crops to follow."""

        def places(case: Case) -> LabelPlaces | None:
            sample = self.sample(case)
            if case.split != "train" or not sample.labels:
                return None
            return LabelPlaces.of(unmasked(sample.labels))

        for case, found in self.dataset.for_each("Finding labels", places).items():
            if found:
                self._samples[case] = replace(self.sample(case), places=found)

    def pixels(self, case: Case) -> int:
        """Of its largest image."""
        views = map(self.preprocessing.view, self.dataset.images([case]))
        return max(math.prod(view.shape[1:]) for view in views)

    def thumbnail(self, case: Case, side: int) -> PIL.Image.Image:
        """A small picture with the labels in colour, and skipped background dark."""
        case = max(case.parts, key=self.pixels)
        if isinstance(file := self.dataset.image(case), FeatureFile):
            return outline(file, side)
        sample = self.sample(case)
        view, tones = sample.source.image, sample.source.tones
        zeros = InMemory(np.broadcast_to(np.uint8(0), (1, *view.shape[1:])))
        depth = preview.busiest_plane(labels := sample.labels or zeros)
        backdrop = preview.Backdrop(self.dataset.image(case), view, tones, depth, side)
        return backdrop.with_labels(labels, masked_like(view, zeros, 1))

    def images_by_size(self, split: str) -> list[Case]:
        """Each image of a split as a case of its own, the smallest first."""
        return sorted(parts_of(self.dataset.of_split(split)), key=self.pixels)

    def by_size(self, split: str) -> list[Case]:
        return sorted(self.dataset.of_split(split), key=self.pixels)


def computed_pixels(image: Image) -> float:
    """The number of pixels that are not skipped as background."""
    return math.prod(image.shape[1:]) * image._foreground_share
