"""The host's work in feeding a GPU. All times are CPU seconds."""

import itertools
import logging
import math
import os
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
import tifffile
import torch

import gigatrain
from benchmarks import slides
from benchmarks.measuring import GiB, Options, Targets, run_parts, table_head, table_row
from benchmarks.stub import StubDevice
from gigatrain.config.files import make_config
from gigatrain.distributed.garbage import short_collections
from gigatrain.distributed.job import Job
from gigatrain.engine import Budget, Limits, Session, tensors_in
from gigatrain.engine.backend.transfer import Transfer
from gigatrain.engine.execute import feed
from gigatrain.images.reading.reader import Reader
from gigatrain.images.reading.threads import DECODING_THREAD, in_parallel
from gigatrain.train.opening import open_study
from gigatrain.train.sampler import Draw
from gigatrain.train.step import build_step

RATIOS = 1, 1.008, 1.14, 2, 2.26  # of the wanted mpp to the stored one
H100 = Budget(device=63 * GiB, host=8 * GiB, scratch=0, kind="cuda")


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
    """The pixels decoded in a CPU second, from JPEG tiles of tissue that are already in memory."""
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
    """Reuse transfer buffers, as PyTorch does with pinned memory. Eight are never all in use."""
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
    study = open_study(make_config(settings, "the benchmark", path.parent), Job())
    session = Session(Limits.parse(None, None, None, None), torch.device("meta"))
    training = build_step(study, session, weights=False)
    session.budget = H100

    def run() -> None:
        batches = (training.sampler.batch(epoch, (Draw(0, 0),)) for epoch in range(steps))
        calls = [call for batch in batches for call in training.calls(batch, training=True)]
        for call, upcoming in zip(calls, [*(c.images for c in calls[1:]), ()], strict=True):
            outputs = tensors_in(session.run(call.function, call.images, upcoming=upcoming))
            sum(output.sum() for output in outputs).backward()

    with StubDevice(), reusing_buffers(), short_collections():  # the last as in `fit`
        with mock.patch.object(Reader, "decode"), mock.patch.object(Reader, "decode_ahead"):
            run()  # so that the stub knows every shape, and the planner the network
        seconds = cpu_seconds(run)
    stored = math.prod(gigatrain.open(path).shape[1:])
    tissue = study.sample(training.sampler.cases[0]).source.image._foreground_share
    return steps * stored * tissue, seconds


def write_dicom(path: Path, values: np.ndarray, modality: str, **attributes: Any) -> None:
    header = pydicom.Dataset()
    header.file_meta = pydicom.dataset.FileMetaDataset()
    header.SOPClassUID, header.Modality = pydicom.uid.SecondaryCaptureImageStorage, modality
    header.SeriesInstanceUID = "1.2.3"
    header.set_pixel_data(values, "MONOCHROME2", 12)
    for name, value in attributes.items():
        setattr(header, name, value)
    header.save_as(path, enforce_file_format=True)


def write_radiology(folder: Path, shrink: int) -> dict[str, tuple[Path, str]]:
    """Write a mammogram and a CT of uncompressed noise. Returns each one's path and model."""
    generator = np.random.default_rng(0)
    values = generator.integers(4096, size=(4096 // shrink, 3328 // shrink), dtype=np.uint16)
    write_dicom(folder / "mammogram.dcm", values, "MG", PixelSpacing=[0.07, 0.07])
    (folder / "ct").mkdir()
    for z in range(300 // shrink):
        write_dicom(
            folder / "ct" / f"{z}.dcm",
            generator.integers(4096, size=[512 // shrink] * 2, dtype=np.uint16),
            "CT",
            PixelSpacing=[0.7, 0.7],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            ImagePositionPatient=[0, 0, z],
            RescaleSlope=1,
            RescaleIntercept=-1024,
        )
    return {
        "DICOM mammogram": (folder / "mammogram.dcm", "resnet18"),
        "DICOM CT": (folder / "ct", "tiny"),
    }


def step(options: Options) -> Targets:
    """Training steps whose GPU work is stubbed out, beside bare JPEG decoding."""
    path = options.folder / "slide.tiff"
    side, ratios, shrink = (2048, RATIOS[2:3], 16) if options.toy else (36864, RATIOS, 1)
    table_head("image", "bare JPEG decoding", "the step", "ratio", "caller", "others")

    def row(name: str, *case: Any, **data: Any) -> tuple[float, float]:
        before, (pixels, seconds) = bare_rate(path), host_step(*case, **data)
        bare, rate = (before + bare_rate(path)) / 2, pixels / seconds.total
        shares = seconds.caller / seconds.total, seconds.others / seconds.total
        speeds = (f"{value / 1e6:.0f} Mpx/s" for value in (bare, rate))
        table_row(name, *speeds, f"{rate / bare:.2f}", *(f"{share:.1%}" for share in shares))
        return rate / bare, max(shares)

    for codec, rgb in {"RGB": True, "YCbCr 4:2:0": False}.items():
        slides.build(options.slide, path, side, 0.6, rgb)
        for ratio in ratios:
            speed, share = row(name := f"{codec} slide, {ratio}×", path, 2, mpp=ratio * slides.MPP)
            yield f"{name}: at least half the speed of bare decoding", speed >= 0.5
            yield f"{name}: the caller and the others each take at most 5%", share <= 0.05
    for name, (file, model) in write_radiology(options.folder, shrink).items():
        row(name, file, 8, model)


def resampling(options: Options) -> Targets:
    """Unaligned regions of a slide at other resolutions, beside the same as they are stored."""
    side, region = (1024, 200) if options.toy else (12288, 3000)
    slides.build(options.slide, path := options.folder / "slide.tiff", side, 1)
    corners = np.array(list(itertools.product((37, 3100, 6211), (91, 3300, 6500)))) * side // 12288

    def read(image: gigatrain.Image, ratio: float) -> None:
        for corner in corners:
            image[:, *(slice(int(at / ratio), int((at + region) / ratio)) for at in corner)]

    table_head("mpp over the stored one", "stored pixels", "over as stored", "caller")
    stored = gigatrain.open(path)
    for ratio in RATIOS:
        image = gigatrain.open(path, mpp=ratio * slides.MPP)
        pairs = [
            (cpu_seconds(lambda: read(stored, 1)), cpu_seconds(lambda: read(image, ratio)))  # noqa: B023
            for _ in range(3)
        ]
        plain, ours = (min(seconds) for seconds in zip(*pairs, strict=True))
        rate, share = plain.total / ours.total, ours.caller / ours.total
        speed = f"{len(corners) * region**2 / ours.total / 1e6:.0f} Mpx/s"
        table_row(f"{ratio}×", speed, f"{rate:.2f}", f"{share:.1%}")
        yield f"{ratio}×: at least 0.4 of the speed as stored", rate >= 0.4
        yield f"{ratio}×: the caller takes at most 15%", share <= 0.15


def main(arguments: list[str]) -> int:
    logging.disable()
    return run_parts(arguments, __doc__, step, resampling)
