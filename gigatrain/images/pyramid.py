"""A file's levels, and the view of them at a given resolution."""

import copy
import math
from dataclasses import dataclass

from gigatrain.errors import Error
from gigatrain.images.blocks import BlockImage
from gigatrain.images.image import Image
from gigatrain.images.views import Resampled

# In mm. Outside this lie mistaken units, and the 72 to 600 dpi that programs write by default.
_PLAUSIBLE = 0.02e-3, 32e-3
_SAME = 1e-4  # resolutions that differ by less are one
_NEARLY = 0.97  # a level a shade too coarse beats reading four or sixteen times the pixels


@dataclass
class Pyramid:
    levels: list[BlockImage]  # finest first; no label or overview pictures
    claimed: tuple[float, ...] | None  # the spacing of level 0, as the file has it
    override: tuple[float, ...] | None = None

    @property
    def spacing(self) -> tuple[float, ...] | None:
        low, high = _PLAUSIBLE
        plausible = self.claimed and all(low <= value <= high for value in self.claimed)
        return self.override or (self.claimed if plausible else None)

    def _factors(self, level: int) -> list[float]:
        """Level-0 pixels per pixel: a whole number, if rounding the size explains the rest."""
        pairs = list(zip(self.levels[0].shape[1:], self.levels[level].shape[1:], strict=True))
        full, size = max(pairs)
        for whole in (2 ** round(math.log2(full / size)), round(full / size)):
            if all(abs(a / whole - b) < 1 for a, b in pairs):
                return [whole] * len(pairs)
        return [a / b for a, b in pairs]

    def level(self, level: int) -> Image:
        if not isinstance(level, int) or not 0 <= level < len(self.levels):
            raise Error(
                f"{self.levels[0]._name} has no level {level!r}. Its levels are 0 to "
                f"{len(self.levels) - 1}; for other resolutions, give an mpp."
            )
        image = copy.copy(self.levels[level])
        if self.spacing:
            image.spacing = tuple(
                a * b for a, b in zip(self.spacing, self._factors(level), strict=True)
            )
        return image

    def _steps(self, spacing: tuple[float, ...]) -> list[float]:
        """Level-0 pixels per pixel of `spacing`."""
        if self.spacing is None:
            claim = f"claims {self.claimed[-1] * 1000:.4g}" if self.claimed else "does not give its"
            raise Error(
                f"{self.levels[0]._name} {claim} µm per pixel, so it cannot be resampled. "
                "State its true resolution with source_mpp (data.source_mpp in a config, "
                "--source-mpp for predict)."
            )
        steps = [a / b for a, b in zip(spacing, self.spacing, strict=True)]
        return [round(step) if abs(step - round(step)) < _SAME * step else step for step in steps]

    def _coarsest(self, steps: list[float]) -> int:
        fine_enough = (
            level
            for level in range(len(self.levels))
            if all(f * _NEARLY <= s for f, s in zip(self._factors(level), steps, strict=True))
        )
        return max(fine_enough, default=0)

    def _shrunk(self, steps: list[float]) -> Image:
        level = self._coarsest(steps)
        extent = [max(int(n / s), 1) for n, s in zip(self.levels[0].shape[1:], steps, strict=True)]
        rest = [step / factor for step, factor in zip(steps, self._factors(level), strict=True)]
        return Resampled(self.level(level), extent, rest)

    def level_for(self, spacing: tuple[float, ...]) -> int:
        return self._coarsest(self._steps(spacing))

    def at_spacing(self, spacing: tuple[float, ...]) -> Image:
        return self._shrunk(self._steps(spacing))

    def thumbnail(self, longest: int) -> Image:
        extent = self.levels[0].shape[1:]
        return self._shrunk([max(max(extent) / longest, 1)] * len(extent))
