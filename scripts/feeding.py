"""The host's work in feeding a device, as ratios within one run.

python scripts/feeding.py SOURCE.svs [step] [reading]

step      a training step whose device work is stubbed out, beside bare JPEG decoding
reading   `gigatrain.open(path, mpp=...)`, beside the same slide as it is stored

SOURCE is any real slide, whose tissue fills the JPEG slides that are read. All times are CPU
seconds. It exits with the number of targets missed.
"""

import itertools
import logging
import math
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the commands do

import imagecodecs
import numpy as np
import pydicom
import slides
import tifffile
import torch
from measuring import table_head, table_row
from stub import Launches

import gigatrain
from gigatrain.config.files import validate
from gigatrain.config.schema import Config
from gigatrain.data.problems import Problems
from gigatrain.distributed.garbage import short_collections
from gigatrain.engine.backend import devices
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.backend.transfer import Transfer
from gigatrain.engine.execute import feed
from gigatrain.engine.stream import runner_of
from gigatrain.images.reading.reader import Reader
from gigatrain.images.reading.threads import DECODING_THREAD, in_parallel
from gigatrain.models.tuning import set_training
from gigatrain.tasks.network import with_network
from gigatrain.train.opening import open_study

RATIOS = 1, 1.008, 1.14, 2, 2.26  # of the wanted mpp to the stored one
H100 = devices.Budget(device=63 * 2**30, host=8 * 2**30, scratch=0, kind="cuda")
META = torch.device("meta")


class Seconds(NamedTuple):
    total: float
    caller: float
    others: float  # of all threads together that are neither the caller nor decoders


def cpu_seconds(work: Callable[[], Any]) -> Seconds:
    def now() -> np.ndarray:
        decoders = (t for t in threading.enumerate() if t.name.startswith(DECODING_THREAD))
        pooled = sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in decoders)
        total, caller = time.process_time(), time.thread_time()
        return np.array([total, caller, total - caller - pooled])

    before = now()
    work()
    return Seconds(*(now() - before))


def bare_rate(path: Path) -> float:
    """Pixels a CPU second, for tiles of tissue that are in memory already, on as many threads."""
    with tifffile.TiffFile(path) as tiff, path.open("rb") as file:
        page = tiff.pages.first
        places, blank = (
            zip(page.dataoffsets, page.databytecounts, strict=True),
            min(page.databytecounts),
        )
        tissue = [(at, size) for at, size in places if size > blank][:3000]
        tiles = [os.pread(file.fileno(), size, at) for at, size in tissue]
    decode = partial(imagecodecs.jpeg_decode, colorspace=page.photometric.name, outcolorspace="RGB")
    seconds = cpu_seconds(lambda: in_parallel(decode, tiles, "views")).total
    return len(tiles) * page.tilelength * page.tilewidth / seconds


