"""`train.logger`."""

import json
from pathlib import Path

import pytest

from tests.support.cohorts import column
from tests.support.project import rows

OWN = """import json
def logger(name, run):
    def log(metrics, epoch):
        with (run / name).open("a") as file:
            print(json.dumps([epoch, metrics]), file=file)
        if epoch == 1:
            raise ConnectionError("the server is down")
    return log
"""


def test_a_logger_gets_each_epoch_and_cannot_end_the_training(cohort):
    Path("own.py").write_text(OWN)
    cohort("fit cohort.yaml train.epochs=2 train.logger=own.py:logger train.logger_args.name=log")
    logged = list(map(json.loads, Path("runs/cohort/log").read_text().splitlines()))
    assert [epoch for epoch, _ in logged] == [1, 2]
    wanted = column(rows("runs/cohort/metrics.csv"), "val_loss")
    assert [metrics["val_loss"] for _, metrics in logged] == pytest.approx(wanted, rel=1e-4)


def test_a_logger_must_be_code(cohort):
    assert "file.py:factory" in cohort("fit cohort.yaml train.logger=mlflow", fails=True)
