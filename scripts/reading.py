"""The speed and memory of reading images, as Markdown tables.

python scripts/reading.py [speed] [slides] [volumes]

speed      regions of a JPEG slide, beside OpenSlide, on all the cores that the process may use
slides     memory and open files over a loop of 300 slides
volumes    memory for a 128³ region of a 1024³ volume; needs 5 GiB of temporary disk

It exits with the number of targets missed.
"""

import gzip
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from measuring import in_new_process, peak_resident, run_as_child, table_head, table_row

import gigatrain
from gigatrain.units import format_bytes

MiB = 2**20
SOURCE = Path(__file__).resolve().parents[2] / "shared/samples/wsi/CMU-1-Small-Region.svs"


def write_slide(path: Path, side: int) -> Path:
    """Real tissue, repeated, in JPEG tiles as scanners write them."""
    import tifffile

    tissue = np.moveaxis(gigatrain.open(SOURCE)[:, 900:1924, 700:1724], 0, -1)
    picture = np.tile(tissue, (side // 1024, side // 1024, 1))
    tifffile.imwrite(
        path, picture, tile=(256, 256), compression="jpeg", compressionargs={"level": 80}
    )
    return path


def speed(folder: Path) -> list[bool]:
    import openslide

    path, threads = write_slide(folder / "large.tiff", 8192), len(os.sched_getaffinity(0))
    ours, theirs = gigatrain.open(path), openslide.OpenSlide(path)
    readers = {
        "OpenSlide": lambda y, x: np.asarray(theirs.read_region((x, y), 0, (1024, 1024))),
        "gigatrain": lambda y, x: ours[:, y : y + 1024, x : x + 1024],
    }
    # Apart from each other, so that no reader finds a tile in its cache.
    corners = [(y, x) for y in range(37, 7000, 1300) for x in range(91, 7000, 1300)]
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
    table_head("unaligned 1024² regions of a JPEG slide", *readers, "ratio", "target")
    speeds = (f"{rate:.0f} Mpx/s" for rate in rates.values())
    table_row(f"threads: {threads}", *speeds, f"{ratio:.1f}×", "2.5×")
    return [ratio >= 2.5]


def slides(folder: Path) -> list[bool]:
    first = write_slide(folder / "0.tiff", 1024)
    for number in range(1, 300):
        shutil.copy(first, folder / f"{number}.tiff")
    found = in_new_process(__file__, "slides", folder)
    table_head("slides read and kept", "resident memory", "open files")
    for count, (resident, files) in found.items():
        table_row(count, format_bytes(resident), files)
    return [found["300"][0] - found["50"][0] < 16 * MiB, found["300"][1] <= found["50"][1]]


def volumes(folder: Path) -> list[bool]:
    import nibabel

    header = nibabel.Nifti1Header()
    header.set_data_shape((1024,) * 3)
    header.set_data_dtype(np.int16)
    table_head("128³ of a 1024³ int16 NIfTI", "peak resident memory", "time", "target")
    met = []
    for name in ("volume.nii", "volume.nii.gz"):
        path, packed = folder / name, name.endswith(".gz")
        with gzip.open(path, "wb", 1) if packed else path.open("wb") as stream:
            stream.write(header.binaryblock + bytes(4))
            for z in range(1024):
                stream.write(np.full((1024, 1024), z, np.int16).data)
        for case in ("gzipped, first read", "gzipped, from the cache") if packed else ("raw",):
            found = in_new_process(__file__, "volume", path)
            table_row(case, format_bytes(found["peak"]), f"{found['seconds']:.2f} s", "300 MiB")
            met.append(found["peak"] < 300 * MiB)
        path.unlink()
    return met


def measure(what: str, path: str) -> dict[str, Any]:
    if what == "volume":
        image, start = gigatrain.open(path), time.perf_counter()
        region = image[0, 300:428, 500:628, 700:828]
        assert (region == np.arange(700, 828)).all()
        return {"seconds": time.perf_counter() - start, "peak": peak_resident()}
    process, kept, found = psutil.Process(), [], {}
    for count in range(1, 301):
        kept.append(gigatrain.open(Path(path) / f"{count - 1}.tiff"))
        kept[-1][:]
        if count in (50, 150, 300):
            found[str(count)] = process.memory_info().rss, process.num_fds()
    return found


if __name__ == "__main__":
    run_as_child(measure)
    parts = {"speed": speed, "slides": slides, "volumes": volumes}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    missed = 0
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as temporary:
            os.environ["GIGATRAIN_CACHE"] = temporary
            missed += parts[name](Path(temporary)).count(False)
        print()
    sys.exit(missed)
