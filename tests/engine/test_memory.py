"""Budgets hold, stores spill, and running out of memory changes nothing."""

import errno
import logging
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
import torchvision
from torch import nn

import gigatrain
from gigatrain.engine import oracle
from gigatrain.engine.backend import devices
from gigatrain.engine.stream import runner_of
from tests.support.blanks import with_islands
from tests.support.exact import Fn, assert_exact, normalised_chain, picture
from tests.support.marks import slow, slow_except
from tests.support.memory import Failing, MiB, measured
from tests.support.zoo import ZOO, UNet3d, cycle_gan, dice_and_cross_entropy, resnet


def volume(side):
    return torch.randn(1, 1, *[side] * 3), torch.randint(2, (1, *[side] * 3))


CASES = {
    "frozen": lambda: (
        resnet(torchvision.models.resnet.BasicBlock).eval(),
        [torch.randn(1, 3, 900, 1100)],
        140,
        0,
    ),
    "train-mode": lambda: (normalised_chain().float(), [torch.randn(2, 3, 500, 600)], 12, 90),
    "dense": lambda: (
        torchvision.models.DenseNet(8, (3, 3), 8).eval(),
        [torch.randn(1, 3, 900, 900)],
        12,
        8,
    ),
    "u-net": lambda: (Fn(dice_and_cross_entropy, net=UNet3d((8, 16, 32))), volume(72), 70, 20),
    "gan": lambda: (cycle_gan(4, 1), torch.randn(2, 1, 3, 256, 256), 6, 30),
}


@pytest.mark.parametrize(("training", "avx512"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("name", slow_except(CASES, "train-mode", "dense"))
def test_tensors_stay_within_the_plan_and_the_budget(name, training, avx512, monkeypatch):
    monkeypatch.setattr(devices, "HAS_AVX512", avx512)
    model, inputs, memory, host = CASES[name]()
    memory *= MiB if training else MiB // 2
    net = gigatrain.stream(model, memory=memory, host_memory=host * MiB, scratch=False)
    with torch.set_grad_enabled(training):
        peak = measured(net, inputs)
    plan = runner_of(net).last_plan
    # The plan counts folded weights and their gradients from start to end, and there they are most.
    least = 0.74 if name == "frozen" and training else 0.87
    assert least * plan.tensor_bytes < peak <= 1.02 * plan.tensor_bytes
    assert peak <= memory + host * MiB and plan.device_bytes <= memory


@pytest.mark.parametrize("side", [200, slow(500)])
def test_live_calls_share_one_budget(side):
    net = gigatrain.stream(normalised_chain().float(), memory="24MiB", host_memory="40MiB")
    assert measured(net, [torch.randn(2, 3, side, side)], calls=4) <= 64 * MiB


def test_work_grows_in_step_with_depth():
    def ratio(depth):
        net = gigatrain.stream(normalised_chain(depth), memory="64MiB", host_memory="8GiB")
        return (
            runner_of(net).decide(torch.zeros(()).double().expand(1, 3, 2000, 2000)).plan.work_ratio
        )

    assert ratio(40) < 1.05 * ratio(5) < 1.7


def open_scratch(folder):
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))  # noqa: PTH208
    return [link for link in links if link.startswith(str(folder))]


@pytest.mark.parametrize("host", [0, "3MiB"])
def test_stores_spill_to_scratch(host, tmp_path):
    options = {"memory": "3MiB", "host_memory": host, "scratch": tmp_path}
    plan = assert_exact(
        normalised_chain(), picture(1, 3, 200, 230, grad=False), idle=0.3, **options
    )
    assert plan.scratch_bytes > 0 and (plan.host_bytes > 0) == bool(host)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")  # noqa: PTH112
@pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
def test_scratch_files_have_no_name_and_are_closed(ending, tmp_path):
    net = gigatrain.stream(normalised_chain(), memory="3MiB", host_memory=0, scratch=tmp_path)
    seen = []

    def watch(done, tiles, share):
        seen.extend(open_scratch(tmp_path))
        assert not list(tmp_path.iterdir())  # so a killed run leaves nothing either
        if ending and share > 0.6:
            raise ending

    try:
        runner_of(net).run([picture(1, 3, 200, 230, grad=False)], on_tile=watch).sum().backward()
    except KeyboardInterrupt:
        assert ending
    assert seen and not open_scratch(tmp_path)


