"""`data.patches`: a step takes a few random patches of an image, or a few of its cached vectors."""

from pathlib import Path

import numpy as np

from gigatrain.train.sampler import Draw
from tests.support.encoders import save_timm
from tests.support.pooled import step_of


def step_with(settings):
    Path("slides.csv").write_text("image,label\n0.tiff,a\n1.tiff,b\n")
    return step_of(f"data.augment=false {settings}")


def test_random_patches_are_foreground_patches_of_the_image(run):
    step = step_with("data.patches=5 model.patch=16")
    whole = step.study.sample(step.sampler.cases[0]).source.image
    grid = [(y, x) for y in range(0, 135, 16) for x in range(0, 245, 16)]
    known = {whole[:, y : y + 16, x : x + 16].tobytes(): (y, x) for y, x in grid}
    drawn = []
    for epoch in (1, 2, 3, 1):
        pixels = step.sampler.batch(epoch, (Draw(0, 0),)).samples[0].source.image[:]
        patches = np.split(pixels, 5, axis=1)
        assert pixels.shape == (3, 80, 16) and all(patch.min() < 255 for patch in patches)
        drawn.append({known[patch.tobytes()] for patch in patches})
    assert drawn[0] == drawn[3] != drawn[1] and len(drawn[0]) == 5
    everything = step_with("data.patches=999").sampler.batch(1, (Draw(0, 0),))
    assert everything.samples[0].source.image.shape == whole.shape


def test_random_patches_of_a_frozen_backbone_come_from_the_cache(run, monkeypatch):
    save_timm(Path("encoder"))
    step, given = step_with("model=encoder model.tune=none data.patches=3"), []
    original = step.session.run

    def watched(function, images, **options):
        given.extend(images)
        return original(function, images, **options)

    monkeypatch.setattr(step.session, "run", watched)
    step.losses(batch := step.sampler.batch(1, (Draw(0, 0),)))
    step.validate(step.study.whole(batch.cases[0]))
    some, every = given[-2:]
    assert some.count == 3 < every.count
    assert {v.tobytes() for v in some[:, :, 0].T} < {v.tobytes() for v in every[:, :, 0].T}
    calls = step.calls(batch, training=True)
    assert [call.cached for call in calls] == [True, False] and calls[1].images[0].count == 3
