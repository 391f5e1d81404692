"""The engine on a GPU: exact in float64, and right in half precision and with patch encoders."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close

import gigatrain
from gigatrain.engine.plan.planner import Planner
from gigatrain.engine.stream import runner_of
from tests.support.batches import batched
from tests.support.blanks import compare, with_islands
from tests.support.exact import Fn, assert_exact, liven, normalised_chain, picture
from tests.support.patchwise import DRAWING, SIZE, batches_of_encoders, pooled, slide_model


def on_gpu(x):
    return x.detach().cuda().requires_grad_(x.requires_grad)


def test_a_resnet_with_its_input_on_the_gpu_or_the_host():
    x = picture(1, 3, 70, 75)
    resnet = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4)
    model = liven(nn.Sequential(*list(resnet.children())[:6]), x.detach()).cuda()
    assert_exact(model, on_gpu(x), tile=40)
    assert_close(gigatrain.stream(model.eval(), tile=40)(x), model(x.cuda()), rtol=0, atol=1e-9)


@pytest.mark.parametrize("samples", [1, 2])
def test_norms_are_exact_in_float64_and_close_in_bfloat16(samples):
    norms = nn.InstanceNorm3d(8, affine=True), nn.BatchNorm3d(8), nn.GroupNorm(2, 8)
    blocks = (nn.Sequential(nn.Conv3d(8, 8, 3, 1, 1, bias=False), n, nn.Tanh()) for n in norms)
    net = nn.Sequential(*blocks, nn.Conv3d(8, 8, 1))
    x = picture(samples, 8, 9, 10, 11, grad=False)
    model = liven(Fn(lambda m, x: m.net(x).square().mean(), net=net), x).cuda()
    assert_exact(model, on_gpu(x), tile=6)

    def gradient(call, x):
        with torch.autocast("cuda", torch.bfloat16):  # which leaves float64 alone
            loss = call(x.cuda())
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(net.parameters()))])

    exact = gradient(model, x)
    found = gradient(gigatrain.stream(model.float(), tile=6), x.float())
    assert (found - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("share_on_gpu", [1, 0.5])
def test_small_tiles_of_an_image_run_in_batches(share_on_gpu, monkeypatch):
    def planned(*arguments, plan=Planner._plan):
        whole = plan(*arguments)
        return replace(whole, device_store_bytes=int(share_on_gpu * whole.device_store_bytes))

    monkeypatch.setattr(Planner, "_plan", planned)
    image, x = with_islands(400, 300)
    plan = compare(liven(normalised_chain(1), x).cuda(), image, x.cuda(), tile=8)
    assert plan.device_store_bytes and batched(plan) > 40


def test_a_vit_with_lora():
    model = slide_model("vit", lora=True).cuda()
    assert_exact(model, on_gpu(picture(1, 3, 70, 53)), tile=48, idle=0.1)


def test_dropout_in_an_encoder_does_not_depend_on_the_tiles():
    model = liven(pooled(DRAWING["vit"]())).cuda()
    assert_exact(model, on_gpu(picture(1, 3, 70, 53)), tile=48, own_rules=True, idle=0.1)


def attending(dropout=0.0):
    def run(m, x):
        tokens = m.conv(x).flatten(2).mT.contiguous()[:, None]
        return F.scaled_dot_product_attention(*[tokens] * 3, dropout_p=dropout).mean((1, 2))

    return gigatrain.Patchwise(Fn(run, conv=nn.Conv2d(3, 64, 8, 8)), SIZE).cuda()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_dropout_in_fused_attention_does_not_depend_on_the_tiles(dtype):
    def gradient(tile, seed=0):
        torch.manual_seed(seed)
        with torch.autocast("cuda", dtype, enabled=bool(dtype)):
            loss = gigatrain.stream(model, tile=tile)(x).float().square().sum()
        return torch.autograd.grad(loss, model.encoder.conv.weight)[0]

    model, x = attending(dropout=0.5), torch.randn(1, 3, 64, 64, device="cuda")
    expected = gradient(64)
    errors = [(g - expected).norm() / expected.norm() for g in (gradient(32), gradient(64, seed=1))]
    assert errors[0] < (0.02 if dtype else 2e-3) and errors[1] > 0.1


@pytest.mark.parametrize("training", [False, True])
def test_an_encoder_gets_batches_of_a_few_sizes(training):
    net, (image, _) = gigatrain.stream(attending(), memory="1GB"), with_islands(400, 420)
    with torch.set_grad_enabled(training), torch.autocast("cuda", torch.bfloat16):
        for x in (image.normalized(0.5, 0.25), torch.randn(1, 3, 400, 384)):
            runner_of(net).decide(x)
            with batches_of_encoders() as batches:
                net(x)
            assert set(batches) <= {2**power for power in range(9)}
    assert batches == [256, 256, 64, 16, 8]  # of 600 patches, which would all fit at once


def test_the_cast_weights_of_each_batch_are_within_the_budget():
    layers = nn.Flatten(), nn.Linear(3 * SIZE**2, 512), nn.Tanh(), nn.Linear(512, 2048)
    encoder = nn.Sequential(*layers, nn.Tanh(), nn.Linear(2048, 8)).requires_grad_(False)
    model = nn.Sequential(nn.Conv2d(3, 3, 1), gigatrain.Patchwise(encoder, SIZE)).cuda()
    net, x = gigatrain.stream(model, memory="1GB", tile=9 * SIZE), torch.randn(1, 3, 144, 224)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = net(x).float().sum()
        loss.backward()

    step()  # a real GPU now takes cuBLAS's workspace for good
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with batches_of_encoders() as batches:
        step()
    assert batches[:6] == [32, 16, 8, 4, 2, 1]
    peak = torch.cuda.max_memory_allocated() - before
    assert 0.6 < peak / runner_of(net).last_plan.tile_bytes <= 1


@pytest.mark.parametrize("written", [False, True])
def test_frozen_bfloat16_weights_are_watched_beside_others(written):
    frozen = nn.Conv2d(3, 8, 3).requires_grad_(False).bfloat16()
    model = nn.Sequential(nn.Conv2d(3, 3, 1), frozen, nn.AdaptiveAvgPool2d(1)).cuda()
    frozen.weight.data[0, 0, 0, 0] = 0.1
    with torch.autocast("cuda", torch.bfloat16):
        loss = gigatrain.stream(model, tile=32)(torch.randn(1, 3, 64, 64)).float().sum()
    if written:
        frozen.weight.data[0, 0, 0, 0] = 0.105  # too little for a norm in bfloat16 to show
        with pytest.raises(gigatrain.UnsupportedModel, match="modified"):
            loss.backward()
    else:
        loss.backward()
        assert model[0].weight.grad.any()
