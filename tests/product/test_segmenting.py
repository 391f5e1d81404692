"""Training and prediction as nnU-Net has them: networks, losses, augmentation and crops."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss

import gigatrain
from gigatrain.config.files import load_config
from gigatrain.data import augment
from gigatrain.data.problems import Problems
from gigatrain.data.samples import Batch
from gigatrain.distributed.progress import Progress
from gigatrain.engine import oracle
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.backend.transfer import Transfer
from gigatrain.engine.execute.view_backend import DeviceBackend
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.degraded import Blurred, Perturbed
from gigatrain.models.backbones import make_backbone
from gigatrain.tasks.dense.averaging import averaged
from gigatrain.tasks.network import with_network
from gigatrain.tasks.prediction import Inference
from gigatrain.tasks.segmentation.channels import Overlapping
from gigatrain.train.opening import open_study
from gigatrain.train.sampler import Sampler
from tests.support.files import write_volumes
from tests.support.project import rows, weights
from tests.support.slides import noise

NETS = """
from torch import nn
from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet

def resenc(in_channels, num_classes, deep_supervision):
    return ResidualEncoderUNet(
        in_channels, 3, [2, 4, 4], nn.Conv3d, 3, [1, (1, 2, 2), 2], 1, num_classes, 1,
        norm_op=nn.InstanceNorm3d, nonlin=nn.LeakyReLU, deep_supervision=deep_supervision,
    )

def halving(in_channels, num_classes):
    return nn.Conv3d(in_channels, num_classes, 2, 2)

class Flat(nn.Conv3d):
    def __init__(self, in_channels, num_classes):
        super().__init__(in_channels, num_classes, 1)

    def forward(self, x):
        return super().forward(x) + x[..., ::2]
"""
MODELS = {
    "residual": "args: {widths: [2, 4, 4], blocks: [1, 2, 1], deep_supervision: true}",
    "resenc": "name: 'own.py:resenc', args: {deep_supervision: true}",
    "segresnet": "name: 'monai.networks.nets:SegResNet', args: {out_channels: 3, init_filters: 2, norm: [group, {num_groups: 2}], blocks_down: [1, 1], blocks_up: [1]}",
    "dynunet": "name: 'monai.networks.nets:DynUNet', args: {spatial_dims: 3, out_channels: 3, kernel_size: [3, 3, 3], strides: [1, 2, 2], upsample_kernel_size: [2, 2], filters: [2, 4, 4], deep_supervision: true}",
    "plain": "args: {widths: [4, 4]}, norm: none",
}
MULTIPLES = {"resenc": [2, 4, 4], "segresnet": [2, 2, 2], "dynunet": [4, 4, 4]}


@pytest.fixture
def configure(run):
    write_volumes(Path())
    mask = nibabel.load("m0.nii.gz")
    (values := np.asarray(mask.dataobj).copy())[:, :2] = 255
    nibabel.save(nibabel.Nifti1Image(values, mask.affine), "m0.nii.gz")
    Path("own.py").write_text(NETS)

    def write(model="plain", data="", train=""):
        Path("seg.yaml").write_text(
            f"task: segmentation\ndata: {{table: volumes.csv, {data}}}\n"
            f"model: {{{MODELS.get(model, model)}}}\ntrain: {{epochs: 1, {train}}}\n"
        )
        return load_config(Path("seg.yaml"))

    return write


def opened(config):
    study = open_study(config, Problems(config.data.table), Ranks())[1]
    study, network = with_network(config, study, weights=True)
    for weight in network.objective.parameters():  # a residual branch starts at zero
        weight.data += 0.1 * torch.randn_like(weight)
    return study, network.objective.double()


def tensors(images):
    """The engine's own values of lazy images, in float64."""
    reader = torch.nn.Identity()
    reader.register_buffer("dtype", torch.zeros(1, dtype=torch.float64))
    return tuple(gigatrain.stream(reader)(image) for image in images)


def assert_tiles_change_nothing(objective, images):
    found = oracle.compare(objective, tensors(images), lazy=tuple(images), tile=10)
    assert found.error <= oracle.TOLERANCE, found.worst()
    assert any(min(sweep.grid) > 1 for sweep in found.plan.sweeps) and not found.plan.gathered


def first_case(study):
    return study.arguments(study.whole(study.dataset.cases[0]))