def reusing_buffers() -> AbstractContextManager:
    """As PyTorch does with pinned memory. There are more than can be in use at once."""
    ring = itertools.cycle(torch.zeros(8, feed.PINNED_BYTES // 6, dtype=torch.uint8))

    def buffer(_: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return next(ring)[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    return mock.patch.object(Transfer, "buffer", buffer)


def host_step(
    path: Path, steps: int, model: str = "resnet18", **data: Any
) -> tuple[float, Seconds]:
    """The stored pixels of `steps` steps, and their seconds. Each reads the next one's ahead."""
    table = path.parent / "table.csv"
    table.write_text(f"image,label,split\n{path.name},0,train\n{path.name}.link,1,train\n")
    (link := Path(f"{path}.link")).unlink(missing_ok=True)  # a task needs two labels
    link.symlink_to(path)
    settings = {
        "task": "classification",
        "data": {"table": table.name, "split": "split"} | data,
        "model": {"name": model, "pretrained": False, "batchnorm": "frozen"},
        "output": "run",
    }
    config = validate(Config, settings, "the benchmark", path.parent)
    study = open_study(config, Problems(table), Ranks())[1]
    study, network = with_network(config, study, weights=False)
    task, preprocessing, case = study.task, study.preprocessing, study.dataset.cases[0]
    module = network.objective.to(META)
    set_training(module, config.model)
    net, augmenter = (
        gigatrain.stream(module),
        study.augmenter(config),
    )
    runner_of(net).ledger.budgets[META] = H100

    def run() -> None:
        drawn = (augmenter(study.sample(case), np.random.default_rng(k)) for k in range(steps))
        calls = [task.arguments(sample, preprocessing) for sample in drawn]
        for images, upcoming in zip(calls, [*calls[1:], ()], strict=True):
            runner_of(net).run(images, upcoming=upcoming).sum().backward()

    with Launches(), reusing_buffers(), short_collections():  # the last as in `fit`
        with mock.patch.object(Reader, "decode"), mock.patch.object(Reader, "decode_ahead"):
            run()  # so that the stub knows every shape, and the planner the network
        seconds = cpu_seconds(run)
    stored = math.prod(study.dataset.image(case).levels[0].shape[1:])
    return steps * stored * study.sample(case).source.image._foreground_share, seconds


def write_dicom(path: Path, values: np.ndarray, modality: str, **attributes: Any) -> None:
    header = pydicom.Dataset()
    header.file_meta = pydicom.dataset.FileMetaDataset()
    header.SOPClassUID, header.Modality = pydicom.uid.SecondaryCaptureImageStorage, modality
    header.SeriesInstanceUID = "1.2.3"
    header.set_pixel_data(values, "MONOCHROME2", 12)
    for name, value in attributes.items():
        setattr(header, name, value)
    header.save_as(path, enforce_file_format=True)


def radiology(folder: Path) -> dict[str, tuple[Path, str]]:
    """Files of the usual sizes. Their values do not matter, since neither is compressed."""
    generator = np.random.default_rng(0)
    values = generator.integers(4096, size=(4096, 3328), dtype=np.uint16)
    write_dicom(folder / "mammogram.dcm", values, "MG", PixelSpacing=[0.07, 0.07])
    (folder / "ct").mkdir()
    for z in range(300):
        write_dicom(
            folder / "ct" / f"{z}.dcm",
            generator.integers(4096, size=(512, 512), dtype=np.uint16),
            "CT",
            PixelSpacing=[0.7, 0.7],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            ImagePositionPatient=[0, 0, z],
            RescaleSlope=1,
            RescaleIntercept=-1024,
        )
    return {
        "DICOM mammogram, 4096×3328": (folder / "mammogram.dcm", "resnet18"),
        "DICOM CT, 300×512×512": (folder / "ct", "tiny"),
    }


def step(source: Path, folder: Path) -> list[bool]:
    path = folder / "slide.tiff"
    table_head("image", "bare JPEG decoding", "the step", "ratio", "caller", "others")

    def row(name: str, *case: Any, **data: Any) -> tuple[float, float]:
        before, (pixels, seconds) = bare_rate(path), host_step(*case, **data)
        bare, rate = (before + bare_rate(path)) / 2, pixels / seconds.total
        shares = seconds.caller / seconds.total, seconds.others / seconds.total
        speeds = (f"{value / 1e6:.0f} Mpx/s" for value in (bare, rate))
        table_row(name, *speeds, f"{rate / bare:.2f}", *(f"{share:.1%}" for share in shares))
        return rate / bare, max(shares)

    found = []
    for codec, rgb in {"RGB": True, "YCbCr 4:2:0": False}.items():
        slides.build(source, path, 36864, 0.6, rgb)
        found += [row(f"{codec} slide, {k}×", path, 2, mpp=k * slides.MPP) for k in RATIOS]
    for name, (file, model) in radiology(folder).items():
        row(name, file, 8, model)
    return [met for ratio, share in found for met in (ratio >= 0.5, share <= 0.05)]


def reading(source: Path, folder: Path) -> list[bool]:
    """Unaligned regions that each cover the same 3000² stored pixels."""
    slides.build(source, path := folder / "small.tiff", 12288, 1)
    corners = [(y, x) for y in (37, 3100, 6211) for x in (91, 3300, 6500)]

    def read(image: gigatrain.Image, ratio: float) -> None:
        for corner in corners:
            image[:, *(slice(int(at / ratio), int((at + 3000) / ratio)) for at in corner)]

    table_head("mpp over the stored one", "stored pixels", "over as stored", "caller")
    stored, met = gigatrain.open(path), []
    for ratio in RATIOS:
        image = gigatrain.open(path, mpp=ratio * slides.MPP)
        pairs = [
            (cpu_seconds(lambda: read(stored, 1)), cpu_seconds(lambda: read(image, ratio)))  # noqa: B023
            for _ in range(3)
        ]
        plain, ours = (min(seconds) for seconds in zip(*pairs, strict=True))
        rate, share = plain.total / ours.total, ours.caller / ours.total
        speed = f"{len(corners) * 3000**2 / ours.total / 1e6:.0f} Mpx/s"
        table_row(f"{ratio}×", speed, f"{rate:.2f}", f"{share:.1%}")
        met += [rate >= 0.4, share <= 0.15]
    return met


if __name__ == "__main__":
    parts = {"step": step, "reading": reading}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    logging.disable()
    missed = 0
    for name in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as temporary:
            os.environ["GIGATRAIN_CACHE"] = temporary
            missed += parts[name](Path(sys.argv[1]), Path(temporary)).count(False)
        print()
    sys.exit(missed)
