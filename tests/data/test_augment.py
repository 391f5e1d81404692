"""Augmentation and crops move an image with its labels, and do not depend on tiles."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from gigatrain.config.files import load_config
from gigatrain.config.schema import Augment
from gigatrain.config.spec import DataSpec
from gigatrain.data import augment
from gigatrain.data.augment import Augmenter
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import Batch, Sample, ScaledImage
from gigatrain.engine.backend.transfer import Transfer
from gigatrain.engine.execute.view_backend import DeviceBackend
from gigatrain.images.intensity import Tones
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.degraded import Blurred, Perturbed
from tests.support.segmentation import (
    assert_tiles_change_nothing,
    configure,
    images_of,
    step_of,
    tensors,
)
from tests.support.slides import noise
from tests.support.studies import spec_of


@pytest.mark.parametrize("extent", [(60, 80), (12, 40, 50)])
def test_masks_and_targets_move_with_their_image(extent):
    labels = (np.indices(extent)[-2:] // 20 * np.reshape([1, 3], (2, *[1] * len(extent)))).sum(0)
    labels = InMemory(labels[None].astype(np.uint8))
    picture = ScaledImage(InMemory(labels[:].astype(np.float32)), Tones((0,), (20,)), 0)
    settings = Augment(flip=True, turn=True, rotate=20, scale=0.2)
    crop = (30,) * len(extent)
    data = DataSpec(table="t.csv", crop=crop, crops=1, crop_foreground=0, augment=settings)
    augment = Augmenter(data, Preprocessing.model_construct(rank=len(extent)))
    seen = set()
    for seed in (0, 0, 1, 2, 3):
        moved = augment(Sample(picture, labels, picture), np.random.default_rng(seed))
        image, mask = moved.source.image[:], moved.labels[:]
        assert image.shape[1:] == crop and np.array_equal(image, moved.target.image[:])
        assert np.isclose(image, mask, atol=1e-3)[mask != 255].mean() > 0.8
        seen.add(image.tobytes())
    assert len(seen) == 4


def test_volumes_are_not_mirrored_by_default():
    for kind, mirrored in (("ct", False), ("volume", False), ("xray", False), ("slide", True)):
        data = spec_of("task=classification", kind, 3).data
        augment = Augmenter(data, Preprocessing.model_construct(kind=kind, rank=3))
        turns = [augment._draw_turn(np.random.default_rng(seed), 3) for seed in range(9)]
        assert any(any(flips) for _, flips in turns) == mirrored


def crops_of(sample, crop):
    spec = spec_of(f"task=segmentation data.augment=false data.crop={crop}")
    augment = Augmenter(spec.data, Preprocessing.model_construct(rank=2))
    return [augment(sample, np.random.default_rng(seed)) for seed in range(60)]


def test_a_crop_shrinks_to_a_smaller_image_unless_labels_mark_the_padding():
    values = 1 + noise(1, 6, 20) % 200
    picture = ScaledImage(InMemory(values), Tones((0,), (255,)), 0)
    assert {crop.source.image.shape for crop in crops_of(Sample(picture), 10)} == {(1, 6, 10)}
    for crop in crops_of(Sample(picture, InMemory(values % 2)), 10):
        image, labels = crop.source.image[:], crop.labels[:]
        assert labels.shape == (1, 10, 10) and (image > 0).sum() == 6 * 10
        assert np.array_equal(labels, np.where(image > 0, image % 2, 255))


def test_a_crop_is_the_images_own_pixels_and_can_lie_anywhere():
    values = np.arange(25, dtype=np.uint8).reshape(1, 5, 5)
    corners = set()
    for crop in crops_of(Sample(ScaledImage(InMemory(values), Tones((0,), (255,)), 0)), 3):
        y, x = divmod(int(crop.source.image[0, 0, 0]), 5)
        assert np.array_equal(crop.source.image[:], values[:, y : y + 3, x : x + 3])
        corners.add((y, x))
    assert len(corners) == 9


@pytest.mark.parametrize("name", ["noise", "blur", "brightness", "contrast", "low_resolution"])
def test_augmentations_are_exact(run, monkeypatch, name):
    monkeypatch.setattr(augment, "_DEGRADED", 1)
    config = configure(data=f"augment: {{{name}: 0.8, rotate: 0, scale: 0, gamma: 0}}")
    step = step_of(config)
    batch = step.study.whole(step.study.dataset.cases[0])
    sample = step.sampler.augmenter(batch.samples[0], np.random.default_rng(0))
    images, plain = images_of(step, Batch(batch.cases, (sample,))), images_of(step, batch)
    assert 0.01 < (images[0][:] - plain[0][:]).std() + abs((images[0][:] - plain[0][:]).mean()) < 1
    assert np.array_equal(images[1][:], plain[1][:])
    assert_tiles_change_nothing(step.module, images)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_noise_and_blur_have_their_deviation_on_host_and_device(dtype):
    from scipy import ndimage

    source = InMemory((noise(2, 20, 40, 50) // 2 + 64).astype(dtype))
    blurred, noisy = Blurred(source, (0, 1.2, 0.6)), Perturbed(source, [1, 1], [0, 0], [5, 10], 7)
    wanted = ndimage.gaussian_filter(source[:] * 1.0, (0, 0, 1.2, 0.6), mode="nearest", truncate=3)
    assert abs(blurred[:] - wanted).max() <= 0.501
    added = noisy[:] * 1.0 - source[:]
    assert added.std((1, 2, 3)) == pytest.approx([5, 10], rel=0.02) and abs(added.mean()) < 0.1
    for axis in range(4):
        assert abs(np.corrcoef(added.ravel(), np.roll(added, 1, axis).ravel())[0, 1]) < 0.02
    for view in (blurred, noisy):
        have = view._need(region := ((2, 9), (0, 17), (30, 50)))
        values, device = (
            torch.from_numpy(source._read(have)),
            DeviceBackend(Transfer(torch.device("cpu"))),
        )
        assert np.array_equal(
            view._compute(values, have, region, device), view[:][:, 2:9, :17, 30:]
        )


def test_crops_come_in_batches_that_are_exact(run):
    config = configure(
        "args: {widths: [4, 4]}, norm: batch", "crop: [24, 16, 16], crops: 3", "batch_size: 4"
    )
    step = step_of(config)
    sampler = step.sampler
    batches = [draws for one in sampler.steps(1, 0) for draws in one]
    assert list(map(len, batches)) == [4, 4, 1] and len({d for b in batches for d in b}) == 9
    images = images_of(step, batch := sampler.batch(1, batches[0]))
    x, labels = tensors(images)
    assert x.shape == labels.shape == (4, 1, 24, 16, 16) and (labels == 255).any()
    for k, sample in enumerate(batch.samples):
        own = images_of(step, Batch(batch.cases[k : k + 1], (sample,)))
        assert np.array_equal(x[k], own[0][:]) and np.array_equal(labels[k], own[1][:])
    assert_tiles_change_nothing(step.module, images)


@pytest.mark.parametrize("share", [0, 1])
def test_crops_of_a_partly_annotated_slide_hold_labels(run, share):
    def box(name, x, y):
        ring = [[x, y], [x + 6, y], [x + 6, y + 6], [x, y + 6], [x, y]]
        shape = {"type": "Polygon", "coordinates": [ring]}
        return {
            "type": "Feature",
            "geometry": shape,
            "properties": {"classification": {"name": name}},
        }

    Path("a.geojson").write_text(json.dumps([box("tumour", 40, 30), box("background", 200, 120)]))
    Path("one.csv").write_text("image,mask\n0.tiff,a.geojson\n")
    Path("seg.yaml").write_text(
        "task: segmentation\ndata: {table: one.csv, outside: ignore, background: keep, "
        f"crop: [16, 24], crops: 28, crop_foreground: {share}}}\n"
    )
    sampler = step_of(load_config(Path("seg.yaml"))).sampler
    samples = [s for (draws,) in sampler.steps(1, 0) for s in sampler.batch(1, draws).samples]
    held = [tuple(np.unique(sample.labels[:])) for sample in samples]
    assert len(held) == 28 and set(held) == ({(1, 255)} if share else {(0, 255), (1, 255)})
    assert {sample.labels.shape for sample in samples} == {(1, 16, 24)}