@pytest.mark.parametrize("model", ["residual", *MULTIPLES])
def test_networks_are_exact_on_odd_sizes(configure, model):
    study, objective = opened(configure(model))
    assert_tiles_change_nothing(objective, images := first_case(study))
    objective(*tensors(images))[0].backward()
    idle = [name for name, p in objective.named_parameters() if p.grad is None]
    assert not idle, "a head of the deep supervision has no loss"


@pytest.mark.parametrize("model", MULTIPLES)
def test_networks_train_and_predict_without_a_wrapper(configure, run, model):
    configure(model)
    run("fit seg.yaml")
    run("predict v1.nii.gz")
    assert nibabel.load("predictions/v1/mask.nii.gz").shape == (19, 21, 14)
    card = json.loads(Path("runs/seg/model/model.json").read_text())
    assert card["model"]["multiple"] == MULTIPLES[model]
    assert type(gigatrain.load("runs/seg").module).__module__.startswith(("monai", "dynamic"))


@pytest.mark.parametrize(
    ("name", "text"), [("halving", "returns the shape"), ("Flat", "own.py, line")]
)
def test_a_shape_error_is_one_line(configure, run, caplog, name, text):
    configure(f"name: 'own.py:{name}'")
    error = run("fit seg.yaml", fails=True)
    assert text in error.splitlines()[-1] and "Traceback" not in error + caplog.text


def test_each_scale_counts_half(configure):
    study, objective = opened(configure("residual"))
    x, labels = tensors(first_case(study))
    (fine, coarse), shrunk = objective.module(x), labels[..., ::2, ::2, :]  # one axis is thick
    each = [
        objective._loss(a, objective.outputs.truth(b), b != 255)
        for a, b in ((fine, labels), (coarse, shrunk))
    ]
    assert objective(x, labels)[0].item() == pytest.approx((2 * each[0] + each[1]).item() / 3)


def test_the_loss_of_regions(configure):
    study, objective = opened(configure("residual", "regions: {any: [1, 2], dark: 2}"))
    assert_tiles_change_nothing(objective, images := first_case(study))
    x, labels = tensors(images)
    logits, known = objective.eval().module(x)[0], labels[0, 0] != 255
    logits, truth = (
        logits[:, known],
        torch.stack([labels > 0, labels == 2])[:, 0, 0][:, known].double(),
    )
    dice = (2 * (logits.sigmoid() * truth).sum(1) + 1) / ((logits.sigmoid() + truth).sum(1) + 1)
    wanted = F.binary_cross_entropy_with_logits(logits, truth) + 1 - dice.mean()
    assert objective(x, labels)[0].item() == pytest.approx(wanted.item())


def test_nested_regions_become_classes():
    outputs = Overlapping([[1, 2, 3], [1, 3], [3]])
    logits = torch.tensor([(-1, -2, -3), (1, -2, -3), (3, 1, -1), (3, 2, 1), (-1, 4, -1.0)])
    assert outputs.labels(logits).ravel().tolist() == [0, 2, 1, 3, 1]


@pytest.mark.parametrize(
    "name", ["DiceCELoss", "DiceFocalLoss", "TverskyLoss", "GeneralizedDiceLoss"]
)
def test_losses_of_monai(configure, name):
    train = f"loss: 'monai.losses:{name}', loss_args: {{to_onehot_y: true}}"
    study, objective = opened(configure(train=train))
    assert_tiles_change_nothing(objective, first_case(study))
    if name == "DiceCELoss":
        x, labels = tensors(study.arguments(study.whole(study.dataset.cases[1])))
        wanted = DiceCELoss(to_onehot_y=True, softmax=True)(objective.module(x), labels)
        assert objective(x, labels)[0].item() == pytest.approx(wanted.item())


