"""Teach a paired model and a CycleGAN a known recolouring of real tissue, and translate a slide.

python scripts/recolour.py SOURCE.svs FOLDER

It prints a Markdown table, leaves the pictures in FOLDER, and exits with the targets missed.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import tifffile
from measuring import table_head, table_row

import gigatrain
from gigatrain.commands.demo.synthetic import recoloured

_SIDE, _PIECES = 384, 20
_CONFIG = """task: translation
data: {{table: {kind}.csv, crop: {crop}}}
translation: {{kind: {kind}, critic_width: 8}}
model: {{name: generator, args: {{width: 8, blocks: 1}}}}
train: {{epochs: {epochs}, lr: {lr}, schedule: cosine}}
"""
_RUNS = {
    "paired": {"crop": 96, "epochs": 25, "lr": 0.003},
    "unpaired": {"crop": 48, "epochs": 50, "lr": 0.002},
}


def write_data(pixels: np.ndarray, folder: Path) -> None:
    """The most stained squares. Unpaired, no square is seen in both colourings."""
    corners = np.ndindex(pixels.shape[0] // _SIDE, pixels.shape[1] // _SIDE)
    squares = [pixels[y * _SIDE :, x * _SIDE :][:_SIDE, :_SIDE] for y, x in corners]
    for number, square in enumerate(sorted(squares, key=np.mean)[:_PIECES]):
        for name, values in (("a", square), ("b", recoloured(square))):
            tifffile.imwrite(folder / f"{name}{number}.tiff", values, tile=(128, 128))
    pairs = {
        "paired": [(n, n) for n in range(_PIECES)],
        "unpaired": [(n, n ^ 1) for n in range(_PIECES) if n % 4 in (0, 3)],
    }
    for kind, numbers in pairs.items():
        lines = (f"a{a}.tiff,b{b}.tiff\n" for a, b in numbers)
        (folder / f"{kind}.csv").write_text("image,target\n" + "".join(lines))
        (folder / f"{kind}.yaml").write_text(_CONFIG.format(kind=kind, **_RUNS[kind]))


def main(source: Path, folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    pixels = gigatrain.open(source)[:].transpose(1, 2, 0)
    write_data(pixels, folder)
    truth, tissue = recoloured(pixels).astype(int), pixels.min(2) < 200

    def run(line: str) -> None:
        command = [sys.executable, "-m", "gigatrain", *line.split()]
        subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)

    def error(picture: np.ndarray) -> float:
        return float(np.abs(picture - truth)[tissue].mean())

    table_head("model", "mean error on tissue, of 255", "largest gap between tiled and whole")
    table_row("the slide as it is", f"{error(pixels):.1f}", "")
    missed = 0
    for kind in _RUNS:
        run(f"fit {kind}.yaml data.val_fraction={0.1 * (kind == 'paired')}")
        for name, memory in (("tiled", "64MiB"), ("whole", "8GiB")):
            run(f"predict {source} --model runs/{kind} --memory {memory} --output {kind}-{name}")
        tiled, whole = (
            tifffile.imread(next(folder.glob(f"{kind}-{name}/*/translated.ome.tif"))).astype(int)
            for name in ("tiled", "whole")
        )
        gap = np.abs(tiled - whole).max()
        table_row(kind, f"{error(tiled):.1f}", gap)
        missed += (error(tiled) > error(pixels) / 2) + (gap > 1)
    return int(missed)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(main(*(Path(argument).absolute() for argument in sys.argv[1:])))
