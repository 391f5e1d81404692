"""The examples of docs/how-to/frameworks.md, in tiles, give what plain PyTorch does.

ranks_worker.py runs the one for DistributedDataParallel.
"""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.exact import picture
from tests.support.frameworks import (
    LIGHTNING,
    MONAI,
    assert_trains_as_plain,
    run_in_tiles,
)
from tests.support.real_size import assert_streams


@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_trains_as_plain(LIGHTNING, tmp_path, 2)


@pytest.mark.parametrize("name", ["DiceCE", "Dice", "Focal", "DiceFocal", "Tversky"])
def test_monai_losses(name):
    code = MONAI.replace("DiceCE", name)
    code = code.replace("softmax", "use_softmax") if name == "Focal" else code
    model, volume = nn.Conv3d(2, 3, 3, padding=1).double(), picture(1, 2, 13, 15, 17, grad=False)
    labels = torch.randint(3, (1, 1, 13, 15, 17))
    names = run_in_tiles(code, model=model, volume=volume, labels=labels)
    plain = names["WithLoss"](copy.deepcopy(model))
    (wanted := plain(volume, labels)).backward()
    assert type(plain.loss).__name__ == f"{name}Loss"
    assert_close((names["loss"], model.weight.grad), (wanted, plain.net.weight.grad))
    plain.forward = lambda x: plain.loss(plain.net(x), (x[:, :1] > 0).long())
    assert_streams(plain, 2, 1500, 1500, 1500)
