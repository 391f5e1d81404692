"""The examples of docs/frameworks.md, in tiles, give what plain PyTorch does.

ranks_worker.py runs the one for DistributedDataParallel.
"""

import copy
import re
from functools import partial
from pathlib import Path

import PIL.Image
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gigatrain
from tests.support.exact import picture
from tests.support.real_size import assert_streams
from tests.support.slides import noise

PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"
LIGHTNING, DDP, MONAI = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def run_in_tiles(code, **names):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gigatrain, "stream", partial(gigatrain.stream, tile=12))
        exec(code, names)
    return names


def assert_trains_as_plain(code, folder, per_step):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    cases = [(str(folder / f"{n}.png"), n % 2) for n in range(2 * per_step)]
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for n, (path, label) in enumerate(cases):
        PIL.Image.fromarray(noise(30 + n, 40, 3, seed=n)).save(path)
        x = torch.from_numpy(gigatrain.open(path).normalized(0.5, 0.25)[:])[None]
        (nn.functional.cross_entropy(plain(x), torch.tensor([label])) / per_step).backward()
        if (n + 1) % per_step == 0:
            optimizer.step()
            optimizer.zero_grad()
    run_in_tiles(code, model=model, cases=cases)
    assert_close(model.cpu().state_dict(), plain.state_dict())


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
