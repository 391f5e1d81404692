"""`estimate-memory`: FLOPs, times for a card, and the flags that describe an image."""

import json
import re
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gigatrain.commands.estimate import timing
from gigatrain.engine.backend import devices
from gigatrain.engine.backend.cuda_autocast import cuda_autocast
from gigatrain.engine.forecast import plain_need

LARGE = "--model tiny --size 30000x30000"
MORE_NETS = """
import torch.nn.functional as F
from torch import nn

class Enlarging(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 64, 1)

    def forward(self, x):
        return F.interpolate(super().forward(x), scale_factor=4).mean((2, 3))

def normalised():
    layers = [nn.Conv2d(3, 4, 7, 2)]
    for _ in range(5):
        layers += nn.InstanceNorm2d(4), nn.Conv2d(4, 4, 7)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))

class Selecting(Enlarging):
    def forward(self, x):
        y = super().forward(x)
        return y[y > 0].sum()
"""


@pytest.fixture
def ask(run):
    Path("more.py").write_text(MORE_NETS)
    return lambda line: json.loads(run(f"estimate-memory {line} --json"))


def test_flops_and_traffic_of_plain_pytorch():
    net = nn.Sequential(nn.Conv2d(2, 8, 1), nn.Conv2d(8, 8, 3, groups=4), nn.Linear(10, 5))
    need = plain_need(net, [torch.zeros(1, 2, 12, 12)], "cpu")
    # The first layer's input needs no gradient, so its backward has one product and not two.
    assert need.flops == 2 * (2 * 144 * 8 * 2 + 3 * 100 * 8 * 2 * 9 + 3 * 80 * 10 * 5)
    x = torch.zeros(1, 2, 12, 12)
    relu = plain_need(nn.Sequential(nn.ReLU(), nn.Flatten()), [x], "cpu")
    assert (relu.traffic, relu.operators) == (2 * x.nbytes, 1)


def test_flops_agree_whole_and_tiled(ask):
    whole, tiled = (ask(f"--model tiny --size 2000x2000 --memory {m}") for m in ("9GB", "40MB"))
    assert tiled["sweeps"] and not whole["sweeps"] and tiled["work_ratio"] > 1.2
    assert tiled["step_flops"] == pytest.approx(whole["step_flops"] * tiled["work_ratio"], 0.01)
    assert not {"step_seconds", "epoch_seconds", "cores_needed"} & whole.keys()


def test_cuda_autocast_on_the_cpu():
    x = torch.ones(1, 2, 4, 4, 4, dtype=torch.bfloat16)

    def widened():
        results = {
            "conv": F.conv3d(x.float(), torch.ones(2, 2, 1, 1, 1)),
            "pool": F.max_pool3d(x, 2),
            "enlarge": F.interpolate(x, scale_factor=2),
            "norm": F.group_norm(x, 2),
            "softmax": x.softmax(1),
            "sum": x.sum(),
            "narrow sum": x.sum(dtype=torch.bfloat16),
        }
        return {name for name, result in results.items() if result.dtype == torch.float32}

    with torch.autocast("cpu", torch.bfloat16):
        before = widened()
    with cuda_autocast(torch.bfloat16):
        assert widened() == {"enlarge", "norm", "softmax", "sum"} != before
    with torch.autocast("cpu", torch.bfloat16):
        assert widened() == before
    assert not torch.is_autocast_enabled("cuda")


def test_an_absent_card_has_its_own_memory_and_dtypes(ask, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "free_host_bytes", lambda: 10**10)
    line = "--model more.py:Enlarging --size 500x500 --memory 24GB train.precision=bf16 --device"
    cuda, cpu = ask(f"{line} cuda"), ask(f"{line} cpu")
    assert cuda["budget"]["device"] == 24e9 and cuda["budget"]["host"] == 4e9
    # The enlarged map is nearly all of the memory, and CUDA makes it in float32.
    assert cuda["tensor_bytes"] / cpu["tensor_bytes"] == pytest.approx(2, 0.1)


