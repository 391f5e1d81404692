"""Covariates, and what the training rows of a study must cover."""

from pathlib import Path

import pytest

from gigatrain.config.schema import Data
from gigatrain.data.cases import Case
from gigatrain.data.columns import TaskColumns
from gigatrain.data.covariates import Covariate, check_covariates, covariate_text, fit_covariates
from gigatrain.data.coverage import check_coverage
from gigatrain.data.problems import Problems
from gigatrain.errors import Error


def cases(**splits):
    """A case for each word, which is its only covariate."""
    cells = [(split, cell) for split, text in splits.items() for cell in text.split()]
    return [Case(k, (), split=split, covariates=(cell,)) for k, (split, cell) in enumerate(cells)]


@pytest.mark.parametrize(
    ("cells", "mistake"),
    [
        ("61 45 70 >89", ">89"),
        ("61 n.d. n.d. n.d. 45", "n.d."),
        ("0.5 0.25 <0.1 <0.2 <0.3", "<0.1"),
        (" ".join(f"{n}%" for n in range(5, 90, 5)), "5%"),
    ],
)
def test_a_column_of_numbers_does_not_become_categories(cells, mistake):
    study, problems = cases(train=cells), Problems(Path("t.csv"))
    check_covariates(fit_covariates(["x"], study), study, problems)
    assert f"'x' is '{mistake}', in a column of numbers" in problems.lines()[0]


@pytest.mark.parametrize("cells", ["1 2 3 3b", "20x 40x", "40-49 50-59 80+", "05 a2 b7 c3"])
def test_grades_and_codes_are_categories(cells):
    assert set(Covariate.of("x", cells.split()).categories) == set(cells.split())


def test_marks_for_missing_values_are_no_categories():
    age = Covariate.of("age", ["40", "--", "[Not Available]", "60"])
    assert [age.encoded(cell) for cell in ("70", "--", "unknown")] == [[2, 0], [0, 1], [0, 1]]
    site = Covariate.of("site", ["north", "--"])
    assert [site.encoded(cell) for cell in ("north", "--", "NA")] == [[1, 0], [0, 1], [0, 1]]


def test_a_category_is_known_if_any_row_of_the_study_has_it():
    (stage,) = fit_covariates(["stage"], cases(train="1 2", val="3b", test="4"))
    stage = Covariate.model_validate_json(stage.model_dump_json())
    assert [stage.encoded(cell) for cell in ("2", "3B", "4", "")] == [[0, 1, 0], *[[0, 0, 1]] * 3]
    with pytest.raises(Error, match="'stage' is 'II', and the model knows only 1, 2"):
        stage.encoded("II")


def test_a_model_of_format_1_encodes_as_it_did():
    site = Covariate.model_validate({"name": "site", "categories": ["--", "north"]})
    assert [site.encoded(cell) for cell in ("east", "NA", "--")] == [
        [0, 0, 1],
        [0, 0, 1],
        [1, 0, 0],
    ]


def test_a_split_with_other_categories_is_refused():
    data = Data(table=Path("t.csv"), covariates=("sex",))
    check_coverage(data, TaskColumns(), cases(train="M F", val="M x y", test="M F " * 5 + "x y z"))
    with pytest.raises(Error, match=r"3 of 4 cases of test, 'sex' has .*: male, female"):
        check_coverage(data, TaskColumns(), cases(train="M F", test="male female male F"))


def test_a_finding_needs_a_negative_in_training():
    rows = [("train", "1", "0"), ("train", "ignore", "0"), ("val", "0", "1")]
    study = [Case(k, (), tuple(labels), split=split) for k, (split, *labels) in enumerate(rows)]
    with pytest.raises(Error, match=r"has a 0 for 'edema', so .*data.labels"):
        check_coverage(Data(table=Path("t.csv")), TaskColumns(("edema", "mass"), "finding"), study)


def test_covariates_are_scaled_and_may_be_missing():
    age = Covariate.of("age", ["40", "", "60"])
    assert [age.encoded(cell) for cell in ("70", "")] == [[2, 0], [0, 1]]
    site = Covariate.of("site", ["North", "south", "north"], ["east"])
    assert [site.encoded(cell) for cell in ("NORTH", "east")] == [[1, 0, 0], [0, 0, 1]]
    assert covariate_text("Ko\u0308ln") == covariate_text("Köln")
    with pytest.raises(Error, match="'age' is 'old'"):
        age.encoded("old")
