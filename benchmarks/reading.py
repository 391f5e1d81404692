"""The speed and memory of reading images. It does not load PyTorch."""

import gzip
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import gigatrain
from benchmarks import measuring
from benchmarks.measuring import MiB, Options, Targets, in_new_process, table_head, table_row
from gigatrain.units import format_bytes

# Other libraries are imported where they are used, so that the measured processes lack them.


def write_slide(source: Path | None, path: Path, side: int) -> Path:
    """Write one square of tissue, repeated, in JPEG tiles as scanners write them."""
    import tifffile

    from benchmarks.slides import source_pixels

    pixels = source_pixels(source)
    # Where the tissue is in CMU-1-Small-Region.svs. A smaller source wraps around.
    rows, columns = (range(start, start + 1024) for start in (900, 700))
    tissue = pixels.take(rows, 0, mode="wrap").take(columns, 1, mode="wrap")
    picture = np.tile(tissue, (side // 1024, side // 1024, 1))
    tifffile.imwrite(
        path, picture, tile=(256, 256), compression="jpeg", compressionargs={"level": 80}
    )
    return path


def speed(options: Options) -> Targets:
    """Regions of a JPEG slide, beside OpenSlide, on all the cores that the process may use."""
    import openslide

    side, threads = 2048 if options.toy else 8192, len(os.sched_getaffinity(0))
    path = write_slide(options.slide, options.folder / "large.tiff", side)
    ours, theirs = gigatrain.open(path), openslide.OpenSlide(path)
    readers = {
        "OpenSlide": lambda y, x: np.asarray(theirs.read_region((x, y), 0, (1024, 1024))),
        "gigatrain": lambda y, x: ours[:, y : y + 1024, x : x + 1024],
    }
    # Apart from each other, so that no reader finds a tile in its cache.
    corners = [(y, x) for y in range(37, side - 1192, 1300) for x in range(91, side - 1192, 1300)]
    seconds: dict[str, list[float]] = {name: [] for name in readers}
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            for name, read in readers.items():
                start = time.perf_counter()
                for _ in pool.map(read, *zip(*corners, strict=True)):
                    pass
                seconds[name].append(time.perf_counter() - start)
    rates = {name: len(corners) * 1024**2 / 1e6 / np.median(s) for name, s in seconds.items()}
    ratio = rates["gigatrain"] / rates["OpenSlide"]
    table_head("unaligned 1024² regions of a JPEG slide", *readers, "ratio")
    speeds = (f"{rate:.0f} Mpx/s" for rate in rates.values())
    table_row(f"threads: {threads}", *speeds, f"{ratio:.1f}×")
    yield "at least 2.5× as fast as OpenSlide", ratio >= 2.5


def measure_slides(paths: list[str]) -> list[tuple[int, int]]:
    """The resident bytes and the number of open files, after each slide is read and kept."""
    process, kept, usages = psutil.Process(), [], []
    for path in paths:
        kept.append(gigatrain.open(path))
        kept[-1][:]
        usages.append((process.memory_info().rss, process.num_fds()))
    return usages


def slides(options: Options) -> Targets:
    """Memory and open files over a loop of 300 slides."""
    few, many = (1, 3) if options.toy else (50, 300)
    first = write_slide(options.slide, options.folder / "first.tiff", 1024)
    paths = [str(shutil.copy(first, options.folder / f"{n}.tiff")) for n in range(many)]
    usages = dict(enumerate(in_new_process(measure_slides, paths), 1))
    table_head("slides read and kept", "resident memory", "open files")
    for count in (few, many):
        table_row(count, format_bytes(usages[count][0]), usages[count][1])
    yield "further slides add under 16 MiB", usages[many][0] - usages[few][0] < 16 * MiB
    yield "and no open files", usages[many][1] <= usages[few][1]


def measure_volume(path: str, corner: list[int]) -> tuple[float, int]:
    """The seconds to read 128³ voxels at `corner`, and the peak resident bytes."""
    image, start = gigatrain.open(path), time.perf_counter()
    region = image[0, *(slice(at, at + 128) for at in corner)]
    assert (region == corner[-1] + np.arange(128)).all()
    return time.perf_counter() - start, measuring.resident("VmHWM")


def volumes(options: Options) -> Targets:
    """Memory for a 128³ region of a 1024³ volume. It needs 5 GiB of temporary disk."""
    import nibabel

    side, corner = (128, [0, 0, 0]) if options.toy else (1024, [300, 500, 700])
    header = nibabel.Nifti1Header()
    header.set_data_shape((side,) * 3)
    header.set_data_dtype(np.int16)
    table_head(f"128³ of a {side}³ int16 NIfTI", "peak resident memory", "time")
    for name in ("volume.nii", "volume.nii.gz"):
        path, packed = options.folder / name, name.endswith(".gz")
        with gzip.open(path, "wb", 1) if packed else path.open("wb") as stream:
            stream.write(header.binaryblock + bytes(4))
            for z in range(side):
                stream.write(np.full((side, side), z, np.int16).data)
        for case in ("gzipped, first read", "gzipped, from the cache") if packed else ("raw",):
            seconds, peak = in_new_process(measure_volume, str(path), corner)
            table_row(case, format_bytes(peak), f"{seconds:.2f} s")
            yield f"{case}: under 300 MiB", peak < 300 * MiB
        path.unlink()


def main(arguments: list[str]) -> int:
    return measuring.run_parts(arguments, __doc__, speed, slides, volumes)
