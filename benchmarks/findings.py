"""The CPU time and the resident memory of writing many findings."""

import time
import zlib
from pathlib import Path

import numpy as np
import tifffile

from benchmarks import measuring
from benchmarks.measuring import MiB, Options, Targets, run_gigatrain, table_head, table_row
from gigatrain.images.formats import read_as_stored
from gigatrain.images.masks.findings import Findings
from gigatrain.images.storage.arrays import InMemory
from gigatrain.tasks.finding_files import write_findings
from gigatrain.units import format_bytes

TILE = 640  # no divisor of a block's side, so that findings cross blocks
BUDGET = 256 * MiB
# It finds dark pixels without training, and takes so little time that the findings' share shows.
NETWORK = """
from torch import nn

def dark(in_channels, num_classes):
    layer = nn.Conv2d(in_channels, num_classes, 1)
    nn.init.zeros_(layer.bias)
    nn.init.zeros_(layer.weight)
    layer.weight.data[1] = -1
    return layer
"""
CONFIG = """
task: segmentation
data: {table: run.csv, background: keep, crop: false, augment: false}
model: {name: "dark.py:dark"}
train: {epochs: 1, lr: 1e-9}
"""


def _dots(count: int) -> np.ndarray:
    """A tile with so many separate discs, of 3 to 21 pixels across."""
    generator, tile = np.random.default_rng(0), np.zeros((TILE, TILE), bool)
    distance = np.hypot(*np.indices((24, 24)) - 11)
    for cell in generator.permutation(26 * 26)[:count]:
        y, x = 24 * (cell // 26), 24 * (cell % 26)
        tile[y : y + 24, x : x + 24] = distance <= generator.uniform(1, 10.5)
    return tile


def _write_slide(path: Path, tiles: int, dots: int) -> None:
    """Write a slide of `tiles` × `tiles` equal tiles, at 0.5 µm a pixel."""
    pixels = np.where(_dots(dots)[..., None], np.uint8([60, 20, 90]), np.uint8([240, 200, 220]))
    tifffile.imwrite(
        path,
        iter([zlib.compress(pixels.tobytes())] * tiles**2),
        shape=(tiles * TILE, tiles * TILE, 3),
        dtype=np.uint8,
        tile=(TILE, TILE),
        compression="zlib",
        resolution=(20_000, 20_000),
        resolutionunit="centimeter",
    )


def _count(folder: Path) -> int:
    with (folder / "findings.csv").open() as file:
        return sum(1 for _ in file) - 1


def predict(options: Options) -> Targets:
    """`gigatrain predict` on slides with 40, 10,240 and 100,000 findings, up to a gigapixel."""
    folder, usages = options.folder, []
    _write_slide(folder / "train.tiff", 1, 40)
    tifffile.imwrite(folder / "mask.tiff", _dots(40).astype(np.uint8))
    files = {"dark.py": NETWORK, "run.yaml": CONFIG, "run.csv": "image,mask\ntrain.tiff,mask.tiff"}
    for name, text in files.items():
        (folder / name).write_text(text)
    run_gigatrain(folder, "fit run.yaml output=run")
    table_head("slide", "findings", "`--memory`", "peak resident", "CPU time")
    for tiles in [1] if options.toy else [1, 16, 50]:
        _write_slide(folder / f"{tiles}.tiff", tiles, 40)
        flags = f"--model run --trust-code --memory {BUDGET}"
        usages.append(usage := run_gigatrain(folder, f"predict {tiles}.tiff {flags}"))
        count = _count(folder / "predictions" / str(tiles))
        cells = format_bytes(BUDGET), format_bytes(usage.resident), f"{usage.cpu_seconds:.0f} s"
        table_row(f"{tiles * TILE}²", f"{count:,}", *cells)
        yield f"{tiles * TILE}²: every finding is listed", count == 40 * tiles**2
    if not options.toy:
        least, tenth, whole = usages
        yield "a gigapixel adds at most the budget", whole.resident - least.resident <= BUDGET
        ratio = (whole.cpu_seconds - least.cpu_seconds) / (tenth.cpu_seconds - least.cpu_seconds)
        yield f"ten times the slide takes {ratio:.1f} times as long", ratio <= 13


def write(folder: str, tiles: int, dots: int) -> dict[str, float]:
    """Find and write the discs of a mask in memory, and measure that."""
    _write_slide(path := Path(folder, "slide.tiff"), tiles, dots)
    pyramid, mask = read_as_stored(path), np.tile(_dots(dots).view(np.uint8), (1, tiles, tiles))

    def step(mask: np.ndarray) -> None:
        scores = InMemory(np.broadcast_to(np.float32(0.9), mask.shape))
        write_findings(path.parent, [Findings(["disc"], InMemory(mask), scores)], pyramid)

    step(mask[:, :64, :64])  # for its imports
    start = time.process_time()
    added = measuring.timed(lambda: step(mask))["added"]
    return {"seconds": time.process_time() - start, "added": added, "count": _count(path.parent)}


def files(options: Options) -> Targets:
    """Only finding and writing them, with 10,000 and 100,000 in masks of one size."""
    tiles, seconds = 1 if options.toy else 13, []
    table_head("mask", "findings", "added resident", "CPU time")
    for dots in 60, 600:
        used = measuring.in_new_process(write, str(options.folder), tiles, dots)
        cells = format_bytes(used["added"]), f"{used['seconds']:.1f} s"
        table_row(f"{tiles * TILE}²", f"{used['count']:,}", *cells)
        seconds.append(used["seconds"])
    ratio = seconds[1] / seconds[0]
    yield f"ten times the findings take {ratio:.1f} times as long", ratio <= 13


def main(arguments: list[str]) -> int:
    return measuring.run_parts(arguments, __doc__, predict, files)
