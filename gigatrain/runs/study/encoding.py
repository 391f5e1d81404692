"""The two halves of a classifier as modules of their own, and running the first into a spool."""

import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.engine.execute.progress import OnTile
from gigatrain.engine.runner import Runner
from gigatrain.features.spool import Spool
from gigatrain.images.image import Image
from gigatrain.models.classifier import Classifier


class FeatureMap(nn.Module):
    """The backbone's map in float32, with the foreground mask as its last channel."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Tensor:
        features, mask = self.classifier.features(x)
        return torch.cat([features.float(), mask.float()], 1)


def without_backbone(classifier: Classifier) -> Classifier:
    """A classifier that takes a bag of features, and shares all its other weights."""
    rest = copy.copy(classifier)
    rest._modules = dict(classifier._modules)
    rest.backbone, rest.foreground = nn.Identity(), None
    return rest


@torch.no_grad()
def encode(
    runner: Runner, image: Image, on_tile: OnTile | None, mask: np.ndarray | None = None
) -> Spool:
    """The runner's module is a `FeatureMap`, or with `mask`, one that gives the features alone."""
    opener = partial(Spool, folder=runner.ledger.limits.scratch, mask=mask)
    result = runner.run([image], on_tile=on_tile, sink=opener)
    if isinstance(result, Spool):
        return result
    values = result[0].cpu().float().numpy()  # the image fitted whole
    spool = opener(values.shape, values.dtype)
    spool.write(tuple((0, size) for size in values.shape[1:]), values)
    return spool
