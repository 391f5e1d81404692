"""`fit` and `predict` as users run them, on JPEG slides with a gigapixel of tissue each."""

import math
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from benchmarks import slides
from benchmarks.gpu_check.inputs import slide_files
from benchmarks.gpu_check.report import Report
from gigatrain import cli
from gigatrain.infer import stages

SIDES, TOY_SIDES = (44032, 45056, 46080, 43008), (544, 576, 608, 512)
_EPOCHS = 3
_LEAST_BUSY = 0.9
# The weights are random, since there is no network. They take as long as any others.
_CONFIG = """task: classification
data: {{table: {name}.csv, split: split, mpp: {mpp}}}
model: {{name: {model}, pretrained: false, batchnorm: frozen}}
output: {name}
"""

_on_epoch: list[Callable[[dict[str, float], int], None]] = []


def epoch_logger() -> Callable[[dict[str, float], int], None]:
    """The factory for `train.logger`."""
    return _on_epoch[0]


def gigatrain(*words: object) -> float:
    """Run a command in this process, and return its seconds."""
    start, sys.argv = time.monotonic(), ["gigatrain", *map(str, words)]
    try:
        cli.main()
    except SystemExit as ending:
        if ending.code:
            raise RuntimeError(f"gigatrain {words[0]} failed. See above.") from None
    return time.monotonic() - start


def write_study(report: Report, paths: Sequence[Path]) -> Path:
    """The last slide is for validation. Slides are resampled, and augmented as by default."""
    name, model = report.part, "tiny" if report.toy else "resnet18"
    os.environ["GIGATRAIN_CACHE"] = os.environ["XDG_STATE_HOME"] = str(report.folder / "cache")
    os.chdir(report.folder)
    rows = (f"{p.name},{k % 2},{'val' if p == paths[-1] else 'train'}" for k, p in enumerate(paths))
    Path(f"{name}.csv").write_text("\n".join(["image,label,split", *rows]))
    config = Path(f"{name}.yaml")
    config.write_text(_CONFIG.format(name=name, model=model, mpp=1.1 * slides.MPP))
    return config


def sampled_use() -> list[tuple[float, float]]:
    """A list that gets the GPU's busy share and its gigabytes in use, twenty times a second.

    It stays empty without nvidia-smi.
    """
    samples: list[tuple[float, float]] = []

    def sample() -> None:
        card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        query = "--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits"
        command = ["nvidia-smi", *query, f"--id={card}", "--loop-ms=50"]
        for line in subprocess.Popen(command, stdout=subprocess.PIPE, text=True).stdout:
            percent, mebibytes = map(float, line.split(","))
            samples.append((percent / 100, mebibytes * 2**20 / 1e9))

    if shutil.which("nvidia-smi"):
        threading.Thread(target=sample, daemon=True).start()
    return samples


def fit(report: Report) -> None:
    """After the first epoch, a kernel should be running for over 90% of the time."""
    config = write_study(report, slide_files(report, TOY_SIDES if report.toy else SIDES))
    samples, before = sampled_use(), [time.monotonic(), time.process_time()]

    def on_epoch(metrics: dict[str, float], epoch: int) -> None:
        now, taken = [time.monotonic(), time.process_time()], samples[:]
        del samples[: len(taken)]
        seconds, cpu_seconds = (after - then for after, then in zip(now, before, strict=True))
        before[:] = now
        busy = statistics.fmean(share for share, _ in taken) if taken else None
        report.check(f"loss of epoch {epoch}", math.isfinite(metrics["val_loss"]), **metrics)
        figures = {
            "seconds": seconds,
            "busy": busy,
            "gpu_gb": max((size for _, size in taken), default=None),
            "cores": cpu_seconds / seconds,
            "resident_gb": psutil.Process().memory_info().rss / 1e9,
        }
        if epoch == 1:
            report.check("epoch 1, with the start", None, **figures)
        else:
            report.target(f"epoch {epoch}", (busy or 0) > _LEAST_BUSY, **figures)
        finished.append(epoch)

    finished: list[int] = []
    _on_epoch.append(on_epoch)
    epochs, tiles = (2, ["memory.tile=300"]) if report.toy else (_EPOCHS, [])
    logger = f"train.logger={__name__}:epoch_logger"
    seconds = gigatrain("fit", config, f"train.epochs={epochs}", logger, *tiles)
    report.check("the whole command", len(finished) == epochs, seconds=seconds)


def threaded_predict(report: Report) -> None:
    """Threads open the next slide and write the files of the last."""
    paths = slide_files(report, TOY_SIDES)
    gigatrain("fit", write_study(report, paths[1:]), "train.epochs=1")
    model = "--model", report.part
    paths, seconds = paths[:2] if report.toy else slide_files(report, SIDES[:3]), {}
    gigatrain("predict", *paths, *model, "--output", "warm")  # pays for imports and new shapes
    for threaded in (True, False):
        stages.overlaps = lambda job, threaded=threaded: threaded
        seconds[threaded] = gigatrain("predict", *paths, *model, "--output", f"with-{threaded}")
    report.speed_up("threaded predict", seconds[True], seconds[False])
