"""How the ranks meet and choose their devices, and what they say if one is absent."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import gigatrain
from gigatrain.distributed import joining
from gigatrain.engine import Ranks
from tests.support.processes import (
    free_port,
    started,
)


@pytest.fixture
def first_of_two(monkeypatch):
    env = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))


def test_a_rank_that_never_starts_is_named(run, first_of_two, monkeypatch):
    monkeypatch.setattr(joining, "START_UP", 1)
    assert "Rank 1 did not start" in run("fit run.yaml --devices-per-image 2", fails=True)


@pytest.mark.slow
def test_a_rank_that_dies_before_it_connects_ends_the_job(first_of_two):
    code = "from gigatrain.distributed import joining, watchdog\n"
    code += "watchdog._SILENCE = 1\nwith joining.joined(1): pass"
    with started([sys.executable, "-c", code]) as (first,):
        joining._rendezvous(1, 2).set("device1", "cpu")
        assert "Rank 1 has stopped answering" in first.communicate(timeout=300)[1]


def test_a_rank_without_a_gpu_does_not_join_those_with_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    store = dist.HashStore()
    store.set("device0", "cuda")
    with pytest.raises(gigatrain.Error, match=r"Rank 1 .* no usable GPU"):
        joining._own_device(store, 1, 2)


def test_a_slurm_task_that_sees_one_gpu_takes_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "3", "SLURM_STEP_NUM_TASKS": "4"})
    assert joining._own_gpu() == 0


@pytest.mark.parametrize(
    ("per_image", "wanted"), [(1, [(4, False)]), (2, [(4, False), (2, True)]), (4, [(4, True)])]
)
def test_the_groups_that_are_used_are_warmed_up(per_image, wanted, monkeypatch):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    calls, init = [], dist.init_process_group
    monkeypatch.setattr(dist, "init_process_group", lambda _, **given: init("fake", **given))
    monkeypatch.setattr(Ranks, "gather", lambda *_: None)
    monkeypatch.setattr(Ranks, "warm_up", lambda r, _, pairs=True: calls.append((r.size, pairs)))
    try:
        joining._groups(FakeStore(), 0, 4, per_image, torch.device("cpu"))
    finally:
        dist.destroy_process_group()
    assert [call for call in calls if call[0] > 1] == wanted


def test_a_wrong_network_interface_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(gigatrain.Error, match=r"absent0.*Set GLOO_SOCKET_IFNAME"):
        joining._groups(dist.HashStore(), 0, 1, 1, torch.device("cpu"))
