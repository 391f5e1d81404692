"""Runs on each rank under torchrun. Prints how every case ended, as one line of JSON."""

import gc
import json
import logging
import tempfile
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # later, its default arguments would hold the group
import torch.nn.functional as F
import torchvision
from torch import nn

import gigatrain
from gigatrain.engine import Ranks, oracle
from gigatrain.engine.backend.tracker import Tracker
from gigatrain.engine.capture.ops import apart, ranking
from gigatrain.engine.execute import tiles
from gigatrain.engine.plan.whole import Whole
from gigatrain.engine.stream import runner_of
from gigatrain.models.classifier import Classifier
from gigatrain.models.tiny import tiny
from tests.support.aggregators import PLACED, error_of, network, session_of, slide
from tests.support.batches import batched, in_batches
from tests.support.blanks import compare, computed, with_islands
from tests.support.calls import small_net
from tests.support.canvas import Canvas
from tests.support.exact import Fn, assert_exact, liven, normalised_chain, picture
from tests.support.far_reads import ACROSS
from tests.support.frameworks import DDP, assert_trains_as_plain
from tests.support.memory import MiB
from tests.support.patchwise import slide_model
from tests.support.sampling import NETWORKS, gap, problem, sampled
from tests.support.slides import InMemory
from tests.support.zoo import UNet3d, dice_and_cross_entropy


def exact(model, *inputs, **options):
    return assert_exact(model, *inputs, group=dist.group.WORLD, **options)


def loads(sweep):
    return [len(sweep.tiles_of(rank)) for rank in range(dist.get_world_size())]


def resnet_with_train_mode_batchnorm():
    x = picture(2, 3, 141, 107)
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 3)
    plan = exact(liven(model, x.detach()), x, tile=56)
    assert any(sweep.halos for sweep in plan.sweeps)


def unet_with_instance_norm_and_dice():
    x, labels = picture(1, 1, 16, 28, 20), torch.randint(2, (1, 16, 28, 20))
    model = Fn(dice_and_cross_entropy, net=UNet3d((2, 4, 4), nn.InstanceNorm3d))
    exact(liven(model), x, labels, tile=12, idle=0.5, own_rules=None)


def attention_pooling_on_uneven_shards():
    plan = exact(Classifier(tiny(), 64, 2, "attention").double(), picture(1, 3, 203, 117), tile=48)
    assert dist.get_world_size() == 3 or len(set(loads(plan.sweeps[-1]))) > 1
    softmax = Fn(
        lambda m, x: (y := m.conv(x).flatten(2)) @ y[:, :1].softmax(2).mT, conv=nn.Conv2d(3, 4, 3)
    )
    exact(softmax.double(), picture(2, 3, 41, 37), tile=9)


def overlap_wider_than_a_shard():
    wide = nn.Conv2d(4, 4, 3, padding=20, dilation=20, bias=False)
    layers = nn.Conv2d(3, 4, 5, bias=False), nn.BatchNorm2d(4), nn.Tanh(), wide, nn.BatchNorm2d(4)
    round_the_edge = nn.Tanh(), nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular")
    model = liven(nn.Sequential(*layers, *round_the_edge), picture(2, 3, 37, 31))
    plan = exact(model, picture(2, 3, 37, 31), tile=6)
    steps = [abs(halo.owner - halo.reader) for sweep in plan.sweeps for halo in sweep.halos]
    assert max(steps) == dist.get_world_size() - 1


def more_ranks_than_tiles():
    x = picture(2, 3, 30, 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Whole, "seconds", lambda *_: 1e6)  # so that sharing seems to pay
        comparison = oracle.compare(
            liven(normalised_chain(3), x), (x,), tile=64, group=dist.group.WORLD
        )
    assert comparison.error <= oracle.TOLERANCE and all(
        0 in loads(s) for s in comparison.plan.sweeps
    )


def every_kind_of_reduction():
    def run(m, x):
        y = m.conv(x)
        extremes = y.amax((2, 3)), F.adaptive_max_pool2d(y, 1), y.amin(3), y.amin(2)
        return y, y.var(2), y.var(3), y.logsumexp(3), y.cumsum(2).mean(), *extremes

    exact(Fn(run, conv=nn.Conv2d(3, 4, 3)).double(), picture(2, 3, 33, 27), tile=8, gathers=True)


def far_reads_and_ranked_values():
    def run(m, x):
        return [function(m.conv(x)) for function in ACROSS.values()]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(apart, "NEAR", {2: 6})
        patch.setattr(ranking, "FEW", 100)
        exact(Fn(run, conv=nn.Conv2d(2, 3, 3)).double(), picture(1, 2, 53, 13), tile=9)


