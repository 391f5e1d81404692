"""From stored values to a network's input."""

import numpy as np
import pytest
import tifffile
import torch
from numpy.testing import assert_allclose, assert_array_equal

import gigatrain
from gigatrain.images import intensity
from gigatrain.images.formats import read_pyramid
from gigatrain.images.intensity import Intensity, Jitter, Normalized, Tones, default_intensity
from gigatrain.images.storage.arrays import InMemory
from tests.support.slides import noise, sample, write_dicom, write_nifti

RULES = [Intensity("display"), Intensity("percentiles"), Intensity("zscore")]


def shown(path, rule):
    image = (pyramid := read_pyramid(path)).view(None)
    return Normalized(image, 0, 1, rule.measure(image, pyramid))[:]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.kind)
@pytest.mark.parametrize("function", [None, "LINEAR", "SIGMOID"])
def test_both_polarities_reach_the_network_alike(rule, function, tmp_path):
    values = noise(30, 40, dtype=np.uint16) % 4096

    def window(centre):
        tags = {"WindowCenter": centre, "WindowWidth": 2000, "VOILUTFunction": function}
        return {"BitsStored": 12} | (tags if function else {})

    two = write_dicom(tmp_path / "2", values, **window(1500))
    inverse = {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}
    centre = 4096 - 1500 - (function == "SIGMOID")
    one = write_dicom(tmp_path / "1", 4095 - values, **window(centre), **inverse)
    assert_allclose(shown(one, rule), shown(two, rule), atol=2e-4)
    assert np.corrcoef(shown(one, rule).ravel(), values.ravel())[0, 1] > 0.9
    assert_array_equal(gigatrain.open(one).normalized(0, 1)[:], shown(one, RULES[0]))


def test_a_tiff_in_which_zero_is_white(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise(9, 9), photometric="miniswhite")
    assert_allclose(
        gigatrain.open(tmp_path / "a.tif").normalized(0, 1)[0], 1 - noise(9, 9) / 255, atol=1e-6
    )


def test_statistics_are_those_of_the_whole_image(monkeypatch):
    values = np.random.default_rng(0).normal([[[1e4]], [[-3]]], 2, (2, 1200, 1100)).astype("f4")
    values[0, :5] = np.nan
    image, exact = InMemory(values), values.astype(float)
    tones = Intensity("zscore").measure(image, None)
    assert_allclose(tones.low, np.nanmean(exact, (1, 2)))
    assert_allclose(np.subtract(tones.high, tones.low), np.nanstd(exact, (1, 2)))
    assert not Normalized(image, 0, 1, tones)[0, :5].any()
    for size, tolerance in ((2**22, 1e-9), (2**16, 0.1)):
        monkeypatch.setattr(intensity, "_SAMPLE", size)
        tones = Intensity("percentiles", (5, 90)).measure(image, None)
        theirs = np.nanpercentile(exact, (5, 90), (1, 2))
        assert_allclose((tones.low, tones.high), theirs, atol=tolerance)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.kind)
def test_an_even_image_gives_no_nan(rule, tmp_path):
    assert not shown(write_nifti(tmp_path / "a.nii", np.full((5, 5, 5), 7, "f4")), rule).any()


def test_defaults_by_modality():
    expected = {
        "wsi/small.svs": "display",
        "xray/vlut_04.dcm": "display",
        "volume/ct_pcir_5slices": "window",
        "volume/anatomical.nii": "zscore",
        "wsi/blobs_v05.ome.zarr": "percentiles",
    }
    assert {
        name: default_intensity(read_pyramid(sample(name))).kind for name in expected
    } == expected
    path = sample("volume/ct_pcir_5slices")
    units = read_pyramid(path).view(None)[:]
    assert_allclose(
        shown(path, Intensity("window", (-100, 50))), (units.clip(-100, 50) + 100) / 150
    )


def test_a_volume_without_a_window_spans_zero_to_one():
    values = gigatrain.open(sample("volume/anatomical.nii")).normalized((0, 0, 0), 1)[:]
    assert (len(values), values.min(), values.max()) == (3, 0, 1)


@pytest.mark.parametrize("rule", [("window", None), ("window", (5, 1)), ("percentiles", (1, 101))])
def test_limits_that_cannot_be_meant(rule):
    with pytest.raises(gigatrain.Error, match="limits"):
        Intensity(*rule)


@pytest.mark.parametrize("shape", [(3, 9, 11), (1, 5, 9, 11)])
@pytest.mark.parametrize(
    "tones", [None, Tones((200,), (20,), curve=(0, 0.1, 0.7, 1)), Tones((99,), (130,), clip=False)]
)
@pytest.mark.parametrize("strength", [0, 0.3])
def test_the_device_gives_what_reading_gives(shape, tones, strength):
    jitter = Jitter.draw(np.random.default_rng(0), 3, *[strength] * 3)
    values = noise(*shape)
    image = Normalized(InMemory(values), (0.1, 0.2, 0.3), 0.5, tones, jitter)
    prepared = image.prepare(torch.from_numpy(values)[None], torch.float32)
    assert_allclose(prepared[0], image[:], atol=1e-5)
    plain = Normalized(InMemory(values), (0.1, 0.2, 0.3), 0.5, tones)[:]
    assert np.allclose(plain, image[:], atol=1e-5) == (not strength)


@pytest.mark.parametrize("strengths", 0.3 * np.eye(3))
def test_jitter_leaves_white_and_black(strengths):
    picture = InMemory(np.uint8([(255, 0, 200), (255, 0, 120), (255, 0, 180)])[:, None])
    jitter = Jitter.draw(np.random.default_rng(3), 3, *strengths)
    values = Normalized(picture, 0, 1, jitter=jitter)[:, 0]
    assert values[:, :2].tolist() == [[1, 0]] * 3
    assert 0.005 < np.abs(values[:, 2] - picture[:, 0, 2] / 255).max() < 0.3


def test_minmax_spans_each_channel_and_none_changes_nothing(tmp_path):
    values = np.float32([[[-4, 0, 12]], [[5, 6, 7]], [[1, np.nan, 3]]])
    np.save(path := tmp_path / "a.npy", values.repeat(2, 1).repeat(2, 2))
    scaled = shown(path, Intensity("minmax"))[:, 0, ::2]
    assert_allclose(scaled, [[0, 0.25, 1], [0, 0.5, 1], [0, 0, 1]])
    assert_array_equal(shown(path, Intensity("none"))[:2, 0, ::2], values[:2, 0])