def test_a_card_gives_computed_times(ask, run):
    fast, slow = ask(f"{LARGE} --card H100"), ask(f"{LARGE} --card t4")
    assert (fast["planned_for"], fast["budget"]["device"]) == ("cuda", 64e9)
    assert (fast["precision"], slow["precision"]) == ("bfloat16", "float32")
    assert slow["step_seconds"] > 5 * fast["step_seconds"] > 5 * fast["step_flops"] / 989e12
    decoding = 30000**2 / timing.DECODED_PIXELS_PER_CORE
    assert fast["cores_needed"] == pytest.approx(decoding / fast["step_seconds"], abs=1)
    assert fast["epoch_seconds"] is None and fast["measured"] == ["machine"]
    shared = ask(f"{LARGE} --card t4 --devices 2")
    assert 0.4 < shared["step_seconds"] / slow["step_seconds"] < 0.7
    text = run(f"estimate-memory {LARGE} --card h100 --memory 2GiB")
    assert "2 GiB on the device" in text and "seconds a step (computed)" in text
    assert "epoch" not in text and "probe" not in text


def test_an_epoch_and_the_pixels_that_are_decoded(ask, run, monkeypatch):
    monkeypatch.setattr(timing, "DECODED_PIXELS_PER_CORE", 1)
    monkeypatch.setattr(timing, "BANDWIDTH_EFFICIENCY", 1e-6)  # outweighs the launches
    line = "run.yaml --card h100 data.background=keep data.val_fraction=0"
    found = ask(line)
    pixels = [(150 + 31 * i) * (260 - 17 * i) for i in range(6)]
    per_pixel = found["step_seconds"] / max(pixels)
    assert found["epoch_seconds"] == pytest.approx(per_pixel * sum(pixels), 0.05)
    two = ask(f"{line} --devices 4 --devices-per-image 1 train.images_per_step=2")
    assert two["epoch_seconds"] == pytest.approx(found["epoch_seconds"] / 2)
    for mpp, shrunk in {1.9: 1, 2.1: 2}.items():  # the slides have levels at 1 and 2 µm
        found = ask(f"{line} data.source_mpp=1 data.mpp={mpp}")
        decoded = found["cores_needed"] * found["step_seconds"]
        assert decoded == pytest.approx(max(pixels) / shrunk**2, 0.03)
    assert "An epoch takes about" in run(f"estimate-memory {line}")


def test_a_card_replaces_the_budget_in_a_file(ask):
    Path("run.yaml").write_text(Path("run.yaml").read_text() + "memory: {device: 1GB}\n")
    for more, budget in {"": 12.8e9, "--memory 2GB": 2e9, "memory.device=3GB": 3e9}.items():
        assert ask(f"run.yaml --card t4 {more}")["budget"]["device"] == budget


def test_the_process_has_room_for_decoded_pixels_and_for_cuda(ask):
    def beside_stores(host):
        found = ask(f"--model tiny --size 40000x40000 --card t4 memory.host={host}")
        return found["process_bytes"] - found["host_bytes"] - psutil.Process().memory_info().rss

    assert beside_stores("0") > 1.75 * 2**30
    assert beside_stores("20GB") - beside_stores("0") > 3 * 40000**2


def test_tissue_changes_the_plan(ask):
    line = "--model unet --size 30000x30000 --card l4"
    full, part = ask(line), ask(f"{line} --tissue 0.15")
    assert part["foreground_share"] == pytest.approx(0.15, 0.01)
    for key in ("step_flops", "step_seconds"):
        assert 0.14 < part[key] / full[key] < 0.5
    assert any(s["tiles"] < s["grid"][0] * s["grid"][1] / 2 for s in part["sweeps"])