def background_leaves_no_rank_idle():
    image, x = with_islands(400, 300)
    model = liven(normalised_chain(3), x)
    plan = compare(model, image, x, tile=24, group=dist.group.WORLD)
    assert computed(plan) < 0.5 and any(sweep.halos for sweep in plan.sweeps)
    assert all(max(loads(sweep)) <= 1.5 * min(loads(sweep)) for sweep in plan.sweeps)


def tiles_in_batches():
    image, x = with_islands(400, 300)
    with in_batches():
        plan = compare(liven(normalised_chain(3), x), image, x, tile=12, group=dist.group.WORLD)
    assert batched(plan) > 20 and any(sweep.halos for sweep in plan.sweeps)


def each_rank_reads_only_its_part():
    image = InMemory(picture(3, 600, 50, grad=False).numpy())
    gigatrain.stream(small_net(nn.Identity), tile=50, group=dist.group.WORLD)(image)
    rows = {row for (lo, hi), _ in image.reads for row in range(lo, hi)}
    assert 0 < len(rows) < 600 / dist.get_world_size() + 10


def chance_is_that_of_the_first_rank():
    model, x = Fn(lambda m, x: F.dropout2d(F.dropout(x)).sum((2, 3))), picture(1, 8, 30, 30)
    expected = gigatrain.stream(model, tile=64)
    torch.manual_seed(dist.get_rank())
    before = torch.get_rng_state()
    actual = gigatrain.stream(model, tile=8, group=dist.group.WORLD)(x)
    assert torch.equal(torch.get_rng_state(), before) == (dist.get_rank() > 0)
    torch.manual_seed(0)
    torch.testing.assert_close(actual, expected(x))


def a_sink_gets_every_tile():
    model, x = nn.Conv2d(3, 2, 3), torch.randn(1, 3, 30, 30)
    net = gigatrain.stream(model, tile=12, group=dist.group.WORLD)
    with torch.no_grad():
        canvas = runner_of(net).run([x], sink=Canvas)
        torch.testing.assert_close(torch.from_numpy(canvas.values)[None], model(x))


def budgets_differ_and_stores_add_up():
    """The wrapped edges force stores, which one rank alone has no room for."""
    convs = [nn.Conv3d(4, 4, 3, padding=1, padding_mode="circular") for _ in range(4)]
    model = Fn(lambda m, x: m.net(x).square().mean(), net=nn.Sequential(*convs))
    x, options = torch.randn(1, 4, 192, 32, 32), {"host_memory": 9 * MiB, "scratch": False}
    with pytest.raises(gigatrain.Error, match="do not fit"):
        gigatrain.stream(model, memory=3 * MiB, **options)(x)
    memory = (3 + 50 * dist.get_rank()) * MiB
    net = gigatrain.stream(model, memory=memory, group=dist.group.WORLD, **options)
    with Tracker() as tracker:
        actual = torch.autograd.grad(net(x), model.parameters())
    assert tracker.peak <= 12 * MiB
    expected = torch.autograd.grad(model(x), model.parameters())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)


def one_rank_runs_out_of_memory():
    compute, calls = tiles.TileProgram.compute, []

    def failing(*args, **kwargs):
        calls.append(None)
        if dist.get_rank() == 1 and len(calls) % 11 == 3 and len(calls) < 40:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return compute(*args, **kwargs)

    x = picture(2, 3, 50, 40)
    model = liven(normalised_chain(3), x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles.TileProgram, "compute", failing)
        exact(model, x, tile=16, idle=0.3)
    assert len(calls) > 14


def a_small_call_runs_whole_with_the_weights_of_the_first_rank():
    model, x = small_net(), picture(2, 3, 30, 30)
    net, weights = gigatrain.stream(model, group=dist.group.WORLD), list(model.parameters())
    expected = torch.autograd.grad(model(x).sum(), weights)
    torch.testing.assert_close(torch.autograd.grad(net(x).sum(), weights), expected)
    assert runner_of(net).last_whole
    first = model(x)
    with torch.no_grad():
        weights[0] += 1e-3 * dist.get_rank()  # as if its gradient had been rounded otherwise
    assert torch.equal(net(x), first)


def weights_with_channels_last_serve_two_calls_before_one_backward():
    model = Fn(lambda m, x: m.conv(x).tanh().mean(), conv=nn.Conv2d(3, 4, 1)).double()
    model.to(memory_format=torch.channels_last)
    net, weights = gigatrain.stream(model, group=dist.group.WORLD), list(model.parameters())
    x, y = picture(2, 3, 30, 30), picture(2, 3, 20, 20)
    expected = torch.autograd.grad(model(x) * model(y), weights)
    torch.testing.assert_close(torch.autograd.grad(net(x) * net(y), weights), expected)
    assert runner_of(net).last_whole


