"""What the training loop does about a full disk, a changed budget and a broken gradient."""

import errno
from pathlib import Path

from torch.testing import assert_close

from gigatrain.store import checkpoint
from tests.support.project import weights


def test_a_full_disk_leaves_the_last_checkpoint(cohort, monkeypatch):
    cohort("fit cohort.yaml train.epochs=2 output=calm")
    write, first_epoch = Path.write_bytes, Path("runs/cohort/metrics.csv")

    def full(path, data):
        if "checkpoints" in path.parts and first_epoch.exists():
            write(path, data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        for _ in ("begun", "resumed"):
            message = cohort("fit cohort.yaml train.epochs=2", fails=True)
            assert "last.safetensors cannot be written: No space" in message
    assert cohort("fit cohort.yaml train.epochs=2").startswith("epoch 2")
    assert_close(weights("calm"), weights("runs/cohort"), rtol=0, atol=0)


def test_automatic_budgets_stay_while_they_fit(cohort, monkeypatch):
    found = []
    for epochs, free in enumerate((4e9, 8e9, 2e9), start=1):
        monkeypatch.setattr(
            "gigatrain.engine.backend.devices.free_host_bytes", lambda free=free: int(free)
        )
        cohort(f"fit cohort.yaml train.epochs={epochs}")
        found.append(checkpoint.read(Path("runs/cohort"))[0]["budget"]["device"])
    assert found == [1e9, 1e9, 5e8]


def test_a_gradient_that_is_not_finite_names_its_image(run):
    line = "fit run.yaml model.name=nets.py:Net model.args.trouble=kink"
    assert ".tiff: the gradient is not finite" in run(line, fails=True)
