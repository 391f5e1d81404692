"""The cases of a run, with their files opened. Ranks share the work of checking them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case, parts_of
from gigatrain.data.inputs import Input, open_case
from gigatrain.data.problems import Problems
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.images.levels.pyramid import Orientation, Pyramid

T = TypeVar("T")
_CHECKED_PIXELS = 2**27  # decoded before training, over all images together


def for_each(
    label: str, action: Callable[[Case], T], cases: Sequence[Case], problems: Problems, job: Job
) -> dict[Case, T]:
    """The result of `action` for each case that has one. All failures are reported together."""

    def attempt(case: Case) -> tuple[Any, str | None]:
        try:
            return action(case), None
        except Error as error:
            return None, str(error)

    outcomes = dict(zip(cases, job.by_rank().map_with_progress(label, attempt, cases), strict=True))
    for case, (_, problem) in outcomes.items():
        if problem:
            problems.add(case.line, problem)
    problems.stop_if_any()
    return {case: result for case, (result, problem) in outcomes.items() if not problem}


class Dataset:
    """The opened cases of a run. One with a problem is reported and dropped from `cases`.

    `all_cases` are those of the whole study, with the test cases that are not opened.
    """

    def __init__(
        self, cases: Sequence[Case], problems: Problems, job: Job, orientation: Orientation = "auto"
    ) -> None:
        """Open the cases' files. `orientation` applies to those that state none."""
        self.cases, self.all_cases, self.problems, self.job = (
            list(cases),
            list(cases),
            problems,
            job,
        )
        opened = self.for_each("Opening images", lambda case: open_case(case, orientation))
        self._inputs = {one.files: one for inputs in opened.values() for one in inputs}

    def input(self, case: Case) -> Input:
        """The input of a case that has only one."""
        return self._inputs[case.only_image]

    def inputs(self, cases: Sequence[Case]) -> list[Input]:
        return list(map(self.input, parts_of(cases)))

    def image(self, case: Case) -> Pyramid:
        """The pixels of a case that has one image."""
        return self.input(case).pyramid

    def of_split(self, split: str) -> list[Case]:
        """The cases of a split that have an image."""
        return [case for case in self.cases if case.split == split and case.paths]

    def subset(self, chosen: Callable[[Sequence[Case]], list[Case]]) -> "Dataset":
        """The data set of the `chosen` cases, or of single images. No file is opened again."""
        subset = copy.copy(self)
        subset.cases, subset.all_cases = chosen(self.cases), chosen(self.all_cases)
        return subset

    def for_each(self, label: str, action: Callable[[Case], T]) -> dict[Case, T]:
        results = for_each(label, action, self.cases, self.problems, self.job)
        self.cases = list(results)
        return results

    def decode(self, data: Data, everything: bool) -> None:
        """Try some tiles of each file, or all, at the level that will be read."""
        pixels = None if everything else _CHECKED_PIXELS / max(len(self._inputs), 1)

        def try_files(case: Case) -> None:
            for opened in self.inputs([case]):
                opened.decode(data, pixels)

        self.for_each("Reading images", try_files)
