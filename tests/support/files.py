"""Small files of other kinds than slides."""

import nibabel
import numpy as np
import pydicom
from pydicom import uid

OBLIQUE = np.array([(0, -0.1, 2, 10), (-1, 0, 0.1, -20), (0.05, 1.5, 0, 5), (0, 0, 0, 1)])


def write_xray(path, values):
    data = pydicom.Dataset()
    data.SOPClassUID, data.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
    data.Modality = "MG"
    data.set_pixel_data(values.astype(np.uint16), "MONOCHROME2", 12)
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)


def write_volumes(folder, count=4, affine=OBLIQUE):
    """Bright and dark boxes in noise, with their masks, as volumes.csv."""
    lines = ["image,mask,label"]
    for i in range(count):
        mask = np.zeros((18 + i, 21, 14), np.uint8)
        mask[2 : 8 + i, 3:9, 2:8], mask[11:17, 11 + i : 19, 5:12] = 1, 2
        values = np.choose(mask, (0, 900, -900)) + np.random.default_rng(i).normal(
            0, 30, mask.shape
        )
        nibabel.save(nibabel.Nifti1Image(values.astype(np.int16), affine), folder / f"v{i}.nii.gz")
        nibabel.save(nibabel.Nifti1Image(mask, affine), folder / f"m{i}.nii.gz")
        lines.append(f"v{i}.nii.gz,m{i}.nii.gz,{i % 2}")
    (folder / "volumes.csv").write_text("\n".join(lines))
