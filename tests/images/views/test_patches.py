"""Which patches an encoder gets."""

import numpy as np
import openslide
import pytest
from numpy.testing import assert_array_equal

from gigatrain.config.files import make_config
from gigatrain.config.resolve import resolve
from gigatrain.data.inputs import open_case
from gigatrain.images.views.masked import Masked, masked_like, under_mask
from gigatrain.images.views.patches import PatchRule, TissuePatches, on_patch_grid, touched_patches
from gigatrain.infer.finding import case_of
from tests.support.slides import InMemory, noise, sample

PIXELS = noise(3, 200, 330) // 2


def patches(mask, **rule):
    image = InMemory(PIXELS)
    return TissuePatches(image, Masked(image, mask, 1), PatchRule(32, **rule), 255)


def shown(pixels, kept):
    return np.where(kept.repeat(32, 0).repeat(32, 1)[:200, :330], pixels, 255)


def block():
    """Tissue that reaches the right edge, and one row of pixels into the fourth row of patches."""
    mask = np.zeros((200, 330), bool)
    mask[:97, 300:], mask[:96, 80:] = True, True
    return mask


@pytest.mark.parametrize("least_share", [0, 0.05])
def test_patches_with_enough_tissue_are_taken_whole_also_at_the_edge(least_share):
    kept = np.zeros((7, 11), bool)
    kept[:3, 2:], kept[3, 9:] = True, not least_share
    image = patches(block(), least_share=least_share)
    assert_array_equal(touched_patches(image, 32), kept)
    assert_array_equal(image[:], shown(PIXELS, kept))
    assert image._foreground_share == (image[0] != 255).mean()
    assert_array_equal(
        under_mask(image, lambda _: InMemory(PIXELS + 1))[:], shown(PIXELS + 1, kept)
    )
    assert_array_equal(masked_like(image, InMemory(PIXELS[:1]), 255)[:], shown(PIXELS[:1], kept))


def test_a_thread_of_tissue_keeps_its_patches():
    mask = np.zeros((200, 330), bool)
    mask[40] = True
    assert touched_patches(patches(mask), 32)[1].all()


def test_patches_are_chosen_again_after_a_flip():
    flipped = on_patch_grid(patches(block()), lambda image: image.flip(-1))
    kept = np.zeros((7, 11), bool)
    kept[:3, :8] = True
    assert_array_equal(flipped[:], shown(PIXELS[..., ::-1], kept))


def stained_pixels(path):
    """Yield the level-0 places whose channels differ by over 30, as OpenSlide reads them."""
    with openslide.OpenSlide(path) as slide:
        width, height = slide.dimensions
        for top in range(0, height, 1024):
            strip = slide.read_region((0, top), 0, (width, min(1024, height - top)))
            colours = [np.asarray(band) for band in strip.split()[:3]]
            spread = np.maximum.reduce(colours) - np.minimum.reduce(colours)
            yield np.argwhere(spread > 30) + np.array([top, 0])


@pytest.mark.parametrize(
    ("name", "most"),
    [
        pytest.param("aperio_j2k_ycbcr.svs", 60, marks=pytest.mark.slow),
        ("CMU-1-Small-Region.svs", 30),
    ],
)
def test_few_patches_hold_nearly_all_the_stain_of_a_real_slide(name, most, tmp_path):
    (opened,) = open_case(case_of(path := sample(f"wsi/{name}")), "auto")
    given = {"task": "classification", "data": {"table": "", "mpp": 1}, "output": ""}
    config = make_config(given, "test", tmp_path)
    summary = opened.summarize(config.data, [opened])
    reading = opened.measure(resolve(config, summary).data, [opened], summary, False)
    reading = reading.model_copy(update={"patches": reading.patch_rule(224)})
    kept = touched_patches(opened.scaled(reading).image, 224)
    side = 224 * np.array(opened.pyramid.grid(reading.spacing)[1])
    share = kept[*(np.concatenate(list(stained_pixels(path))) // side).astype(int).T].mean()
    print(f"{name}: {kept.sum()} of {kept.size} patches hold {share:.2%} of the stained pixels")
    assert kept.sum() <= most and share > 0.99
