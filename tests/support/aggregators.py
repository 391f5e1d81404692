"""An aggregator through a patch encoder, beside the same bag written out by hand."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import gigatrain
from gigatrain.data.samples import ScaledImage
from gigatrain.engine import Limits, Session, oracle
from gigatrain.images.intensity import Tones
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.masked import Masked
from gigatrain.models.aggregator import Aggregated
from gigatrain.models.classifier import Foreground
from gigatrain.tasks.pooled.aggregating import Aggregation, Member
from tests.support.exact import liven
from tests.support.patchwise import SIZE, WIDTH, encoder

PLACED = f"{__name__}:Placed"
COVARIATES = torch.tensor([[0.3, 1]], dtype=torch.float64)


class Placed(nn.Module):
    """PyTorch's own transformer layer, on vectors to which their coordinates are added."""

    def __init__(self, in_features):
        super().__init__()
        self.place = nn.Linear(2, in_features)
        self.layer = nn.TransformerEncoderLayer(in_features, 2, 8, 0, batch_first=True)

    def forward(self, vectors, coords):
        return self.layer((vectors + self.place(coords / 50))[None])[0, :, :5].mean(0)


def network(pooling):
    backbone = gigatrain.Patchwise(encoder("vit"), SIZE)
    foreground = Foreground([1.0] * 3, SIZE)
    model = liven(Aggregated(backbone, pooling, foreground, True, WIDTH, 2, covariates=2))
    model.stride = SIZE
    model.standardize.mean += 0.2
    return model


def slide(rows, columns, seed):
    """A member with tissue in some patches. One of those is white without being skipped."""
    random = np.random.default_rng(seed)
    pixels = random.integers(250, size=(3, rows * SIZE, columns * SIZE), dtype=np.uint8)
    tissue = random.random((rows, columns)) < 0.4
    tissue[0, 0], pixels[:, :SIZE, :SIZE] = True, 255
    source = ScaledImage(Masked(InMemory(pixels), tissue, 1), Tones((0,), (255,)), 0)
    return Member(source.normalized(0, 1), source)


def by_hand(model, members):
    """The logits of a bag: cut the patches, drop the white ones, encode, and aggregate."""
    patches, coords = [], []
    for member in members:
        pixels = torch.from_numpy(member.source.image[:, :, :]).double() / 255
        for y in range(0, pixels.shape[1], SIZE):
            for x in range(0, pixels.shape[2], SIZE):
                if (patch := pixels[:, y : y + SIZE, x : x + SIZE]).min() < 1:
                    patches.append(patch)
                    coords.append((x, y))
    vectors = model.backbone.encoder(torch.stack(patches)) - 0.2
    pooled = model.aggregator.module(vectors, torch.tensor(coords).double())
    pooled = pooled[0] if isinstance(pooled, tuple) else pooled
    return model.head(pooled[None]) + F.linear(10 * COVARIATES, model.covariates)


def session_of(model, tile=None, memory=None, ranks=None):
    session = Session(Limits.parse(memory, None, None, tile), torch.device("cpu"), ranks=ranks)
    session.load(model)
    return session


def error_of(model, cases, session, samples=None):
    """The largest relative error of the logits and the gradients, against `by_hand`."""

    def ours(_):
        pooled = Aggregation(model).pooled(cases, session, samples)
        return model.logits(pooled, COVARIATES.expand(len(cases), -1))

    steps = [
        oracle.step(function, model, (torch.zeros(1),))
        for function in (ours, lambda _: torch.cat([by_hand(model, case) for case in cases]))
    ]
    differences = [d for d in oracle.differences(*steps) if d.kind != "buffers"]
    assert sum(d.negligible for d in differences) < 0.1 * len(differences)
    return max(d.error for d in differences)
