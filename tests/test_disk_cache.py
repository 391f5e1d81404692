"""The disk cache keeps its limit across processes, and shows only complete entries."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gigatrain.disk_cache import DiskCache, NoRoom, cache_settings, user_cache
from gigatrain.features.cache import FeatureCache
from gigatrain.features.spool import Spool
from gigatrain.features.vectors import RawVectors

both_policies = pytest.mark.parametrize("required", [False, True])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def scans(monkeypatch):
    """The caches that listed their folder, in order."""
    caches, scan = [], DiskCache._scan
    monkeypatch.setattr(DiskCache, "_scan", lambda cache: caches.append(cache) or scan(cache))
    return caches


def keys(folder):
    return "".join(sorted(path.stem for path in folder.glob("*.bin")))


def add(cache, key, size=10):
    """Store an entry, and return the keys that the cache then holds."""
    with cache.store(key, size, lambda file: file.write(key.encode() * size)) as file:
        assert file.read() == key.encode() * size
    return keys(cache.folder)


def add_old(folder, names):
    for age, key in enumerate(names):
        add(DiskCache(folder, 1000, ".bin", False), key)
        os.utime(folder / f"{key}.bin", (age, age))


def test_the_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("GIGATRAIN_CACHE")
    monkeypatch.delenv("GIGATRAIN_CACHE_SIZE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_settings("decoded") == (tmp_path / ".cache/gigatrain/decoded", 20 * 2**30)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("GIGATRAIN_CACHE", str(tmp_path / "chosen"))
    monkeypatch.setenv("GIGATRAIN_CACHE_SIZE", "2kB")
    assert cache_settings("decoded") == (tmp_path / "chosen/decoded", 2000)
    assert user_cache() == tmp_path / "xdg/gigatrain"


def test_runs_share_the_limit_and_list_the_folder_once_each(folder, scans):
    add_old(folder, "abc")
    scans.clear()
    first, second = (DiskCache(folder, 40, ".bin", required=False) for _ in range(2))
    assert add(first, "d") == "abcd"
    assert add(second, "e") == "bcde"
    first.open("b").close()
    assert add(first, "f") == "bdef"
    with pytest.raises(NoRoom, match="has reached its limit"):
        add(second, "g")
    assert keys(folder) == "bdef" and scans == [first, second]
    shutil.rmtree(folder)
    assert add(second, "g") == "g"


def test_nothing_is_evicted_for_an_entry_that_cannot_fit(folder):
    add_old(folder, "ab")
    with pytest.raises(NoRoom):
        add(DiskCache(folder, 40, ".bin", required=False), "c", 41)
    assert keys(folder) == "ab"


def test_required_entries_evict_the_least_recently_used_and_may_exceed_the_limit(folder, scans):
    add_old(folder, "abc")
    scans.clear()
    cache = DiskCache(folder, 30, ".bin", required=True)
    assert add(cache, "d") == "bcd"
    cache.open("b").close()
    assert add(cache, "e") == "bde" and scans == [cache]
    assert add(cache, "f", 100) == "f"
    assert add(cache, "g") == "g"


@pytest.mark.parametrize(("required", "cause"), [(False, "full disk"), (True, "only 5 .* free")])
def test_a_full_disk(folder, monkeypatch, required, cause):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5))
    with pytest.raises(NoRoom, match=cause):
        add(DiskCache(folder, 40, ".bin", required), "a")


@both_policies
def test_an_open_entry_survives_eviction_and_abandoned_files_go(folder, required):
    add_old(folder, "a")
    cache = DiskCache(folder, 15, ".bin", required)
    with DiskCache(folder, 15, ".bin", required).open("a") as file:
        (folder / "killed.part").write_bytes(bytes(15))
        (folder / "killed.lock").touch()
        for path in folder.iterdir():
            os.utime(path, (0, 0))
        with cache.locked("b"):
            add(cache, "b")
        assert file.read() == b"a" * 10
    assert sorted(path.name for path in folder.iterdir()) == ["b.bin", "lock", "total"]
    assert folder.stat().st_mode & 0o777 == 0o700


def test_an_unfinished_entry_is_invisible_but_counts_until_it_fails(folder):
    writer, other = (DiskCache(folder, 15, ".bin", required=False) for _ in range(2))

    def write(file):
        assert other.open("a") is None
        with pytest.raises(NoRoom):
            add(other, "b")
        raise ValueError("damaged")

    with pytest.raises(ValueError, match="damaged"):
        writer.store("a", 10, write)
    assert not list(folder.glob("a*"))
    assert add(other, "b") == "b"


@both_policies
def test_the_folder_may_be_deleted_during_a_write(folder, required):
    def write(file):
        shutil.rmtree(folder)
        file.write(b"abc")

    with DiskCache(folder, 15, ".bin", required).store("a", 3, write) as file:
        assert file.read() == b"abc"


@pytest.fixture
def features():
    """A spool, and its foreground vectors."""
    values = np.random.default_rng(0).normal(size=(4, 5, 7)).astype(np.float32)
    spool = Spool(values.shape, values.dtype, None)
    spool.write(((0, 5), (0, 7)), values)
    return spool, values[:3, values[-1] > 0]


def test_features_are_found_unless_they_are_cut(tmp_path, monkeypatch, features):
    monkeypatch.setenv("GIGATRAIN_CACHE", str(tmp_path))
    (spool, vectors), cache = features, FeatureCache()
    for entry in cache.add("a", spool), cache.find("a", 3):
        np.testing.assert_array_equal(RawVectors("a", *entry, 3, 2)[:, :, 0], vectors)
    os.truncate(cache.folder / "a.f32", 12 * 5 + 8)
    assert cache.find("a", 3) is None


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("GIGATRAIN_CACHE", "file", "cannot be written"), ("GIGATRAIN_CACHE_SIZE", "9B", "limit")],
)
def test_features_without_room_are_returned_with_one_warning(
    tmp_path, monkeypatch, caplog, features, name, value, cause
):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    monkeypatch.setenv("GIGATRAIN_CACHE", "folder")
    monkeypatch.setenv(name, value)
    (spool, vectors), cache = features, FeatureCache()
    for key in "ab":
        with cache.locked(key):
            bag = RawVectors(key, *cache.add(key, spool), 3, 2)
        np.testing.assert_array_equal(bag[:, :, 0], vectors)
        assert cache.find(key, 3) is None
    assert len(caplog.messages) == 1 and cause in caplog.text
