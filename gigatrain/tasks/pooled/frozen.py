"""The feature vectors of a frozen backbone. They are computed once, and then only pooled."""

import hashlib
import json
import math
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gigatrain.config.model_names import POOLING
from gigatrain.data.cases import ImageFiles
from gigatrain.engine import Session
from gigatrain.features.cache import Entry, FeatureCache, unnamed
from gigatrain.features.spool import Spool
from gigatrain.features.vectors import RawVectors, Vectors
from gigatrain.images.identity import Stamp, stamp
from gigatrain.images.image import Image
from gigatrain.models.aggregator import first_cell
from gigatrain.models.classifier import Classifier
from gigatrain.models.encoders import backbone_identity
from gigatrain.models.tracing import computation_digest
from gigatrain.tasks.network import Network
from gigatrain.tasks.objective import Call

_LAYOUT = 4  # raise this whenever an entry's bytes, or the pixels that it is made from, change
_LIBRARIES = "gigatrain", "timm", "torchvision", "transformers"  # that define backbones


@torch.no_grad()
def encode(
    function: Callable[..., Tensor],
    image: Image,
    session: Session,
    within: np.ndarray | None = None,
) -> Spool:
    """An image's foreground vectors, with their places.

    `function` gives a `Classifier.feature_map`. `within` is a mask of the places that may be kept.
    """
    sink = partial(Spool, folder=session.limits.scratch, within=within)
    # A whole call would compute what the mask leaves out, too.
    result = session.run(function, [image], sink=sink, always_tile=within is not None)
    if isinstance(result, Spool):
        return result
    values = result[0].cpu().float().numpy()  # the image fitted whole
    spool = sink(values.shape, values.dtype)
    spool.write(tuple((0, size) for size in values.shape[1:]), values)
    return spool


def entry_vectors(classifier: Classifier, image: Image, entry: Entry) -> Vectors:
    """The vectors in an entry that was made from `image`."""
    extent, stride = image.shape[1:], classifier.stride

    def corners(positions: np.ndarray, shape: list[int]) -> np.ndarray:
        places = np.stack(np.unravel_index(positions, shape), 1)
        return ((places - first_cell(extent, shape, stride)) * stride)[:, ::-1]

    return RawVectors(image._name, *entry, classifier.width, len(extent), corners)


def is_frozen(network: Network) -> bool:
    settings = network.settings
    is_pooled = isinstance(network.module, Classifier) and settings.name != POOLING
    return is_pooled and settings.tune == "none"


class FrozenBackbone:
    """A frozen feature extractor. Without a `cache`, vectors live only as long as their image."""

    def __init__(self, network: Network, cache: FeatureCache | None) -> None:
        assert isinstance(network.module, Classifier)
        self._network, self._classifier, self.cache = network, network.module, cache
        self._stamps: dict[Path, Stamp] = {}
        self._kept = weakref.WeakKeyDictionary[object, Vectors]()

    @cached_property
    def identity(self) -> list[Any]:
        """All that the vectors depend on, besides the image and the device.

        It is first used after any checkpoint is loaded, so the weights are final.
        """
        foreground, backbone = self._classifier.foreground, self._classifier.backbone
        settings, preprocessing = self._network.settings, self._network.preprocessing
        shape = preprocessing.channels, preprocessing.rank
        return [
            (_LAYOUT, torch.__version__, *map(_version, _LIBRARIES)),
            backbone_identity(backbone, settings),
            settings.is_factory and computation_digest(backbone, *shape),
            foreground and (foreground.level, foreground.stride),
            preprocessing.pixel_settings(),
        ]

    def call(self, image: Image, session: Session) -> tuple[Call, Vectors]:
        """For planning: the call that encodes the image, and as many blank vectors as it gives."""
        sink = partial(Spool, folder=session.limits.scratch)
        cells = math.prod(-(-size // self._classifier.stride) for size in image.shape[1:])
        share = image._foreground_share if self._classifier.foreground else 1
        count, rank = max(math.ceil(cells * share), 1), len(image.shape) - 1
        call = Call(self._classifier.feature_map, [image], False, sink=sink, cached=True)
        return call, Vectors(image._name, count, self._classifier.width, rank)

    def vectors(self, files: ImageFiles, owner: object, image: Image, session: Session) -> Vectors:
        """The vectors of `image`, which was read from `files`, and lives as long as `owner`."""
        if self.cache:
            return entry_vectors(self._classifier, image, self._cached(files, image, session))
        if owner not in self._kept:
            entry = unnamed(encode(self._classifier.feature_map, image, session))
            self._kept[owner] = entry_vectors(self._classifier, image, entry)
        return self._kept[owner]

    def _cached(self, files: ImageFiles, image: Image, session: Session) -> Entry:
        assert self.cache
        team, cache, key = session.ranks, self.cache, self._key(files, session)
        entry = cache.find(key, width := self._classifier.width)
        # A team computes together, so none of it may wait for a lock that another holds.
        with nullcontext() if entry or team.size > 1 else cache.locked(key):
            entry = entry or cache.find(key, width)
            if all(team.gather(entry is not None)):
                assert entry
                return entry
            # Later draws must not depend on whether the features were in the cache.
            with torch.random.fork_rng([session.device] if session.device.type == "cuda" else []):
                spool = encode(self._classifier.feature_map, image, session)
            if entry or self._key(files, session) != key:  # a file was changed while it was read
                return entry or unnamed(spool)
            return cache.add(key, spool)

    def _key(self, files: ImageFiles, session: Session) -> str:
        """A digest of all that an image's features depend on. Files count by their content."""

        def content(path: Path) -> list[str]:
            now = self._stamps[path] = stamp(path, self._stamps.get(path), path == files.foreground)
            # A large file is only sampled, so any write to it must count as a change.
            return [now.content, now.status if now.modified else ""]

        orientation = files.orientation or self._network.preprocessing.orientation
        read = replace(files.without_annotations(), line=0, name="", orientation=orientation)
        # Without the fields of annotations that earlier keys lack, so those keys stay valid.
        fields = {k: v for k, v in asdict(read).items() if k not in ("class_masks", "boxes")}
        facts = [self.identity, session.device.type, str(session.dtype), fields]
        return hashlib.sha256(json.dumps(facts, default=content).encode()).hexdigest()[:32]


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:  # it is an extra
        return None
