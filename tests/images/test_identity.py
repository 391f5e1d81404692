"""Stamps and digests follow an image's content, in whichever files it is."""

import os
import shutil

import nibabel
import nrrd
import numpy as np
import PIL.Image
import pydicom
import pytest
import tifffile
import zarr

import gigatrain
from gigatrain.images import identity
from gigatrain.images.identity import pixel_digest, stamp

VALUES = np.arange(1, 121, dtype=np.uint8).reshape(4, 5, 6)


def slices(folder):
    for number, plane in enumerate(VALUES):
        PIL.Image.fromarray(plane).save(folder / f"{number}.bmp")
    return ".", "2.bmp"


def detached_nrrd(folder):
    nrrd.write(str(folder / "a.nhdr"), VALUES, {"encoding": "raw"})
    return "a.nhdr", "a.raw"


def metaimage(folder):
    (folder / "a.mhd").write_bytes(b"NDims = 3\r\nElementDataFile = my data.raw\r\n")
    VALUES.tofile(folder / "my data.raw")
    return "a.mhd", "my data.raw"


def nifti_pair(folder):
    nibabel.save(nibabel.Nifti1Pair(VALUES, np.eye(4)), folder / "a.hdr")
    return "a.hdr", "a.img"


def mirax(folder):
    (folder / "a").mkdir()
    (folder / "a.mrxs").write_bytes(b"preview")
    VALUES.tofile(folder / "a/Data0000.dat")
    return "a.mrxs", "a/Data0000.dat"


def chunks(folder):
    zarr.create_array(folder / "a.zarr", data=VALUES, chunks=(2, 5, 6))
    return "a.zarr", "a.zarr/c/1/0/0"


def dicom_slide(folder):
    for name in "ab":
        data = pydicom.Dataset()
        data.SOPClassUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage
        data.SeriesInstanceUID = "1.2.3"
        data.set_pixel_data(VALUES[0], "MONOCHROME2", 8)
        data.save_as(folder / f"{name}.dcm", enforce_file_format=True)
    return "a.dcm", "b.dcm"


def flip(file, at=-1):
    """One bit, with the file's times kept."""
    status, data = file.stat(), bytearray(file.read_bytes())
    data[at] ^= 1
    file.with_name("new").write_bytes(data)
    file.with_name("new").replace(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "make", [slices, detached_nrrd, metaimage, nifti_pair, mirax, chunks, dicom_slide]
)
def test_a_copy_is_the_same_image_and_a_changed_part_is_not(make, tmp_path):
    (first := tmp_path / "first").mkdir()
    name, part = make(first)
    second = shutil.copytree(first, tmp_path / "second", copy_function=shutil.copy)
    (second / "notes.txt").write_text("no part of it")
    before = stamp(second / name)
    assert before.content
    assert stamp(first / name).compare(before) == "same"
    flip(second / part)
    assert stamp(second / name, before).compare(before) == "changed"


def test_a_sampled_image_with_a_new_time_is_never_called_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_STAMPED_WHOLE", 2**18)
    np.save(file := tmp_path / "a.npy", np.zeros(2**20, np.uint8))
    before, exact = stamp(file), stamp(file, exact=True)
    flip(file, 5000)  # between two sampled blocks
    os.utime(file, (1, 1))
    assert stamp(file, before).compare(before) == "unsure"
    assert stamp(file, exact=True).compare(exact) == "changed"


def digest(path, values):
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        tifffile.imwrite(path, values, tile=(64, 64))
    return pixel_digest(gigatrain.open(path), path)


def test_a_small_image_is_known_by_all_its_pixels(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (40, 50), np.uint8)
    first = digest(tmp_path / "a.tif", values)
    assert first == digest(tmp_path / "b.npy", values.astype(np.float32))
    assert first == digest(tmp_path / "c.tif", np.dstack([values] * 3))
    values[3, 4] ^= 1
    assert digest(tmp_path / "d.tif", values) not in (first, "")
    assert digest(tmp_path / "e.tif", np.full((40, 50, 3), (240, 200, 220), np.uint8)) == ""


def test_a_large_image_is_known_by_its_tissue_and_not_by_its_glass(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_HASHED_WHOLE", 2**10)

    def slide(seed, box):
        values = np.full((1024, 1024), 255, np.uint8)
        values[box] = np.random.default_rng(seed).integers(0, 256, values[box].shape)
        return values

    biopsy, speck = np.s_[180:200, 600:900], np.s_[:8, :8]  # no window reaches the speck
    first = digest(tmp_path / "a.tif", slide(0, biopsy))
    assert first == digest(tmp_path / "b.npy", slide(0, biopsy))
    assert first != digest(tmp_path / "c.tif", slide(1, biopsy))
    first = digest(tmp_path / "d.tif", slide(0, speck))
    assert first == digest(tmp_path / "e.tif", slide(0, speck))
    assert first != digest(tmp_path / "f.tif", slide(1, speck))
