"""The spool of an image's features, and the entries of the cache that it is written to."""

import os

import numpy as np

from gigatrain.features.cache import FeatureCache
from gigatrain.features.spool import Spool
from gigatrain.features.vectors import RawVectors


def filled(seed, extent=(5, 7, 6)):
    values = np.random.default_rng(seed).normal(size=(4, *extent)).astype(np.float32)
    spool = Spool(values.shape, values.dtype, None)
    for span in ((4, extent[-1]), (0, 4)):
        spool.write((*((0, n) for n in extent[:-1]), span), values[..., slice(*span)])
    return spool, values


def test_a_spool_keeps_the_foreground_in_row_order():
    spool, values = filled(0)
    mask = values[-1] > 0
    np.testing.assert_array_equal(
        np.concatenate([v for _, v in spool.pieces()]), values[:3, mask].T
    )
    box = slice(None), slice(1, 4), slice(2, 7), slice(3, 6)
    np.testing.assert_array_equal(spool[box], np.concatenate([values[:3] * mask, mask[None]])[box])


def test_an_entry_is_found_only_if_it_is_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("GIGATRAIN_CACHE", str(tmp_path))
    (spool, values), cache = filled(1), FeatureCache()
    cache.add("key", spool).file.close()
    assert_has_vectors(cache.find("key", 3), values)
    assert cache.find("key", 4) is None
    os.truncate(tmp_path / "features/key.f32", 12 * 5 + 8)
    assert cache.find("key", 3) is None


def test_features_are_usable_where_no_cache_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GIGATRAIN_CACHE", str(tmp_path / "file"))
    (spool, values), cache = filled(1), FeatureCache()
    with cache.locked("key"):
        assert_has_vectors(cache.add("key", spool), values)


def assert_has_vectors(entry, values):
    vectors = RawVectors("", *entry, 3, 3)
    np.testing.assert_array_equal(vectors[:, :, 0, 0], values[:3, values[-1] > 0])
