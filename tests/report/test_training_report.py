"""report.html and TensorBoard's log of a run."""

import html
import re
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.project import rows


@pytest.mark.in_full
def test_the_report_stands_alone_and_keeps_text_as_text(run):
    label = "<script>alert(1)</script>"
    Path("slides.csv").write_text(Path("slides.csv").read_text().replace(",b", f",{label}"))
    run("fit run.yaml train.epochs=2 train.tensorboard=true")
    page = Path("runs/run/report.html").read_text()
    assert "<script" not in page and html.escape(label) in page
    assert all(
        part in page for part in ("2 of 2 epochs", "ROC", "predicted →", "Worst", "measured peak")
    )
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    logged = EventAccumulator("runs/run/tensorboard").Reload().Scalars("val/loss")
    assert [e.value for e in logged] == pytest.approx(
        [float(r["val_loss"]) for r in rows("runs/run/metrics.csv")]
    )


def test_the_report_of_a_run_that_stops_early_is_complete(cohort):
    cohort("fit cohort.yaml train.epochs=9 train.patience=2 train.lr=1e-30")
    assert "3 of 9 epochs" in Path("runs/cohort/report.html").read_text()
