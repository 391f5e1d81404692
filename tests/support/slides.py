"""Images for tests: the public samples, and small generated ones."""

import os
from pathlib import Path

import numpy as np
import pytest
import tifffile

from gigatrain.images.image import Image
from gigatrain.images.regions import slices

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples"


def sample(name):
    path = SAMPLES / name
    if not path.exists():
        outcome = pytest.fail if os.environ.get("GIGATRAIN_NEED_SAMPLES") else pytest.skip
        outcome(f"the public sample {name} is not in ../shared/samples")
    return path


class InMemory(Image):
    def __init__(self, values):
        super().__init__("array", values.shape, values.dtype, None)
        self.values, self.reads = values, []

    def _read(self, region):
        self.reads.append(region)
        return self.values[slices(region, [0] * len(region))].copy()


def write_slide(path, picture, mpp=0.5, factors=(1,), **options):
    """Write a tiled TIFF from an array (H, W) or (H, W, 3), with averaged levels."""
    with tifffile.TiffWriter(path) as writer:
        for factor in factors:
            h, w = (size // factor for size in picture.shape[:2])
            blocks = picture[: h * factor, : w * factor].reshape(
                h, factor, w, factor, *picture.shape[2:]
            )
            resolution = (
                {"resolution": (1e4 / mpp / factor,) * 2, "resolutionunit": 3} if mpp else {}
            )
            writer.write(
                blocks.mean((1, 3)).round().astype(picture.dtype),
                subfiletype=int(factor > 1),
                **{"tile": (64, 64), "metadata": None} | resolution | options,
            )
    return path


def noise(*shape, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)


def write_nifti(path, values, affine=None):
    import nibabel

    nibabel.save(nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine), path)
    return path


def item(**tags):
    """A DICOM sequence of one item."""
    import pydicom

    (dataset := pydicom.Dataset()).update(tags)
    return [dataset]


def write_dicom(path, values, syntax=None, encode=None, **tags):
    """Write a grey picture (H, W) or several frames. `encode` compresses a frame for `syntax`."""
    import pydicom

    header = pydicom.Dataset()
    header.file_meta = pydicom.dataset.FileMetaDataset()
    header.file_meta.TransferSyntaxUID = syntax or pydicom.uid.ExplicitVRLittleEndian
    samples, bits = tags.get("SamplesPerPixel", 1), 8 * values.itemsize
    frames = values.reshape(-1, *values.shape[-3 if samples > 1 else -2 :])
    usual = {
        "SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage,
        "SOPInstanceUID": pydicom.uid.generate_uid(),
        "SeriesInstanceUID": "1.2.3",
        "NumberOfFrames": len(frames),
        "Rows": frames.shape[1],
        "Columns": frames.shape[2],
        "SamplesPerPixel": 1,
        "PlanarConfiguration": 0,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": bits,
        "BitsStored": bits,
        "PixelRepresentation": int(values.dtype.kind == "i"),
    }
    header.update(usual | tags)
    header.HighBit = header.BitsStored - 1
    packed = encode and pydicom.encaps.encapsulate([bytes(encode(frame)) for frame in frames])
    header.add_new("PixelData", "OB" if packed else "OW", packed or values.tobytes())
    header.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, values, heights=None, **tags):
    """Write axial slices, named and numbered in the reverse order of their positions."""
    folder.mkdir(exist_ok=True)
    for k, plane in enumerate(values):
        place = {
            "ImagePositionPatient": [0, 0, heights[k] if heights else 2 * k],
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": [0.5, 0.75],
            "InstanceNumber": len(values) - k,
        }
        write_dicom(folder / f"{len(values) - k}.dcm", plane, **place | tags)
    return folder
