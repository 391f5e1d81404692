"""`estimate-memory`, with each way to say what it is to plan."""

import json

import pytest


@pytest.mark.slow
def test_a_model_by_its_name_and_a_size(run):
    assert "resnet50" in run("estimate-memory")
    line = "estimate-memory --model resnet18 --size 50000x70000 --memory 24GB --device cuda"
    found = json.loads(run(f"{line} --json"))
    assert (
        found["device_bytes"] <= 24e9 < 5e11 < found["untiled_bytes"]
        and found["untiled_batch"] == 0
    )
    assert (
        1.3 < found["work_ratio"] < 1.6
        and sum(found["breakdown"].values()) == found["device_bytes"]
    )
    assert {"host_bytes", "scratch_bytes", "process_bytes"} <= found.keys()
    assert "1024×1024×1024" in run("estimate-memory --model nets.py:volumes --size 1024x1024x1024")
    volume = "estimate-memory --model unet --size 300x300x300 --memory 2GB --json"
    one, two = (json.loads(run(f"{volume} --devices {count}")) for count in (1, 2))
    assert (two["host_bytes"] + two["scratch_bytes"]) < 0.8 * (
        one["host_bytes"] + one["scratch_bytes"]
    )
    assert "takes 2D images" in run("estimate-memory --size 9x9x9 --model seresnet18", fails=True)


def test_a_config_with_a_probe(run):
    probed = json.loads(run("estimate-memory run.yaml memory.tile=64 --probe --json"))
    assert probed["epoch_seconds"] > probed["median"]["step_seconds"] > 0
    assert "step_seconds" in probed["measured"] and probed["size"] >= probed["median"]["size"]


def test_a_run(run, trained):
    trained("run.yaml")
    assert "The whole image fits" in run("estimate-memory --model runs/run --size 500x500")


def test_the_small_built_in_unet_says_that_it_is_small(run):
    line = "estimate-memory --model unet --size 64x64"
    assert "small built-in U-Net, with widths 16, 32, 64 and 128" in run(line)
    assert "small built-in" not in run(f"{line} model.args.widths=[4,8]")
