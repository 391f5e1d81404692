"""How well attention falls on HEI-MED's marked exudates, in the photographs that a fold held out.

    python scripts/heimed_attention.py runs/heimed

scripts/heimed.py writes the config, and gives the data set's terms.
"""

import argparse
import gzip
import tempfile
from pathlib import Path

import numpy as np
from heimed import exudates
from measuring import command, read_rows
from scipy.ndimage import distance_transform_edt

import gigatrain
from gigatrain.text import natural

_NEAR = 64  # stored pixels


def near_exudates(photograph: Path) -> np.ndarray:
    """In a .map file, the width and height are words 1 and 2. Each pixel's lesion follows."""
    words = np.frombuffer(gzip.decompress(photograph.with_suffix(".map.gz").read_bytes()), "<i4")
    lesions = words[3:].reshape(words[2], words[1])
    marked = np.isin(lesions, exudates(photograph.with_suffix(".GND")))
    return distance_transform_edt(~marked) <= _NEAR


def shares(photograph: Path, heatmap: Path) -> tuple[float, float, float]:
    """That lie near an exudate: of the area, of the attention, and of the highest cell."""
    near, cells = near_exudates(photograph), gigatrain.open(heatmap)[:][0]
    axes = zip(near.shape, cells.shape, strict=True)  # the cells span the photograph
    attention = cells[np.ix_(*(np.arange(size) * count // size for size, count in axes))]
    known, highest = np.isfinite(attention), attention == np.nanmax(attention)
    on_lesions = attention[known & near].sum() / attention[known].sum()
    return near[known].mean(), on_lesions, near[highest].mean() >= 0.5


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path, help="of all folds")
    given = parser.parse_args()
    cases, found = read_rows(given.run / "out_of_fold.csv"), []
    for number, fold in enumerate(sorted({case["fold"] for case in cases}, key=natural)):
        held_out = [given.run / case["image"] for case in cases if case["fold"] == fold]
        photographs = [path for path in held_out if exudates(path.with_suffix(".GND"))]
        with tempfile.TemporaryDirectory() as folder:
            model = given.run / f"fold{number}"
            command("predict", *photographs, "--model", model, "--source-mpp=1", "--output", folder)
            for row in read_rows(Path(folder, "predictions.csv")):
                heatmap = Path(folder, row["id"], "heatmap.ome.tif")
                found.append(shares(Path(folder, row["image"]), heatmap))
    area, attention, highest = np.mean(found, 0)
    print(
        f"In {len(found)} photographs, {area:.0%} of the area is within {_NEAR} pixels of an "
        f"exudate. It has {attention:.0%} of the attention, and the highest cell in {highest:.0%}."
    )


if __name__ == "__main__":
    main()
