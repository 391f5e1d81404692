"""What `estimate-memory` is asked, and the combinations of flags that cannot be meant."""

import re
from dataclasses import dataclass
from pathlib import Path

from gigatrain.commands.estimate.gpu_specs import GpuSpec, find_gpu
from gigatrain.errors import Error


@dataclass
class Request:
    config: Path | None
    overrides: list[str]
    model: str | None = None
    size: str | None = None
    batch: int = 1
    channels: int | None = None
    tissue: float | None = None
    memory: str | None = None
    device: str | None = None
    card: str | None = None
    probe: bool = False
    trust_code: bool = False
    devices: int = 1
    per_image: int = 1
    quick: bool = False  # whether to read few images and probe a small one, for a rougher time

    def __post_init__(self) -> None:
        if self.config and self.run:
            raise Error(f"Give either a config or the run {self.run}, not both.")
        if self.gpu and self.device == "cpu":
            raise Error("--card plans for a GPU, so it conflicts with --device cpu. Remove one.")
        if self.gpu and self.probe:
            raise Error(
                "--card computes times for that card, and --probe measures them on this machine. "
                "Leave out one of the two."
            )
        if self.channels and (self.config or self.run):
            raise Error(
                f"The images of {self.config or self.run} decide the channels. Leave out "
                "--channels, or give a model's name and --size instead."
            )
        if self.batch > 1 and self.config and not self.size:
            raise Error(
                "A config's batch is train.batch_size, and train.images_per_step takes no memory. "
                "Leave out --batch, or add --size to plan for a batch in a loop of your own."
            )
        if self.tissue is not None:
            self._check_tissue(self.tissue)

    def _check_tissue(self, share: float) -> None:
        if not 0 < share <= 1:
            raise Error(
                f"--tissue {share:g} is out of range. Give a fraction above 0 and up to 1, "
                "such as 0.15 for 15%."
            )
        if not self.size:
            raise Error(
                "--tissue describes the image of --size; in a config's images the tissue is "
                "measured. Add --size, or leave out --tissue."
            )
        if self.batch > 1 and share < 1:
            raise Error(
                "A batch is one tensor, whose background is not skipped. "
                "Leave out --batch or --tissue."
            )

    @property
    def run(self) -> Path | None:
        """The folder that `--model` names, unless that is a timm or transformers model's."""
        path = Path(self.model) if self.model else None
        if path and path.match("checkpoint_*.pth"):  # one of nnU-Net's
            return path
        return path if path and path.is_dir() and not (path / "config.json").exists() else None

    @property
    def gpu(self) -> GpuSpec | None:
        return None if self.card is None else find_gpu(self.card)

    @property
    def extent(self) -> tuple[int, ...] | None:
        if not self.size:
            return None
        if not re.fullmatch(r"[1-9]\d{0,7}([xX×][1-9]\d{0,7}){1,2}", self.size.replace(" ", "")):
            raise Error(f"--size {self.size} is not a size. Write HxW or DxHxW, as in 50000x70000.")
        return tuple(map(int, re.findall(r"\d+", self.size)))
