"""Published folds: how their ids are matched, and a cross-validation whose test sets overlap."""

import csv
import itertools
import json
from pathlib import Path

import pytest
import torch
from sklearn.metrics import roc_auc_score

from gigatrain.config.files import load_config
from gigatrain.data import published, splits
from gigatrain.data.clusters import clustered
from gigatrain.data.problems import Problems
from gigatrain.errors import Error
from gigatrain.tasks import case_table


def write_fold(number, **lists):
    rows = enumerate(itertools.zip_longest(*lists.values(), fillvalue=""))
    lines = [",".join(["", *lists]), *(",".join([str(k), *row]) for k, row in rows)]
    Path(f"splits/splits_{number}.csv").write_text("\n".join(lines))


def slides(*numbers):
    return [f"s{number}.9f-x" for number in numbers]


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture
def study(run):
    """Sixteen slides of eight patients: slides 0 and 1 are of c0, and so on."""
    Path("splits").mkdir()
    for k in range(16):
        torch.save(torch.randn(3, 4, generator=torch.manual_seed(k)), f"{slides(k)[0]}.pt")
    rows = (f"c{k // 2},{slides(k)[0]}.svs,{k // 2 % 2}" for k in range(16))
    Path("t.csv").write_text("\n".join(["case_id,slide_id,label", *rows]))
    Path("run.yaml").write_text(
        "task: classification\ntrain: {epochs: 1}\n"
        "data: {table: t.csv, features: '{slide_id:stem}.pt', folds: splits}"
    )
    return run


def sides(*overrides):
    """The numbers of the slides on each side."""
    source = case_table(load_config(Path("run.yaml"), overrides))
    data, problems = source.data, Problems(source.data.table)
    table, cases = splits.read_given(data, source.columns, problems)
    given = clustered(data, source.columns, table, published.in_fold(data, table, cases))
    cases = splits.assign(data, 0, given, source.columns.strata, problems, table)
    problems.stop_if_any()
    allowed = splits.possible_splits(data, table, given)
    assert all(case.split in own for case, own in zip(cases, allowed, strict=True))
    return [[case.line - 2 for case in cases if case.split == side] for side in published.SIDES]


def test_folds_list_slides_or_patients_and_go_by_their_numbers(study, caplog):
    write_fold(10, train=["c0", "c1", "gone"], val=["c2"], test=["c3"])
    write_fold(2, train=["c4"], val=["c5"], test=["c5"])
    Path("splits/splits_2_bool.csv").write_text("anything")
    assert sides("data.fold=1") == [[0, 1, 2, 3], [4, 5], [6, 7]]
    assert "1 ids that are not among" in caplog.text
    assert "does not list 8 of 16 cases" in caplog.text
    assert sides() == [[8, 9], [10, 11], []]
    assert sides("data.nested=true", "data.val_fraction=0") == [[8, 9], [], [10, 11]]
    with pytest.raises(Error, match="has 2 folds"):
        sides("data.fold=2")
    folds = [{"train": slides(*range(12)), "val": slides(12, 13)}]
    Path("splits_final.json").write_text(json.dumps(folds))
    train, val, test = sides("data.folds=splits_final.json", "data.fold=all")
    assert (sorted(train + val), len(val), test) == (list(range(12)), 4, [12, 13])


def test_a_leak_is_refused_until_the_user_chooses(study):
    write_fold(0, train=slides(0, 1, 2, 4), val=slides(3), test=slides(5))
    with pytest.raises(Error, match=r"leaks 2 patients.*data.leaks=hold_out"):
        sides()
    assert sides("data.leaks=hold_out") == [[0, 1], [2, 3], [4, 5]]
    assert sides("data.patient=false") == [[0, 1, 2, 4], [3], [5]]
    write_fold(0, train=slides(0, 2), test=slides(2))
    with pytest.raises(Error, match="in train and test"):
        sides("data.patient=false")


def test_folds_that_do_not_fit_the_table_are_refused(study):
    with pytest.raises(Error, match="holds no folds"):
        sides("data.folds=./splits")
    write_fold(0, train=["x"], val=["y"])
    with pytest.raises(Error, match=r"no id in .* such as 'x'"):
        sides()
    write_fold(0, train=["c0"], val=["y"])
    with pytest.raises(Error, match="no id under 'val'"):
        sides()
    write_fold(0, train=["1"], val=["2"])
    Path("t.csv").write_text("case_id,slide_id,label\n1,2,0\n2,1,1")
    with pytest.raises(Error, match="fit both"):
        sides()


@pytest.mark.slow
def test_each_fold_is_scored_on_its_own_test_set(study):
    tests = [[0, 1, 2, 3], [0, 1, 6]]  # the last has a patient of its training cases
    for number, test in enumerate(tests):
        train = [k for k in range(12) if k not in test]
        write_fold(number, train=slides(*train), val=slides(12, 13, 14, 15), test=slides(*test))
    out = study("fit run.yaml data.fold=all data.patient=false output=r")
    assert "1 of 7 held-out cases seem to be of a patient" in out
    assert "11 of 16 cases are held out by no fold" in out
    rows = rows_of("r/out_of_fold.csv")
    for fold, test in zip(rows_of("r/folds.csv"), tests, strict=True):
        own = [row for row in rows if row["fold"] == fold["fold"]]
        assert [Path(row["image"]).stem for row in own] == slides(*test)
        labels, scores = ([float(row[key]) for row in own] for key in ("label", "prob_1"))
        assert float(fold["auc"]) == pytest.approx(roc_auc_score(labels, scores))
    before = Path("r/cv.csv").read_text()
    study("fit run.yaml data.fold=all data.patient=false output=r")
    assert Path("r/cv.csv").read_text() == before
    Path("splits").rename("gone")
    assert "The folds leak" in study("evaluate r --against r")
