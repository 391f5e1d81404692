"""The examples of docs/how-to/frameworks.md, and their comparison with plain training."""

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
from tests.support.slides import noise

PAGE = Path(__file__).parents[2] / "docs/how-to/frameworks.md"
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