@pytest.mark.parametrize("name", ["noise", "blur", "brightness", "contrast", "low_resolution"])
def test_augmentations_are_exact(configure, monkeypatch, name):
    monkeypatch.setattr(augment, "_DEGRADED", 1)
    config = configure(data=f"augment: {{{name}: 0.8, rotate: 0, scale: 0, gamma: 0}}")
    study, objective = opened(config)
    batch = study.whole(study.dataset.cases[0])
    sample = study.augmenter(config)(batch.samples[0], np.random.default_rng(0))
    images, plain = study.arguments(Batch(batch.cases, (sample,))), study.arguments(batch)
    assert 0.01 < (images[0][:] - plain[0][:]).std() + abs((images[0][:] - plain[0][:]).mean()) < 1
    assert np.array_equal(images[1][:], plain[1][:])
    assert_tiles_change_nothing(objective, images)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_noise_and_blur_have_their_deviation_on_host_and_device(dtype):
    from scipy import ndimage

    source = InMemory((noise(2, 20, 40, 50) // 2 + 64).astype(dtype))
    blurred, noisy = Blurred(source, (0, 1.2, 0.6)), Perturbed(source, [1, 1], [0, 0], [5, 10], 7)
    wanted = ndimage.gaussian_filter(source[:] * 1.0, (0, 0, 1.2, 0.6), mode="nearest", truncate=3)
    assert abs(blurred[:] - wanted).max() <= 0.501
    added = noisy[:] * 1.0 - source[:]
    assert added.std((1, 2, 3)) == pytest.approx([5, 10], rel=0.02) and abs(added.mean()) < 0.1
    for axis in range(4):
        assert abs(np.corrcoef(added.ravel(), np.roll(added, 1, axis).ravel())[0, 1]) < 0.02
    for view in (blurred, noisy):
        have = view._need(region := ((2, 9), (0, 17), (30, 50)))
        values, device = (
            torch.from_numpy(source._read(have)),
            DeviceBackend(Transfer(torch.device("cpu"))),
        )
        assert np.array_equal(
            view._compute(values, have, region, device), view[:][:, 2:9, :17, 30:]
        )


def test_crops_come_in_batches_that_are_exact(configure):
    config = configure(
        "args: {widths: [4, 4]}, norm: batch", "crop: [24, 16, 16], crops: 3", "batch_size: 4"
    )
    study, objective = opened(config)
    sampler = Sampler(config, study)
    batches = [draws for step in sampler.steps(1, 0) for draws in step]
    assert list(map(len, batches)) == [4, 4, 1] and len({d for b in batches for d in b}) == 9
    images = study.arguments(batch := sampler.batch(1, batches[0]))
    x, labels = tensors(images)
    assert x.shape == labels.shape == (4, 1, 24, 16, 16) and (labels == 255).any()
    for k, sample in enumerate(batch.samples):
        own = study.task.arguments(sample, study.preprocessing)
        assert np.array_equal(x[k], own[0][:]) and np.array_equal(labels[k], own[1][:])
    assert_tiles_change_nothing(objective, images)


@pytest.mark.parametrize("share", [0, 1])
def test_crops_of_a_partly_annotated_slide_hold_labels(run, share):
    def box(name, x, y):
        ring = [[x, y], [x + 6, y], [x + 6, y + 6], [x, y + 6], [x, y]]
        shape = {"type": "Polygon", "coordinates": [ring]}
        return {
            "type": "Feature",
            "geometry": shape,
            "properties": {"classification": {"name": name}},
        }

    Path("a.geojson").write_text(json.dumps([box("tumour", 40, 30), box("background", 200, 120)]))
    Path("one.csv").write_text("image,mask\n0.tiff,a.geojson\n")
    Path("seg.yaml").write_text(
        "task: segmentation\ndata: {table: one.csv, outside: ignore, background: keep, "
        f"crop: [16, 24], crops: 28, crop_foreground: {share}}}\n"
    )
    study = opened(config := load_config(Path("seg.yaml")))[0]
    sampler = Sampler(config, study)
    samples = [s for (draws,) in sampler.steps(1, 0) for s in sampler.batch(1, draws).samples]
    held = [tuple(np.unique(sample.labels[:])) for sample in samples]
    assert len(held) == 28 and set(held) == ({(1, 255)} if share else {(0, 255), (1, 255)})
    assert {sample.labels.shape for sample in samples} == {(1, 16, 24)}


def test_a_run_on_crops_resumes_and_predicts_in_windows(configure, run):
    configure(
        data="crop: 12, crops: 2, regions: {any: [1, 2], dark: [2]}", train="images_per_step: 2"
    )
    run("fit seg.yaml")
    run("fit seg.yaml train.epochs=2")
    run("fit seg.yaml train.epochs=2 output=straight")
    assert all(torch.equal(v, weights("straight")[k]) for k, v in weights("runs/seg").items())
    assert {"val_dice_any", "val_dice_dark"} < rows("straight/metrics.csv")[0].keys()
    run("evaluate straight")
    run("evaluate straight --windows --largest")
    found = {row["metric"]: row["value"] for row in rows("straight/evaluation/val/metrics.csv")}
    assert float(found["dice"]) == pytest.approx(
        max(float(r["val_dice"]) for r in rows("straight/metrics.csv"))
    )
    assert rows("straight/evaluation/val-windows-largest/cases.csv")[0]["lesion_precision_any"]


def test_windows_are_those_of_monai():
    x, net = torch.randn(1, 1, 16, 24), torch.nn.Conv2d(1, 2, 5, padding=2).requires_grad_(False)
    options = Inference(windows=(8, 16))
    found = averaged(
        lambda i, *_: InMemory(net(torch.tensor(i[:])).numpy()), InMemory(x[0].numpy()), options
    )
    bell = [torch.exp(-0.5 * ((torch.arange(n) - (n - 1) / 2) / (n / 8)) ** 2) for n in (8, 16)]
    wanted = sliding_window_inference(x, (8, 16), 1, net, 0.5, roi_weight_map=torch.outer(*bell))
    assert np.allclose(found[:], wanted[0], atol=1e-5) and not np.allclose(
        wanted, net(x), atol=0.01
    )


def test_an_ensemble_with_mirroring_gives_the_mean_probability(configure, run, monkeypatch):
    configure(data="augment: {flip: [0, 2]}")
    for seed in range(2):
        run(f"fit seg.yaml train.seed={seed} output=r{seed}")
    line = "predict v1.nii.gz --model r0 --model r1"
    run(line)
    shares = []
    monkeypatch.setattr(Progress, "on_tile", lambda _, done, tiles, share: shares.append(share))
    run(f"{line} --mirror --probabilities --memory 400KiB")  # the first result is out of date
    assert shares == sorted(shares) and shares[0] < 0.25 and shares[-1] == pytest.approx(1)
    models = [gigatrain.load(f"r{seed}") for seed in range(2)]
    image = models[0]._model.open([Path("v1.nii.gz")], None, None, None)
    x = torch.tensor(image.normalized[:])[None]
    each = [
        m.module.cpu()(x.flip(a)).softmax(1).flip(a)
        for m in models
        for a in ((), (2,), (4,), (2, 4))
    ]
    wanted = image.pyramid.restore(InMemory(torch.cat(each).mean(0).detach().numpy()), None, False)[
        :
    ]
    found = nibabel.load("predictions/v1/probabilities.nii.gz").get_fdata()
    assert np.allclose(np.moveaxis(found, -1, 0), wanted, atol=1e-6)
    assert np.array_equal(nibabel.load("predictions/v1/mask.nii.gz").dataobj, found.argmax(-1))
    run(f"{line} --min-size 1000")
    assert not nibabel.load("predictions/v1/mask.nii.gz").get_fdata().any()
    assert not Path("predictions/v1/probabilities.nii.gz").exists()
    assert "one data.crop" in run(f"{line} --windows", fails=True)


def test_flags_for_masks_are_refused_elsewhere(run):
    run("fit run.yaml")
    assert "--mirror is for segmentation" in run("predict 0.tiff --mirror", fails=True)


@pytest.mark.parametrize("name", ["resnet10t", "densenet121"])
def test_an_inflated_backbone_sees_equal_slices_as_one(name):
    backbones = []
    for rank in (2, 3):
        torch.manual_seed(0)
        args = {"block_config": (1, 1)} if name == "densenet121" else {}
        backbones.append(make_backbone(name, args, 1, rank, False).for_images().eval())
    x = torch.randn(1, 1, 32, 32)
    flat, deep = backbones[0](x), backbones[1](x[:, :, None].expand(-1, -1, 320, -1, -1))
    assert torch.allclose(deep[:, :, deep.shape[2] // 2], flat, atol=1e-5) and flat.any()


def test_volumes_are_classified_by_a_resnet(configure, run):
    Path("c.yaml").write_text(
        "task: classification\ndata: volumes.csv\ntrain: {epochs: 1}\n"
        "model: {name: resnet18, pretrained: false, batchnorm: frozen, args: {channels: [4, 4, 4, 4]}}\n"
    )
    run("fit c.yaml")
    assert sum(
        gigatrain.load("runs/c").predict("v0.nii.gz").probabilities.values()
    ) == pytest.approx(1)