def test_too_little_disk_is_reported_before_the_step(tmp_path, monkeypatch):
    net = gigatrain.stream(normalised_chain(), memory="3MiB", host_memory=0, scratch=tmp_path)
    x = picture(1, 3, 200, 230, grad=False)
    assert runner_of(net).decide(x).plan.scratch_bytes
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(gigatrain.Error, match=f"scratch space, and {tmp_path} has 1000 B free"):
        runner_of(net).run([x], on_tile=lambda *_: pytest.fail("work has started"))


def test_a_disk_that_fills_up_is_named(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    net = gigatrain.stream(normalised_chain(), memory="3MiB", host_memory=0, scratch=tmp_path)
    with pytest.raises(gigatrain.Error, match=f"scratch data to {tmp_path}: No space left"):
        net(picture(1, 3, 200, 230, grad=False))
    assert all(m.num_batches_tracked == 0 for m in net.modules() if isinstance(m, nn.BatchNorm2d))


def disturbed(model, inputs, failing, **options):
    model = oracle.clone(model)
    net = gigatrain.stream(model, **options)

    def call(*args):
        failing.__enter__()
        return net(*args)

    try:
        return oracle.step(call, model, inputs), net
    finally:
        failing.__exit__(None, None, None)


RECOVERING = {
    "statistics": lambda: (normalised_chain(3), (picture(2, 3, 61, 75),), 32),
    "dropout and dice": lambda: (*ZOO["3D U-Net, dropout and Dice loss"].make(True, True), 18),
    "blank tiles": lambda: (
        normalised_chain(2),
        (with_islands(161, 175)[0].normalized(0.5, 0.25),),
        24,
    ),
}


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
@pytest.mark.parametrize("name", slow_except(RECOVERING, "statistics", "blank tiles"))
def test_running_out_of_memory_at_random_changes_nothing(name, seed, caplog):
    model, inputs, tile = RECOVERING[name]()
    counting = Failing(least=25)
    calm, _ = disturbed(model, inputs, counting, tile=tile)
    failing = Failing(random.Random(seed).sample(range(10, counting.count), 4), least=25)
    with caplog.at_level(logging.WARNING, "gigatrain"):
        shaken, net = disturbed(model, inputs, failing, tile=tile)
    assert failing.failures == 4 and "ran out of memory" in caplog.text
    assert runner_of(net).size_limit.bytes < runner_of(net).last_plan.tile_bytes
    assert max(d.error for d in oracle.differences(shaken, calm)) <= oracle.TOLERANCE


class Small(Failing):
    """A device on which no tensor of more pixels than this can be convolved."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default and args[0].shape[2:].numel() > self.least:
            self.failures += 1
            raise RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED")
        return func(*args, **(kwargs or {}))


def test_a_whole_image_that_fails_is_tiled_and_the_lesson_is_kept():
    model, inputs, small = normalised_chain(2), (picture(2, 3, 61, 75),), Small(least=1500)
    shaken, net = disturbed(model, inputs, small)
    assert (
        max(d.error for d in oracle.differences(shaken, oracle.step(model, model, inputs))) < 1e-9
    )
    failures = small.failures
    with small:
        net(*inputs).sum().backward()
    assert small.failures == failures > 0


def test_a_device_with_no_memory_at_all(monkeypatch):
    monkeypatch.setattr(devices, "_PAUSES", (0,))
    with pytest.raises(gigatrain.Error, match="even for the smallest tile"):
        disturbed(normalised_chain(1), (picture(1, 3, 20, 20),), Small(least=0))


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "")),
        (
            "4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    ],
)
def test_cgroup_limits_bound_what_is_free(line, folder, names, tmp_path):
    files = {"proc/self/cgroup": f"7:cpu:/\n{line}\n"}
    for level, limit in ((folder, "1000"), (f"{folder}/step", "max")):
        stat = f"anon 300\n{names[2]}inactive_file 150\n{names[2]}active_file 50\n"
        contents = {names[0]: limit, names[1]: "500", "memory.stat": stat}
        files |= {f"sys/fs/cgroup/{level}/{name}": text for name, text in contents.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(devices.cgroup_rooms(tmp_path)) == [700]


def test_with_its_budgets_given_the_engine_needs_only_torch_and_numpy():
    code = """import sys
sys.modules.update(dict.fromkeys("psutil pydantic openslide imagecodecs yaml typer".split()))
import gigatrain, torch
model = torch.nn.Conv2d(3, 4, 3)
net = gigatrain.stream(model, memory="1GB", host_memory=0, scratch=False, tile=16)
net(torch.rand(1, 3, 40, 40)).sum().backward()"""
    subprocess.run([sys.executable, "-c", code], check=True)
