"""A case with several images, and an image with several files."""

from pathlib import Path

import pytest

from gigatrain.data.cases import Case, ImageFiles


def test_code_for_one_image_does_not_ignore_others():
    files = ImageFiles((Path("t1.nii"), Path("t2.nii")))
    case = Case(0, (files, ImageFiles((Path("b.nii"),))))
    assert case.name == "t1.nii, t2.nii, b.nii"
    assert files.by_role() == [("image", path) for path in files.paths]
    with pytest.raises(ValueError, match="too many"):
        _ = case.only_image
