"""NumPy arrays in .pt files, as TRIDENT writes them."""

import numpy as np
import pytest
import torch

from gigatrain.errors import Error
from gigatrain.features.files import open_features

VALUES = np.random.default_rng(0).random((9, 4), "f4")


@pytest.mark.parametrize("values", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">f2")])
@pytest.mark.parametrize("zipped", [True, False])
def test_an_array_is_read_as_saved(tmp_path, values, zipped):
    torch.save(values, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    with open_features(tmp_path / "a.pt").vectors.rows() as rows:
        assert (rows[2:7] == values[2:7]).all()


def test_an_empty_array_is_called_empty(tmp_path):
    torch.save(VALUES[:0], tmp_path / "a.pt")
    with pytest.raises(Error, match="has no vectors"):
        open_features(tmp_path / "a.pt")


def test_objects_are_refused_and_no_code_is_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    for content in (Touches(), np.array([Touches()]), np.array([1.0], object), {"a": VALUES}):
        torch.save(content, tmp_path / "a.pt")
        with pytest.raises(Error, match="is not a plain tensor"):
            open_features(tmp_path / "a.pt")
    assert not (tmp_path / "touched").exists()
