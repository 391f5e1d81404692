"""The light decoder, on a CNN's maps and on a transformer's tokens."""

from pathlib import Path

import numpy as np
import pytest
import torch

import gigatrain
from gigatrain.config.schema import Model
from gigatrain.engine import oracle
from gigatrain.engine.execute import sampled as sampled_pass
from gigatrain.engine.plan import sampling
from gigatrain.errors import Error
from gigatrain.models.build import NetworkRequirements, build
from tests.support.encoders import SWIN, VIT, save_timm, save_transformers
from tests.support.lesions import lesion_config, write_lesions
from tests.support.segmentation import assert_tiles_change_nothing, inputs_of, step_of, tensors

TINY = VIT | {"img_size": 16, "patch_size": 4, "depth": 1}
OF_SIX = TINY | {
    "img_size": 12,
    "patch_size": 6,
}  # as tokens of 14 pixels, a stride with a large factor
CNN = (
    "model=test_resnet",
    "model.args={out_indices: [0, 1, 2]}",
    "model.pretrained=false",
    "model.decoder=light",
)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network(name, **settings):
    model = Model(name=str(Path(name).absolute()), pretrained=True, **settings)
    return build(model, NetworkRequirements(3, 2, dense=True)).module.eval()


@pytest.mark.parametrize(("tune", "args"), [("all", OF_SIX), ("lora", TINY), ("none", TINY)])
def test_a_transformers_tiled_step_is_the_untiled_one(tune, args):
    write_lesions()
    save_timm(Path("vit"), args=args)
    step = step_of(lesion_config("model=./vit", "model.args={}", f"model.tune={tune}"))
    trained = {p.requires_grad for p in step.network.module.backbone.parameters()}
    assert trained == {"all": {True}, "lora": {True, False}, "none": {False}}[tune]
    assert_tiles_change_nothing(step.module, inputs_of(step))


def test_a_cnns_tiled_step_is_the_untiled_one():
    write_lesions()
    step = step_of(lesion_config(*CNN))
    assert_tiles_change_nothing(step.module, inputs_of(step))


@pytest.mark.parametrize("encoder", ["vit", "cnn"])
def test_a_sampled_backward_pass_that_draws_every_cell_is_exact(encoder, monkeypatch):
    write_lesions()
    save_timm(Path("vit"), args=TINY)
    given = ["model=./vit", "model.args={}", "model.tune=all"] if encoder == "vit" else CNN
    step = step_of(lesion_config(*given, "train.backward_samples=1"))
    monkeypatch.setattr(sampling, "_CELL", {2: 16, 3: 8})
    monkeypatch.setattr(sampled_pass, "probabilities", lambda norms, _: np.ones(len(norms)))
    comparison = oracle.compare(step.module, tensors(inputs_of(step)), backward_samples=1)
    assert comparison.error <= oracle.TOLERANCE and comparison.plan.samples


@pytest.mark.parametrize("kind", ["timm", "timm_swin", "dinov2", "vit_mae", "swin"])
def test_each_token_lies_where_its_pixels_do(kind):
    if kind.startswith("timm"):
        swin = ("swin_tiny_patch4_window7_224", SWIN)
        save_timm(
            Path("net"),
            *(swin if "swin" in kind else ("vit_tiny_patch16_224", VIT | {"reg_tokens": 9})),
        )
    else:
        save_transformers(Path("net"), kind)
    net, x = network("net"), torch.zeros(2, 3, 40, 70)
    x[1, :, 16:24, 40:48] = torch.randn(3, 8, 8)
    before, after = net.backbone(x)
    change = (after - before).norm(dim=0)
    assert change.shape == (8, 12) and divmod(int(change.argmax()), 12) == (2, 5)
    assert net(x).shape == (2, 2, 40, 70)


def test_another_patch_size_is_resized_if_its_tokens_lie_on_whole_pixels():
    save_timm(Path("vit"))
    assert network("vit", patch=48).pyramid.strides == [2, 4, 12]
    with pytest.raises(Error, match="patch to a multiple of 4"):
        network("vit", patch=50)


@pytest.mark.slow
def test_a_run_on_a_transformer_predicts_with_its_stored_patches(run):
    write_lesions()
    save_timm(Path("vit"), args=TINY)
    given = "model=./vit model.args={} model.tune=lora data.crop=32 data.crops=2 train.batch_size=4"
    run(f"fit lesions.yaml {given}")
    run(f"fit lesions.yaml {given} train.epochs=2")
    model = gigatrain.load("runs/lesions")
    assert model.module.backbone.size == 16 and model.predict("3.png").image.shape == (2, 36, 46)
