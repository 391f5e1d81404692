"""Augmentation and crops, drawn once per image and epoch. Masks and targets move alike."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gigatrain.config.schema import Augment, Config
from gigatrain.data.cases import IGNORE
from gigatrain.data.crops import crop_start
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import Sample, ScaledImage
from gigatrain.errors import Error
from gigatrain.features.vectors import Bag
from gigatrain.images.image import Cropped, Image, Region, Turned
from gigatrain.images.intensity import Jitter
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.views.degraded import Blurred, Perturbed, coarsened
from gigatrain.images.views.masked import under_mask
from gigatrain.images.views.mosaic import random_patches
from gigatrain.images.views.spatial import Fill, Warped

# Bodies are not mirrored: left and right organs are different classes.
_DEFAULTS = {
    "slide": Augment(flip=True, turn=True, stain=0.1, colour=0.1),
    "picture": Augment(rotate=5, scale=0.1, gamma=0.1),
    "xray": Augment(rotate=5, scale=0.1, gamma=0.2),
    "ct": Augment(rotate=10, scale=0.1),
    "volume": Augment(rotate=10, scale=0.1, gamma=0.2),
}
_CROP_TRIES = 50  # to find one that is not all background
_ON_LABELS = 1 / 3  # the usual share of the crops
_DEGRADED = 0.25  # the chance of each of noise, blur, brightness, contrast and low resolution


@dataclass(frozen=True)
class Augmenter:
    settings: Augment
    crop: tuple[int, ...] | None
    preprocessing: Preprocessing
    # The share of crops that are centred on labels. With None, they take no notice of labels,
    # and shrink to a smaller image.
    on_labels: float | None = None
    patches: int | None = None  # how many are drawn
    patch: int | None = None  # their side, once the network is known

    @staticmethod
    def of(config: Config, preprocessing: Preprocessing, defaults: Collection[str]) -> "Augmenter":
        """`defaults` names the augmentations that may be on unless the config asks for them."""
        data, kind, rank = config.data, preprocessing.kind, preprocessing.rank
        given, crop = data.augment, data.crop
        settings = _DEFAULTS[kind] if given else Augment()
        settings = Augment(**{name: getattr(settings, name) for name in defaults})
        if isinstance(given, Augment):
            settings = settings.model_copy(update=given.model_dump(exclude_none=True))
        crop = (crop,) * rank if isinstance(crop, int) else crop
        if crop and len(crop) != rank:
            raise Error(f"data.crop: give one number, or one for each of the {rank} axes.")
        if isinstance(settings.flip, tuple) and not set(settings.flip) <= set(range(rank)):
            raise Error(f"data.augment.flip: these images have the axes 0 to {rank - 1}.")
        return Augmenter(settings, crop, preprocessing, share_on_labels(config), data.patches)

    @property
    def mirrored_axes(self) -> tuple[int, ...]:
        flip = self.settings.flip
        return (
            flip
            if isinstance(flip, tuple)
            else tuple(range(self.preprocessing.rank if flip else 0))
        )

    @property
    def most_pixels(self) -> float:
        """That a sample has afterwards. A feature vector counts as one."""
        if self.patches:
            return self.patches * (self.patch or 1) ** 2
        return math.prod(self.crop) if self.crop else math.inf

    def __call__(self, sample: Sample, generator: np.random.Generator) -> Sample:
        if sample.bag:  # each image has a draw of its own
            return Sample.of_bag([self(Sample(one), generator).source for one in sample.bag])
        settings, source = self.settings, sample.source
        if isinstance(bag := source.image, Bag):
            return Sample(replace(source, image=bag.drawn(self.patches or bag.count, generator)))
        rank = len(source.image.shape) - 1
        order, flips = self._draw_turn(generator, rank)
        angle, zoom = generator.uniform(-1, 1, 2) * (settings.rotate or 0, settings.scale or 0)
        strengths = settings.stain or 0, settings.colour or 0, settings.gamma or 0
        jitter = Jitter.draw(generator, source.image.shape[0], *strengths)
        places = generator.random((_CROP_TRIES, rank))

        box = None
        if self.on_labels is not None:
            box = self._box(sample, order, places, generator)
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

        first = moved(source.image, False, source.fill)
        with_foreground = (at for at in places if not _is_blank(first, self._region(first, at)))
        place = next(with_foreground, places[0]) if self.crop and not box else None

        def changed(image: Image, nearest: bool, fill: Fill) -> Image:
            image = moved(image, nearest, fill)
            if self.patches and self.patch:
                return random_patches(image, self.patches, self.patch, generator)
            return image if place is None else Cropped(image, self._region(image, place))

        def changed_scaled(old: ScaledImage) -> ScaledImage:
            return replace(old, image=changed(old.image, False, old.fill))

        return Sample(
            replace(changed_scaled(source), jitter=jitter if any(strengths) else None),
            sample.labels and changed(sample.labels, True, IGNORED),
            sample.target and changed_scaled(sample.target),
        )

    def _draw_turn(self, generator: np.random.Generator, rank: int) -> tuple[list[int], list[bool]]:
        order = list(range(rank))
        flips = (generator.random(rank) < 0.5) & np.isin(order, self.mirrored_axes)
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
        assert self.crop and self.on_labels is not None
        image, crop = sample.source.image, [self.crop[order.index(k)] for k in range(len(order))]
        on_label = generator.random() < self.on_labels
        pixel = sample.places.draw(generator, on_label) if sample.places else None
        for shares in places:
            start = crop_start(image.shape[1:], crop, shares, pixel)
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

    def _region(self, image: Image, place: np.ndarray) -> Region:
        axes = zip(image.shape[1:], self.crop or (), place, strict=True)
        starts = ((int(at * (max(size - side, 0) + 1)), min(side, size)) for size, side, at in axes)
        return tuple((start, start + side) for start, side in starts)


def share_on_labels(config: Config) -> float | None:
    """Of the crops. None for a config with `data.crop` alone, unless its labels are partial."""
    data = config.data
    if not data.crop or data.crop_foreground is not None:
        return data.crop_foreground if data.crop else None
    ignores = IGNORE in (data.outside, *(name.lower() for name in (data.labels or {}).values()))
    has_masks = config.uses("data.crop_foreground")
    return _ON_LABELS if data.crops or config.batch_size > 1 or (has_masks and ignores) else None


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
