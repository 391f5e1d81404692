"""Cases that go through a pooled network together."""

from pathlib import Path

import h5py
import numpy as np
import PIL.Image
import pytest
import torch

from gigatrain.errors import Error
from tests.support.pooled import step_of


@pytest.fixture
def cases(tmp_path, monkeypatch):
    """Eight cases, as feature files of unequal length and as pictures of one size."""
    monkeypatch.chdir(tmp_path)
    lines, random = ["image,vectors,label,time,event,split"], np.random.default_rng(0)
    for n in range(8):
        with h5py.File(f"{n}.h5", "w") as file:
            file["features"] = random.normal(size=(3 + 2 * n, 8)).astype("f4")
        PIL.Image.fromarray(random.integers(0, 255, (64, 64, 3), "u1")).save(f"{n}.png")
        split = "train" if n < 6 else "val"
        lines.append(f"{n}.png,{n}.h5,{'ab'[n % 2]},{1 + n // 2},{int(n != 2)},{split}")
    Path("cases.csv").write_text("\n".join(lines) + "\n")
    Path("run.yaml").write_text("task: classification\ndata: {table: cases.csv, augment: false}\n")


def losses_and_gradients(step, groups):
    step.set_mode(training=True)
    parameters = [p for p in step.network.module.parameters() if p.requires_grad]
    losses = torch.cat([step.losses(step.study.whole(*group), None) for group in groups])
    gradients = torch.autograd.grad(losses.sum(), parameters)
    return losses.detach(), torch.cat([gradient.flatten() for gradient in gradients])


PIXELS = "model.pretrained=false model.batchnorm=frozen"


@pytest.mark.parametrize(
    "settings",
    [
        *(f"data.features=vectors model.pooling={name}" for name in ("attention", "mean", "max")),
        PIXELS,
        f"{PIXELS} memory.tile=32",
        f"{PIXELS} model.tune=none",
    ],
)
def test_a_batch_gives_what_its_cases_give_alone(cases, settings):
    step = step_of(f"train.batch_size=3 model.standardize=false {settings}")
    some = step.sampler.cases[:3]
    losses, gradients = losses_and_gradients(step, [some])
    alone, expected = losses_and_gradients(step, [[case] for case in some])
    assert len(set(alone.tolist())) == 3 and expected.norm() > 0
    torch.testing.assert_close(losses, alone, rtol=1e-4, atol=1e-5)
    assert (gradients - expected).norm() < 1e-3 * expected.norm()


def test_images_of_several_sizes_make_no_batch(cases):
    PIL.Image.new("RGB", (80, 64), "red").save("0.png")
    with pytest.raises(Error, match=r"needs images of one size, but .*0\.png is 64×80"):
        step_of(f"train.batch_size=2 {PIXELS}").check_extremes()


COX = "task=survival data.features=vectors data.time=time data.event=event train.loss=cox"


def test_coxs_loss_is_the_partial_likelihood_with_ties(cases):
    step = step_of(f"{COX} data.intervals=2 train.batch_size=6")
    task, times, events = step.study.task, [1, 1, 2, 2, 3, 3], [1, 1, 0, 1, 1, 1]
    logits = torch.randn(6, task.outputs.channels, dtype=torch.float64, requires_grad=True)
    risks = logits.mean(1)
    at_risk = [[k for k in range(6) if times[k] >= time] for time in times]
    expected = torch.stack(
        [events[n] * (risks[at_risk[n]].exp().sum().log() - risks[n]) for n in range(6)]
    )
    losses = task.losses(logits, step.sampler.cases)
    torch.testing.assert_close(losses, expected)
    (ours,), (theirs,) = (torch.autograd.grad(x.sum(), logits) for x in (losses, expected))
    torch.testing.assert_close(ours - ours.mean(), theirs)  # the likelihood moves only the level


def test_coxs_loss_needs_a_batch(cases):
    with pytest.raises(Error, match="compares the cases of a batch"):
        step_of(f"{COX} train.batch_size=1")