def test_batch_and_channels(ask):
    line = "--model tiny --size 1000x1000 --card l4"
    one, eight, deep = ask(line), ask(f"{line} --batch 8"), ask(f"{line} --channels 40")
    for key in ("step_flops", "untiled_bytes"):
        assert eight[key] == pytest.approx(8 * one[key], 0.03)
        assert deep[key] > 1.3 * one[key]
    assert eight["untiled_batch"] == pytest.approx(one["untiled_batch"], 0.03)
    tiled = ask(f"{line} --batch 8 --memory 200MB")
    assert tiled["sweeps"] and tiled["device_bytes"] <= 200e6
    assert tiled["step_flops"] > eight["step_flops"]
    assert "step_seconds" in ask("run.yaml --size 64x64 --batch 2 --probe")["measured"]


def test_work_that_cannot_be_foreseen_is_not_made_up(ask, run):
    line = "--model more.py:Selecting --size 100x100 --card h100"
    found = ask(line)
    assert [found[key] for key in ("step_flops", "step_seconds", "cores_needed")] == [None] * 3
    assert "unknown" in run(f"estimate-memory {line}")


def test_what_cannot_be_meant(run):
    for line, words in {
        f"{LARGE} --card h1000": "h100, h100-pcie, a100-80gb",
        f"{LARGE} --card h100 --device cpu": "--device cpu",
        f"{LARGE} --card h100 --probe": "--probe measures",
        f"{LARGE} --tissue 15": "0.15 for 15%",
        f"{LARGE} --tissue 0": "out of range",
        f"{LARGE} --tissue 0.5 --batch 2": "background is not skipped",
        "run.yaml --tissue 0.5": "Add --size",
        "run.yaml --size 900x900 --tissue 0.5 data.background=keep": "keeps the background",
        "run.yaml --batch 2": "images_per_step",
        "run.yaml --channels 4": "decide the channels",
    }.items():
        assert words in run(f"estimate-memory {line}", fails=True)


def test_a_wasteful_plan_is_warned_of(ask, monkeypatch):
    said = []
    monkeypatch.setattr("tqdm.tqdm.write", lambda text, **_: said.append(text))
    line = "--model tiny --size 2000x2000 --memory 40MB"
    ratio = ask(line)["work_ratio"]
    assert not said
    monkeypatch.setattr("gigatrain.engine.runner._WASTEFUL", 1)
    ask(line)
    assert len(said) == 1 and f"{ratio:.1f} times the work of plain PyTorch" in said[0]


def test_work_over_plain_training_on_the_foreground(ask, run):
    line = "--model tiny --size 4000x4000 --memory 100MB"
    plain = ask(f"{line} --memory 90GB")["step_flops"]
    found = ask(f"{line} --tissue 0.25")
    ratio = found["foreground_work_ratio"]
    assert ratio == pytest.approx(found["step_flops"] / (0.25 * plain), 0.02) and ratio > 1.3
    text = " ".join(run(f"estimate-memory {line} --tissue 0.25").split())
    assert f"on the foreground alone {ratio:.2f}×" in text


def test_more_ram_is_advised_only_where_it_helps(ask, run):
    line = "--model more.py:normalised --size 4000x4000 --memory 20MB memory.scratch=false"
    short = ask(f"{line} memory.host=100MB")
    (sentence,) = (sentence for sentence in short["advice"] if "host RAM" in sentence)
    assert sentence in run(f"estimate-memory {line} memory.host=100MB")
    size = re.search(r"budget of (.*) of host RAM", sentence)[1].replace(" ", "")
    assert ask(f"{line} memory.host={size}")["step_flops"] < 0.9 * short["step_flops"]
    # A fast GPU computes these maps again in less time than they take to reach RAM.
    large = "--model more.py:normalised --size 40000x40000 --memory 2GB memory.scratch=false"
    on_gpu = ask(f"{large} memory.host=1GB --card h100")
    assert on_gpu["work_ratio"] > 2 and "RAM" not in str(on_gpu["advice"])


def test_statistics_that_make_a_plan_costly_are_named(run):
    line = "estimate-memory --model tiny --size 60000x60000 --card h100"
    assert "statistic of the whole image" not in run(line)
    text = " ".join(run(line.replace("tiny", "resnet10t model.batchnorm=train")).split())
    assert "statistic of the whole image: backbone.net.conv1.1 (BatchNorm2d)" in text
    assert "model.batchnorm: frozen" in text