def a_methods_first_call_forgives_the_rounding_of_earlier_whole_calls():
    model, x = small_net(), picture(2, 3, 30, 30)
    session = session_of(model, ranks=Ranks(dist.group.WORLD))
    first = session.run(model, [x])
    with torch.no_grad():
        model[0].weight += 1e-2 * dist.get_rank()  # Adam makes a full step of a rounding error
    assert torch.equal(session.run(model.forward, [x]), first)


def all_ranks_tile_if_one_cannot_run_whole():
    def failing(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    x = picture(2, 3, 30, 30)
    model = liven(normalised_chain(3), x)
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr("gigatrain.engine.runner.run_whole", failing)
        net = gigatrain.stream(oracle.clone(model), group=dist.group.WORLD)
        torch.testing.assert_close(net(x), model(x))
    assert runner_of(net).last_plan
    torch.testing.assert_close(net.module.state_dict(), model.state_dict())


def a_failure_on_one_rank_raises_on_all():
    class Damaged(InMemory):
        def _read(self, region):
            if region[0][1] > 90:
                raise gigatrain.Error("a.svs is damaged")
            return super()._read(region)

    net = gigatrain.stream(small_net(), tile=20, group=dist.group.WORLD)
    with pytest.raises(gigatrain.Error, match=r"a\.svs is damaged"):
        net(Damaged(picture(3, 100, 30, grad=False).numpy()))


def ranks_that_disagree_are_refused():
    rank, x = dist.get_rank(), picture(2, 3, 30, 30)
    net = gigatrain.stream(small_net(), tile=12, group=dist.group.WORLD)
    with pytest.raises(gigatrain.Error, match="different inputs"):
        net(x.flip(3) if rank else x)
    with pytest.raises(gigatrain.Error, match="different losses"):
        net(x)[0, min(rank, 1)].backward()
    torch.manual_seed(rank)
    with pytest.raises(gigatrain.Error, match="different weights"):
        gigatrain.stream(small_net(), group=dist.group.WORLD)(x)


def patch_encoders():
    for name in ("vit", "swin"):
        model, x = slide_model(name, lora=name == "vit"), picture(1, 3, 70, 53)
        exact(model, x, tile=32, idle=0.2)
        compare(model, *with_islands(163, 181), tile=48, group=dist.group.WORLD)
    dropping = slide_model("vit", drop_path_rate=0.5, proj_drop_rate=0.2)
    exact(dropping, x, tile=32, idle=0.2, own_rules=True)


def aggregators():
    for pooling, counts in (("transformer", [1]), (PLACED, [2, 1])):
        model = network(pooling)
        cases = [[slide(5 - n, 4 + count, n + count) for n in range(count)] for count in counts]
        session = session_of(model, tile=32, ranks=Ranks(dist.group.WORLD))
        assert error_of(model, cases, session) <= oracle.TOLERANCE


def distributed_data_parallel():
    with tempfile.TemporaryDirectory() as folder:
        assert_trains_as_plain(DDP, Path(folder), dist.get_world_size())


def a_sampled_backward_pass():
    for name in NETWORKS:
        model, x = problem(name, "attention", blank=name != "3d")
        alone = sampled(model, x, 3, tile=48)
        shared = sampled(model, x, 3, tile=32, group=dist.group.WORLD)
        assert gap(shared, alone) <= oracle.TOLERANCE


CASES = [
    a_sampled_backward_pass,
    patch_encoders,
    aggregators,
    distributed_data_parallel,
    resnet_with_train_mode_batchnorm,
    unet_with_instance_norm_and_dice,
    attention_pooling_on_uneven_shards,
    overlap_wider_than_a_shard,
    more_ranks_than_tiles,
    every_kind_of_reduction,
    far_reads_and_ranked_values,
    background_leaves_no_rank_idle,
    tiles_in_batches,
    each_rank_reads_only_its_part,
    chance_is_that_of_the_first_rank,
    a_sink_gets_every_tile,
    budgets_differ_and_stores_add_up,
    one_rank_runs_out_of_memory,
    a_small_call_runs_whole_with_the_weights_of_the_first_rank,
    weights_with_channels_last_serve_two_calls_before_one_backward,
    a_methods_first_call_forgives_the_rounding_of_earlier_whole_calls,
    all_ranks_tile_if_one_cannot_run_whole,
    a_failure_on_one_rank_raises_on_all,
    ranks_that_disagree_are_refused,
]

if __name__ == "__main__":
    logging.disable()
    dist.init_process_group("gloo")
    outcomes = {}
    for case in CASES:
        torch.manual_seed(0)
        try:
            case()
            outcomes[case.__name__] = "passed"
        except BaseException:
            outcomes[case.__name__] = traceback.format_exc()
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, outcomes)
    if dist.get_rank() == 0:
        print(json.dumps(everyone))
    gc.collect()  # a group that outlives Python aborts the process now and then
    dist.destroy_process_group()
