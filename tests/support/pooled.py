"""The step of a run without its training, and ways to make a small run quicker."""

from pathlib import Path

from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.engine import autocast_dtype
from gigatrain.train.opening import open_study
from gigatrain.train.step import build_step


def step_of(settings=""):
    """The step that `fit run.yaml` would run with these overrides."""
    job = Job()
    study = open_study(load_config(Path("run.yaml"), settings.split()), job, decode="some")
    dtype = autocast_dtype(study.spec.train.precision, job.device.type)
    return build_step(study, job.session(study.spec.memory, dtype))


def keep_three_slides():
    """Cut the table of the fixture `run` to two training slides and one for validation."""
    lines = "image,label,split", "0.tiff,a,train", "1.tiff,b,train", "2.tiff,a,val"
    Path("slides.csv").write_text("\n".join(lines))


def skip_report(monkeypatch):
    monkeypatch.setattr("gigatrain.report.training.Reporter.write", lambda *_: None)
    monkeypatch.setattr("gigatrain.train.trainer.Trainer.report_heatmaps", lambda _: None)
