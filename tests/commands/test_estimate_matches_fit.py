"""`estimate-memory` gives the FLOPs and the tensor bytes that `fit` is counted to use."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from torch.utils.flop_counter import FlopCounterMode

from gigatrain.engine import tensors_in
from gigatrain.engine.backend.tracker import Tracker
from gigatrain.tasks.pooled import frozen
from gigatrain.train.trainer import Trainer
from tests.support.marks import slow
from tests.support.slides import noise

CONFIG = """task: classification
data: {table: pictures.csv, augment: false, val_fraction: 0}
train: {epochs: 1}
memory: {device: 1GB}
"""
CROPS = (
    "task=segmentation model.name=unet model.args.widths=[8,16] "
    "data.crop=128 data.crops=4 train.batch_size=4"
)
# In `tiny` without gradients, a third of a tile's bytes are an allowance for reading its pixels.
WIDE = """from torch import nn
def backbone(in_channels):
    first, last = nn.Conv2d(in_channels, 32, 3, padding=1), nn.Conv2d(32, 64, 1)
    return nn.Sequential(first, nn.ReLU(), nn.AvgPool2d(8), last)
"""
TILED = "memory.tile=192"
WHOLE_AND_TILED = pytest.mark.parametrize("tiles", ["", slow(TILED)])


def write_pictures(shape):
    lines = ["image,mask,label,patient"]
    for i in range(4):
        PIL.Image.fromarray(noise(*shape, 3, seed=i)).save(f"{i}.png")
        PIL.Image.fromarray(np.tri(*shape, dtype=np.uint8)).save(f"m{i}.png")
        lines.append(f"{i}.png,m{i}.png,{i // 2},p{i // 2}")
    Path("pictures.csv").write_text("\n".join(lines))


@pytest.fixture
def compared(run, monkeypatch):
    """Returns the estimate, and the FLOPs and peak bytes of each step of `fit`, by epoch."""
    Path("pictures.yaml").write_text(CONFIG)
    counts, accumulate, encode = {}, Trainer.accumulate, frozen.encode

    def counted(epoch, held, work):
        with FlopCounterMode(display=False) as counter, Tracker() as tracker:
            result = work()
        peak = tracker.peak + sum(tensor.nbytes for tensor in held)
        counts.setdefault(epoch, []).append((counter.get_total_flops(), peak))
        return result

    def encoding(function, *rest):
        return counted("features", function.__self__.parameters(), lambda: encode(function, *rest))

    def counting(trainer, epoch, *rest):
        module, state = trainer.step.module, trainer.updater.optimizer.state.values()
        held = [*module.parameters(), *module.buffers(), *tensors_in(list(state))]
        held += [p.grad for p in module.parameters() if p.grad is not None]
        return counted(epoch, held, lambda: accumulate(trainer, epoch, *rest))

    def compare(settings, shape=(384, 384)):
        write_pictures(shape)
        estimate = json.loads(run(f"estimate-memory pictures.yaml {settings} --json"))
        assert bool(estimate["sweeps"]) == ("tile" in settings or "samples" in settings)
        monkeypatch.setattr(Trainer, "accumulate", counting)
        monkeypatch.setattr(frozen, "encode", encoding)
        run(f"fit pictures.yaml {settings}")
        return estimate, {epoch: np.array(steps) for epoch, steps in counts.items()}

    return compare


def assert_matches(estimate, steps):
    """A sampled step's work is a matter of chance, so it is the mean that must match."""
    flops = estimate["step_flops"] / steps[:, 0].mean()
    memory = estimate["tensor_bytes"] / steps[:, 1].max()
    assert (flops, memory) == pytest.approx((1, 1), abs=0.15)


@pytest.mark.parametrize(
    "settings", [CROPS, slow(f"{CROPS} memory.tile=64")], ids=["whole", "tiled"]
)
def test_crops_in_batches(settings, compared):
    estimate, counts = compared(settings)
    assert estimate["batch"] == 4
    assert_matches(estimate, counts[1])


@WHOLE_AND_TILED
def test_a_bag(tiles, compared):
    estimate, counts = compared(f"model=tiny data.bag=patient {tiles}")
    assert len(counts[1]) == 2
    assert_matches(estimate, counts[1])


@WHOLE_AND_TILED
def test_a_frozen_backbone_in_the_first_epoch_and_later(tiles, compared, monkeypatch, tmp_path):
    monkeypatch.setenv("GIGATRAIN_CACHE", str(tmp_path / "empty"))
    Path("wide.py").write_text(WIDE)
    estimate, counts = compared(
        f"model.backbone=wide.py:backbone model.tune=none train.epochs=2 {tiles}"
    )
    first = np.stack([counts["features"], counts[1]])  # an image's features, and its first step
    assert_matches(estimate, np.stack([first[..., 0].sum(0), first[..., 1].max(0)], 1))
    assert estimate["cached_step_flops"] == pytest.approx(counts[2][:, 0].mean(), rel=0.15)
    assert estimate["cached_step_flops"] < estimate["step_flops"] / 2


def test_a_sampled_backward_pass(compared):
    """The cells are equal. Where large ones are drawn more often, the estimate is too low."""
    settings = "model=tiny train.backward_samples=2 train.epochs=2 memory.tile=256"
    estimate, counts = compared(settings, (512, 1024))
    assert estimate["sampled"] == [{"cells": 8, "drawn": 2}]
    assert_matches(estimate, np.concatenate([counts[1], counts[2]]))
