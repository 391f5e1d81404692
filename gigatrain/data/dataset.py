"""The cases of a run, with their files opened. Ranks share the work of checking them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case, ImageFiles, parts_of
from gigatrain.data.problems import Problems
from gigatrain.data.resolution import wanted_spacing
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.errors import Error
from gigatrain.features.files import open_features
from gigatrain.images.levels.pyramid import Orientation, Pyramid
from gigatrain.images.opening import open_channels

T = TypeVar("T")

_CHECKED_PIXELS = 2**27  # decoded before training, over all images together


class _Opened(NamedTuple):
    """The files of one image."""

    source: Pyramid | None
    target: Pyramid | None


def _open(files: ImageFiles, orientation: Orientation) -> _Opened:
    def opened(*paths: Path) -> Pyramid:
        if files.is_features:
            return open_features(*paths)
        read_as = files.orientation or orientation
        return open_channels(paths, None, files.source_spacing, read_as, files.alpha)

    if files.mask and not files.mask.exists():
        raise Error(
            f"{files.mask} does not exist. Check the path, or leave the cell empty if the "
            "image is all background."
        )
    source = opened(*files.paths) if files.paths else None
    return _Opened(source, opened(files.target) if files.target else None)


class Dataset:
    """A case that has a problem is reported to `problems`, and dropped from `cases`.

    `all_cases` are those of the whole study, with the test cases that are not opened.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        problems: Problems,
        ranks: Ranks,
        orientation: Orientation = "auto",
    ) -> None:
        """`orientation` is for the cases that state none."""
        self.cases, self.problems, self.ranks = list(cases), problems, ranks
        self.all_cases = list(cases)
        found = self.for_each(
            "Opening images", lambda case: {i: _open(i, orientation) for i in case.images}
        )
        self._opened = {files: opened for own in found.values() for files, opened in own.items()}

    def image(self, case: Case) -> Pyramid:
        """A case's only image."""
        pyramid = self._opened[case.only_image].source
        assert pyramid is not None
        return pyramid

    def target(self, case: Case) -> Pyramid | None:
        return self._opened[case.only_image].target

    def images(self, cases: Sequence[Case]) -> list[Pyramid]:
        """Every image of the cases."""
        return list(map(self.image, parts_of(cases)))

    def of_split(self, split: str) -> list[Case]:
        """The cases of a split that have an image."""
        return [case for case in self.cases if case.split == split and case.paths]

    def for_each(self, label: str, action: Callable[[Case], T]) -> dict[Case, T]:
        """Run `action` on each case, with a progress bar. All failures are reported together."""
        ranks, own = self.ranks, {}
        mine = self.cases[ranks.rank :: ranks.size]
        for case in tqdm(mine, label, leave=False, disable=bool(ranks.rank) or None, delay=2):
            try:
                own[case] = action(case), None
            except Error as error:
                own[case] = None, str(error)  # type: ignore[assignment]
        found: dict[Case, Any] = {k: v for part in ranks.gather(own) for k, v in part.items()}
        for case, (_, problem) in found.items():
            if problem:
                self.problems.add(case.line, problem)
        self.problems.stop_if_any()
        self.cases = [case for case in self.cases if not found[case][1]]
        return {case: found[case][0] for case in self.cases}

    def decode(self, data: Data, everything: bool) -> None:
        """Try some tiles of each file, or all, at the level that will be read."""
        pixels = _CHECKED_PIXELS / max(sum(len(case.images) for case in self.cases), 1)

        def try_files(case: Case) -> None:
            images = (self._opened[image] for image in case.images)
            files = (p for opened in images for p in opened)
            for pyramid in filter(None, files):
                spacing = wanted_spacing(data, len(pyramid.levels[0].shape) - 1)
                # A volume's axes may be turned, and it is read from its finest level anyway.
                at = pyramid.level_for(spacing) if spacing and pyramid.affine is None else 0
                level = pyramid.levels[at]
                level.check(math.prod(level.shape[1:]) * 2 if everything else pixels)

        self.for_each("Reading images", try_files)
