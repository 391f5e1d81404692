"""What CUDA, cuDNN and NCCL do differently from a CPU, with their answers stubbed."""

import itertools
import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import gigatrain
from gigatrain.engine.backend import cards, devices
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.stream import runner_of

CPU, GPU, GiB = torch.device("cpu"), torch.device("cuda", 0), 2**30
NO_ENGINE = "GET was unable to find an engine to execute this computation"
ILLEGAL = "CUDA error: an illegal memory access was encountered\nCUDA kernel errors might be"


def raising(text):
    def call(*args, **kwargs):
        raise RuntimeError(text)

    return call


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets what nvidia-smi prints, what torch is built for, and what a first kernel raises."""

    def set_up(smi, cuda="13.0", kernel=None):
        if smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{smi}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: kernel is not None)
        monkeypatch.setattr(torch, "ones", raising(kernel) if kernel else lambda *a, **k: None)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "init", raising("CUDA unknown error"))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_120"])
    for cached in (cards._ask_driver, cards.warn_of_cpu):
        cached.cache_clear()
    yield set_up
    cards._ask_driver.cache_clear()


@pytest.mark.parametrize(
    ("smi", "cuda", "kernel", "words"),
    [
        ("NVIDIA A40, 550.54.15", None, None, ["without CUDA", "A40", "for CUDA 12"]),
        ("NVIDIA A40, 550.54.15", "13.0", None, ["580 or newer", "has 550", "for CUDA 12"]),
        ("NVIDIA A40, 470.10", "12.6", None, ["525 or newer", "Update the driver."]),
        ("NVIDIA A40, 580.65.06", "13.0", None, ["does not start: CUDA unknown error"]),
        ("Failed to initialize NVML: Driver/library version mismatch", "13.0", None, ["Reboot"]),
        (None, "13.0", "CUDA error: no kernel image is available", ["sm_70", "an older CUDA"]),
    ],
)
def test_an_unusable_card_gives_the_cpu_and_one_warning(smi, cuda, kernel, words, machine, caplog):
    machine(smi, cuda, kernel)
    assert devices.default_device() == devices.default_device() == CPU
    (warning,) = caplog.messages
    assert all(word in warning for word in words), warning


@pytest.mark.parametrize(
    ("smi", "visible"),
    [(None, "0"), ("No devices were found", "0"), ("A40, 550.54", ""), ("A40, 550.54", "-1")],
)
def test_an_absent_or_hidden_card_is_quiet(smi, visible, machine, caplog, monkeypatch):
    machine(smi)
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", visible)
    assert devices.default_device() == CPU and not caplog.messages


def test_a_working_card_is_used_and_a_full_one_is_an_error(machine, caplog):
    machine(None, kernel="")
    assert devices.default_device() == GPU and not caplog.messages
    machine(None, kernel="CUDA error: out of memory")
    with pytest.raises(gigatrain.Error, match="full or in use"):
        devices.default_device()


def test_a_sticky_error_is_found_behind_a_librarys_own(monkeypatch):
    vague = RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    assert cards.failure_behind(vague) is None
    monkeypatch.setattr(torch.cuda, "synchronize", raising(ILLEGAL))
    assert "illegal memory access" in str(cards.failure_behind(vague))


def test_the_default_budget_leaves_out_other_tensors(monkeypatch):
    """Of 30 GiB reserved, 25 are in use, and 5 of those are the module's."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (40 * GiB, 80 * GiB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 30 * GiB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 25 * GiB)
    assert devices.resolve_budget(GPU, None, 0, None, None, own_bytes=5 * GiB).device == 40 * GiB


def test_the_budget_is_settled_after_warming_up_and_with_the_modules_bytes(monkeypatch):
    module, calls = nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2)), []
    module[0].weight.grad = torch.zeros(2, 1, 3, 3)
    monkeypatch.setattr(Ranks, "warm_up", lambda *_: calls.append("warm"))
    monkeypatch.setattr(devices, "resolve_budget", lambda *args: calls.append(args[-1]))
    runner_of(gigatrain.stream(module)).budget(CPU)
    assert calls == ["warm", 4 * (18 + 18 + 4 * 2) + 8]


class Cudnn(TorchDispatchMode):
    """Fails on real convolutions of more than `most` pixels."""

    def __init__(self, text, most):
        super().__init__()
        self.text, self.most, self.failures = text, most, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        real = func is torch.ops.aten.convolution.default and type(args[0]) is torch.Tensor
        if real and args[0].shape[2:].numel() > self.most:
            self.failures += 1
            raise RuntimeError(self.text)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "text", ["cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", NO_ENGINE]
)
def test_a_tile_is_split_when_cudnn_fails(text):
    conv, x = nn.Conv2d(1, 2, 3).double(), torch.rand(1, 1, 24, 24, dtype=torch.float64)
    with Cudnn(text, most=150) as cudnn:
        found = gigatrain.stream(conv, tile=16)(x)
    assert cudnn.failures
    torch.testing.assert_close(found, conv(x))


def test_an_unsupported_convolution_is_not_blamed_on_memory_or_waited_for(monkeypatch):
    monkeypatch.setattr(devices, "time", SimpleNamespace(sleep=lambda _: pytest.fail("slept")))
    with Cudnn(NO_ENGINE, most=0), pytest.raises(gigatrain.Error, match="no algorithm") as caught:
        gigatrain.stream(nn.Conv2d(1, 2, 3), tile=8)(torch.rand(1, 1, 12, 12))
    assert "memory" not in str(caught.value)


def test_a_group_made_without_a_backend_sends_from_the_gpu(monkeypatch):
    """On a machine with a card, torch calls its backend "undefined" and gives it only NCCL."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        ranks = Ranks(dist.group.WORLD)
        assert ranks._wire(torch.zeros(1)) == CPU
        monkeypatch.setattr(dist, "get_backend", lambda _: "undefined")
        monkeypatch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
        assert ranks._wire(torch.zeros(1)).type == "cuda"
    finally:
        dist.destroy_process_group()


def warm_up_calls(rank, size, monkeypatch):
    ranks, calls = Ranks(), []
    ranks.rank, ranks.size = rank, size
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cpu:gloo,cuda:nccl")
    ranks.gather = lambda _: None
    ranks.add_up = lambda _: calls.append("add_up")
    ranks.broadcast = lambda *_: calls.append("broadcast")
    ranks.send = lambda _, other: calls.append((rank, other))
    ranks.receive = lambda _, other: calls.append((other, rank))
    for _ in range(2):
        ranks.warm_up(CPU)
    return calls


def test_warming_up_joins_every_pair_once_without_a_deadlock(monkeypatch):
    queues, done = [warm_up_calls(rank, 4, monkeypatch) for rank in range(4)], []
    while any(queues):
        heads = [queue[0] for queue in queues if queue]
        ready = [call for call in heads if heads.count(call) == (4 if type(call) is str else 2)]
        assert ready, f"deadlock at {heads}"
        done.append(ready[0])
        queues = [queue[1:] if queue[:1] == ready[:1] else queue for queue in queues]
    assert {"add_up", "broadcast"} <= set(done)
    assert sorted(c for c in done if type(c) is tuple) == list(itertools.permutations(range(4), 2))
