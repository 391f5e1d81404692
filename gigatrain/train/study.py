"""A study: the cases of a run with their files opened, and all that was decided from them."""

import math
from dataclasses import dataclass, field, replace

import PIL.Image

from gigatrain.config.spec import RunSpec
from gigatrain.data.cases import Case, parts_of
from gigatrain.data.crops import LabelPlaces
from gigatrain.data.dataset import Dataset
from gigatrain.data.inputs import SOURCES
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import Batch, Sample, computed_pixels
from gigatrain.images.views.masked import unmasked
from gigatrain.store.resuming import Resumed
from gigatrain.tasks import Task


@dataclass
class Study:
    spec: RunSpec
    task: Task
    preprocessing: Preprocessing
    dataset: Dataset
    resumed: Resumed | None = None
    _samples: dict[Case, Sample] = field(default_factory=dict)

    @property
    def has_heatmaps(self) -> bool:
        """Whether the run's report ends with heatmaps of some validation cases."""
        return SOURCES[self.spec.data.source].has_pixels and not self.task.outputs.dense

    def sample(self, case: Case) -> Sample:
        """A case's lazy images. They are kept, since finding the background reads pixels."""
        if len(case.images) > 1:
            return Sample.of_bag([self.sample(part).source for part in case.parts])
        if case not in self._samples:
            opened = self.dataset.input(case)
            self._samples[case] = self.task.sample(case, opened, self.preprocessing)
        return self._samples[case]

    def whole(self, *cases: Case) -> Batch:
        """A batch of cases as they are validated: not cropped, and not augmented."""
        return Batch(cases, tuple(self.task.with_target(self.sample(c), (), None) for c in cases))

    def cost(self, case: Case) -> float:
        """The pixels that are computed for a whole case."""
        return sum(computed_pixels(source.image) for source in self.sample(case).sources)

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
        made = self.dataset.for_each(
            "Preparing images", lambda case: {part: self.sample(part) for part in case.parts}
        )
        self._samples = {part: sample for own in made.values() for part, sample in own.items()}

    def find_labels(self) -> None:
        """Note where the labels of the training images lie, for crops to follow."""

        def places(case: Case) -> LabelPlaces | None:
            sample = self.sample(case)
            if case.split != "train" or not sample.labels:
                return None
            return LabelPlaces.of(unmasked(sample.labels))

        for case, label_places in self.dataset.for_each("Finding labels", places).items():
            if label_places:
                self._samples[case] = replace(self.sample(case), places=label_places)

    def pixels(self, case: Case) -> int:
        """The number of pixels in the case's largest image."""
        views = (opened.view(self.preprocessing) for opened in self.dataset.inputs([case]))
        return max(math.prod(view.shape[1:]) for view in views)

    def thumbnail(self, case: Case, side: int) -> PIL.Image.Image | None:
        case = max(case.parts, key=self.pixels)
        return self.dataset.input(case).thumbnail(self.sample(case), side)

    def images_by_size(self, split: str) -> list[Case]:
        """Each image of a split as a case of its own, the smallest first."""
        return sorted(parts_of(self.dataset.of_split(split)), key=self.pixels)

    def by_size(self, split: str) -> list[Case]:
        return sorted(self.dataset.of_split(split), key=self.pixels)
