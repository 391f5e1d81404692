"""Runs survive, and report on themselves."""

import errno
import html
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import gigatrain
from gigatrain.store import checkpoint, folder
from tests.product.test_devices import GIGATRAIN, ranks_once_training, started
from tests.support.project import rows, weights
from tests.support.slides import noise, write_slide

ROOT = Path(__file__).parents[2]
LONG = "fit run.yaml model.name=nets.py:Net model.batchnorm=train train.images_per_step=2 memory.tile=64"


@pytest.mark.parametrize(
    ("number", "flags"), [(signal.SIGINT, ""), (signal.SIGUSR1, "--devices-per-image 2")]
)
def test_a_signal_leaves_a_checkpoint_between_two_steps(number, flags, run):
    with started([*GIGATRAIN, *f"{LONG} train.epochs=999 {flags}".split()]) as (process,):
        ranks_once_training([process])
        time.sleep(0.3)
        process.send_signal(number)
        assert f"Stopped by {number.name}" in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    epochs = len(checkpoint.read(Path("runs/run"))[0]["history"]) + 1
    run(f"{LONG} train.epochs={epochs}")
    run(f"{LONG} train.epochs={epochs} output=calm")
    stopped, calm = (checkpoint.read(Path(name))[1] for name in ("runs/run", "calm"))
    # Several ranks round otherwise, and AdamW magnifies that in the bias before the BatchNorm.
    keys = ["network.head.weight", "network.stem.1.running_var"] if flags else calm
    assert_close(
        *([state[key] for key in keys] for state in (stopped, calm)),
        rtol=1e-4 * bool(flags),
        atol=0,
    )


def test_a_time_limit_stops_cleanly(run):
    with started([*GIGATRAIN, *f"{LONG} train.epochs=999 train.hours=0.003".split()]) as (process,):
        assert "Stopped by train.hours" in process.communicate(timeout=200)[1]
    assert process.returncode == 0 and checkpoint.read(Path("runs/run"))


def test_a_full_disk_leaves_the_last_checkpoint(run, monkeypatch):
    run("fit run.yaml train.epochs=2 output=calm")
    run("fit run.yaml")
    write = Path.write_bytes

    def full(path, data):
        if "checkpoints" in path.parts:
            write(path, data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        assert "last.safetensors cannot be written: No space" in run(
            "fit run.yaml train.epochs=2", fails=True
        )
    assert run("fit run.yaml train.epochs=2").startswith("epoch 2")
    assert_close(weights("calm"), weights("runs/run"), rtol=0, atol=0)


def test_changed_cases_are_refused_and_a_moved_project_is_not(run, monkeypatch, tmp_path_factory):
    run("fit run.yaml")
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("moved") / "project"))
    assert run("fit run.yaml train.epochs=2").startswith("epoch 2")
    Path("slides.csv").write_text(Path("slides.csv").read_text().replace("5.tiff,b\n", ""))
    assert "had 6 cases, and has 5" in run("fit run.yaml train.epochs=3", fails=True)


def test_automatic_budgets_stay_while_they_fit(run, monkeypatch):
    found = []
    for epochs, free in enumerate((4e9, 8e9, 2e9), start=1):
        monkeypatch.setattr(
            "gigatrain.engine.backend.devices.free_host_bytes", lambda free=free: int(free)
        )
        run(f"fit run.yaml train.epochs={epochs}")
        found.append(checkpoint.read(Path("runs/run"))[0]["budget"]["device"])
    assert found == [1e9, 1e9, 5e8]


def test_a_gradient_that_is_not_finite_names_its_image(run):
    line = "fit run.yaml model.name=nets.py:Net model.args.trouble=kink"
    assert ".tiff: the gradient is not finite" in run(line, fails=True)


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


def test_the_readme_works_as_written(run):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    write_slide(Path("slide.svs"), noise(300, 300, 3))
    commands = [line for kind, text in blocks if kind == "sh" for line in text.splitlines()]
    for line in (line for line in commands if line.startswith("gigatrain ")):
        run(line.split("#")[0].removeprefix("gigatrain "))
        if " init " in line:  # in place of a download
            text = Path("config.yaml").read_text()
            Path("config.yaml").write_text(text.replace("# name: resnet18", "name: tiny"))
    assert rows("predictions/predictions.csv")[0]["status"] == "ok"
    (code,), names = [text for kind, text in blocks if kind == "python"], {}
    exec(code, names)
    assert names["net"].module.conv1.weight.grad.any()


def test_version_and_help(run):
    assert re.fullmatch(r"gigatrain \d[\w.]+\n", run("--version"))
    assert "--install-completion" in run("--help") and "gigatrain fit config.yaml" in run(
        "fit --help"
    )


def test_a_changed_resolution_in_the_table_is_a_changed_case(run):
    table = "image,label,mpp\n" + "".join(f"{i}.tiff,{i % 2},0.5\n" for i in range(4))
    Path("slides.csv").write_text(table)
    run("fit run.yaml data.source_mpp=mpp")
    Path("slides.csv").write_text(table.replace("0.5", "0.4", 1))
    assert "line 2: the case is new or has changed" in run(
        "fit run.yaml data.source_mpp=mpp train.epochs=2", fails=True
    )


def test_a_checkpoint_is_read_once_and_under_the_lock(run, monkeypatch):
    run("fit run.yaml")
    read, names = checkpoint.read_tensors, []

    def watched(path):
        names.append(path.name)
        with (
            pytest.raises(gigatrain.Error, match="Another fit"),
            folder.locked(Path("runs/run"), True),
        ):
            pass
        return read(path)

    monkeypatch.setattr(checkpoint, "read_tensors", watched)
    assert run("fit run.yaml train.epochs=2").startswith("epoch 2")
    assert names.count("last.safetensors") == 1


def test_the_report_of_a_run_that_stops_early_is_complete(run):
    run("fit run.yaml train.epochs=9 train.patience=2 train.lr=1e-30")
    assert "3 of 9 epochs" in Path("runs/run/report.html").read_text()
