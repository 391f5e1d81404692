"""Writes a table and a config for HEI-MED: does a fundus photograph show exudates?

    python -m benchmarks heimed HEI-MED/ study/
    gigatrain fit study/heimed.yaml

The data set (github.com/lgiancaUTH/HEI-MED) is for non-commercial research only. Its lesions were
marked by Dr. Edward Chaum. Cite Giancardo et al., "Exudate-based diabetic macular edema detection
in fundus images using publicly available datasets", Medical Image Analysis 16(1), 2012.
"""

import os
from pathlib import Path

from benchmarks.measuring import parser_for
from gigatrain.text import write_csv

CONFIG = """\
task: classification
data:
  table: heimed.csv
  label: exudates
  source_mpp: pixel  # the photographs state no resolution, so a stored pixel counts as 1
  mpp: 2             # half size
  augment: false     # so that the frozen backbone runs once on each image
  folds: 5
  fold: all
  val_fraction: 0    # each fold keeps its last epoch
model:
  name: resnet18
  tune: none
  heads: 1
  standardize: true
train:
  epochs: 5
  batch_size: 1
  lr: 1e-3
  schedule: cosine
  warmup: 0
"""


def has_exudates(findings: Path) -> bool:
    """A .GND file gives the number of lesions, and then a line for each."""
    count, *lines = findings.read_text("latin-1").splitlines()
    return any("exudate" in line.lower() for line in lines[: int(count)])


def row(findings: Path, output: Path) -> dict[str, object]:
    lines = findings.with_suffix(".meta").read_text("latin-1").splitlines()
    facts = dict(line.split("~")[1:3] for line in lines if line.startswith("~"))
    return {
        "image": os.path.relpath(findings.with_suffix(".jpg"), output),
        "exudates": int(has_exudates(findings)),
        "sex": facts["PatientGender"],
        "ethnicity": facts["PatientRace"].lower(),
        "pixel": 1,
    }


def main(arguments: list[str]) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("source", type=Path, help="the data set's folder")
    parser.add_argument("output", type=Path, help="the folder for heimed.csv and heimed.yaml")
    given = parser.parse_args(arguments)
    table, config = given.output / "heimed.csv", given.output / "heimed.yaml"
    if path := next(filter(Path.exists, (table, config)), None):
        parser.error(f"{path} exists. Move it away, or choose another folder.")
    rows = [row(path, given.output) for path in sorted(given.source.rglob("*.GND"))]
    if not rows:
        parser.error(f"There is no .GND file under {given.source}. Give HEI-MED's folder.")
    write_csv(table, rows)
    config.write_text(CONFIG)
    positive = sum(row["exudates"] == 1 for row in rows)
    print(f"{len(rows)} images, {positive} with exudates. Next: gigatrain fit {config}")
    return 0
