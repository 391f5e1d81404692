"""Augmentation and crops, drawn once per image and epoch. Masks and targets move alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gigatrain.config.schema import Augment
from gigatrain.config.spec import DataSpec
from gigatrain.data.crops import crop_start
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import Sample, ScaledImage
from gigatrain.features.vectors import Vectors
from gigatrain.images.image import Image, Region, Turned
from gigatrain.images.intensity import Jitter
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.views.degraded import Blurred, Perturbed, coarsened
from gigatrain.images.views.masked import under_mask
from gigatrain.images.views.mosaic import Mosaic, random_patches
from gigatrain.images.views.patches import on_patch_grid
from gigatrain.images.views.spatial import Fill, Warped

_CROP_TRIES = 50  # to find one that is not all background
_DEGRADED = 0.25  # the chance of each of noise, blur, brightness, contrast and low resolution


@dataclass(frozen=True)
class Augmenter:
    data: DataSpec
    preprocessing: Preprocessing
    patch: int | None = None  # the side of the patches of `data.patches`, if they are cut here

    @property
    def settings(self) -> Augment:
        return self.data.augment or Augment()

    @property
    def most_pixels(self) -> float:
        """The largest number of pixels in an augmented sample. A feature vector counts as one."""
        if self.data.patches:
            return self.data.patches * (self.patch or 1) ** 2
        return math.prod(self.data.crop) if self.data.crop else math.inf

    def __call__(self, sample: Sample, generator: np.random.Generator) -> Sample:
        if sample.bag:  # each image has a draw of its own
            return Sample.of_bag([self(Sample(one), generator).source for one in sample.bag])
        settings, source = self.settings, sample.source
        patches = self.data.patches
        if isinstance(vectors := source.image, Vectors):
            return Sample(replace(source, image=vectors.drawn(patches or vectors.count, generator)))
        rank = len(source.image.shape) - 1
        order, flips = self._draw_turn(generator, rank)
        angle, zoom = generator.uniform(-1, 1, 2) * (settings.rotate or 0, settings.scale or 0)
        strengths = settings.stain or 0, settings.colour or 0, settings.gamma or 0
        jitter = Jitter.draw(generator, source.image.shape[0], *strengths)
        places = generator.random((_CROP_TRIES, rank))

        box = self._box(sample, order, places, generator) if self.data.crop else None
        # With a generator of its own, so that the other draws do not depend on these keys.
        degrade = partial(self._degraded, source, generator.spawn(1)[0])
        source = replace(source, image=under_mask(source.image, degrade))

        def moved(image: Image, nearest: bool, fill: Fill) -> Image:
            matrix = _matrix(source.image, angle, zoom)
            if box:
                image = Warped(image, matrix, nearest or not (angle or zoom), fill, *box)
            elif angle or zoom:
                image = Warped(image, matrix, nearest, fill)
            return Turned(image, order, flips) if any(flips) or order != sorted(order) else image

        def changed(image: Image, nearest: bool, fill: Fill) -> Image:
            return on_patch_grid(image, lambda view: moved(view, nearest, fill))

        def changed_scaled(old: ScaledImage) -> ScaledImage:
            image = changed(old.image, False, old.fill)
            evidence = old.evidence and changed(old.evidence, True, IGNORED)
            if patches and self.patch:
                image = random_patches(image, patches, self.patch, generator)
                if evidence and isinstance(image, Mosaic):
                    evidence = Mosaic(evidence, np.array(image.corners), self.patch)
            return replace(old, image=image, evidence=evidence)

        return Sample(
            replace(changed_scaled(source), jitter=jitter if any(strengths) else None),
            sample.labels and changed(sample.labels, True, IGNORED),
            sample.target and changed_scaled(sample.target),
        )

    def _draw_turn(self, generator: np.random.Generator, rank: int) -> tuple[list[int], list[bool]]:
        order = list(range(rank))
        flips = (generator.random(rank) < 0.5) & np.isin(order, mirrored_axes(self.data, rank))
        drawn = int(generator.integers(4))  # always, so that later draws do not depend on `turn`
        quarters = drawn if self.settings.turn else 0
        if quarters % 2:
            order[-2:] = order[-1], order[-2]
        flips[-2:] ^= np.array([quarters in (1, 2), quarters in (2, 3)])
        return order, flips.tolist()

    def _box(
        self,
        sample: Sample,
        order: Sequence[int],
        places: np.ndarray,
        generator: np.random.Generator,
    ) -> tuple[list[int], list[float]]:
        """The extent and the centre of a crop in the image, before its axes are put in `order`."""
        assert self.data.crop
        image = sample.source.image
        crop = [self.data.crop[order.index(k)] for k in range(len(order))]
        if sample.labels is None:  # only labels can keep padding out of the loss
            crop = list(map(min, crop, image.shape[1:]))
        on_label = generator.random() < self.data.crop_foreground
        pixel = sample.places.draw(generator, on_label) if sample.places else None
        for shares in places:
            start = crop_start(image.shape[1:], crop, shares, pixel, self.data.crop_shift)
            axes = zip(start, crop, image.shape[1:], strict=True)
            if not _is_blank(image, tuple((max(at, 0), min(at + n, size)) for at, n, size in axes)):
                break
        return crop, [at + (side - 1) / 2 for at, side in zip(start, crop, strict=True)]

    def _degraded(self, source: ScaledImage, generator: np.random.Generator, image: Image) -> Image:
        settings, channels = self.settings, image.shape[0]

        def drawn(most: float | None, least: float = 0, count: int = 1) -> np.ndarray:
            applies = generator.random() < _DEGRADED
            return applies * (most or 0) * generator.uniform(least, 1, count)

        # Thick slices are blurred and coarse already.
        spacing = np.array(image.spacing or [1] * (len(image.shape) - 1))
        fineness = spacing.min() / spacing
        if deviation := drawn(settings.blur, 0.5).item():
            image = Blurred(image, deviation * fineness)
        if lost := drawn(settings.low_resolution).item():
            image = coarsened(image, np.maximum(fineness / (1 - lost), 1).tolist())
        gain, shift = (
            drawn(most, -1, channels) for most in (settings.contrast, settings.brightness)
        )
        noise, seed = drawn(settings.noise, 0, channels), int(generator.integers(2**62))
        if not (gain.any() or shift.any() or noise.any()):
            return image
        # The stored values that the network gets as 0, and as a difference of 1.
        tones, given = source.tones, (self.preprocessing.mean, self.preprocessing.std)
        mean, std = (np.resize(numbers, channels) for numbers in given)
        width = np.subtract(tones.high, tones.low)
        zero, unit = tones.low + mean * width, std * width
        return Perturbed(image, 1 + gain, shift * unit - gain * zero, noise * unit, seed)


def mirrored_axes(data: DataSpec, rank: int) -> tuple[int, ...]:
    """The axes along which training images are mirrored at random."""
    flip = data.augment and data.augment.flip
    return flip if isinstance(flip, tuple) else tuple(range(rank if flip else 0))


def _is_blank(image: Image, region: Region) -> bool:
    blank = image._blank([(np.array([lo]), np.array([hi])) for lo, hi in region])
    return blank is not None and bool(blank.all())


def _matrix(image: Image, degrees: float, zoom: float) -> np.ndarray:
    """The matrix of a rotation and a zoom in physical space, where pixels need not be square."""
    rank = len(image.shape) - 1
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix, spacing = np.eye(rank), np.array(image.spacing or [1.0] * rank)
    matrix[-2:, -2:] = (cos, -sin), (sin, cos)
    return matrix * spacing / spacing[:, None] * math.exp(zoom)
