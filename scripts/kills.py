"""Kill `gigatrain fit` at random moments, and compare its end with that of an undisturbed run.

python scripts/kills.py

Every third kill waits for a file to be half written. It exits with 1 if the weights differ.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gigatrain.commands.demo import synthetic
from gigatrain.store import checkpoint

_KILLS = 20
_CONFIG = """task: segmentation
data: {table: segmentation.csv, mpp: 4}
model: {name: unet, norm: batch, args: {widths: [4, 8]}}
train: {epochs: 16, images_per_step: 2, schedule: cosine, checkpoint_minutes: 0}
memory: {tile: 64}
"""


def start(folder: Path, name: str) -> subprocess.Popen:
    command = [sys.executable, "-m", "gigatrain", "fit", "run.yaml", f"output={name}"]
    return subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def main(folder: Path) -> int:
    synthetic.write_slides(folder, "segmentation", 6)
    (folder / "run.yaml").write_text(_CONFIG)
    assert start(folder, "calm").wait() == 0
    run, chance, in_saves = folder / "killed", random.Random(0), 0
    for kill in range(_KILLS):
        for stale in run.rglob(".*.partial.*"):
            stale.unlink()
        (run / "report.html").unlink(missing_ok=True)
        process = start(folder, "killed")
        while not (run / "report.html").exists():  # which it writes as training starts
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 1))
        while kill % 3 == 0 and not any(run.glob("*/.*.partial.*")) and process.poll() is None:
            pass
        assert process.poll() is None, "it finished before the last kill"
        process.kill()
        process.wait()
        in_saves += any(run.rglob(".*.partial.*"))
    epochs = len(checkpoint.read(run)[0]["history"])
    assert start(folder, "killed").wait() == 0
    calm, killed = (checkpoint.read(folder / name)[1] for name in ("calm", "killed"))
    same = all(calm[key].equal(killed[key]) for key in calm) and all(
        (folder / "calm" / file).read_bytes() == (run / file).read_bytes()
        for file in ("model/model.safetensors", "metrics.csv")
    )
    print(f"{_KILLS} kills over {epochs} epochs, {in_saves} of them within a save.")
    print(f"Weights, optimizer and metrics are {'identical' if same else 'DIFFERENT'}.")
    return int(not same)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
