"""Small segmentation studies in the current folder, and their training step in float64."""

from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import torch

import gigatrain
from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.engine import oracle
from gigatrain.train.opening import open_study
from gigatrain.train.step import build_step
from tests.support.files import write_volumes
from tests.support.project import rows

UNET = "task=segmentation model=unet model.args.widths=[4,8] train.lr=0.02"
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


def configure(model="plain", data="", train=""):
    """Write four volumes, of which the first has ignored voxels, and their config seg.yaml."""
    write_volumes(Path())
    mask = nibabel.load("m0.nii.gz")
    (values := np.asarray(mask.dataobj).copy())[:, :2] = 255
    nibabel.save(nibabel.Nifti1Image(values, mask.affine), "m0.nii.gz")
    Path("own.py").write_text(NETS)
    Path("seg.yaml").write_text(
        f"task: segmentation\ndata: {{table: volumes.csv, {data}}}\n"
        f"model: {{{MODELS.get(model, model)}}}\ntrain: {{epochs: 1, {train}}}\n"
    )
    return load_config(Path("seg.yaml"))


def step_of(config):
    """The step that `fit` would run, in float64 and with no weight at zero."""
    job = Job(device=torch.device("cpu"))
    study = open_study(config, job)
    step = build_step(study, job.session(config.memory, None))
    if config.data.crop:
        step.study.find_labels()
    for weight in step.module.parameters():  # a residual branch starts at zero
        weight.data += 0.1 * torch.randn_like(weight)
    step.module.double()
    step.set_mode(training=True)
    return step


def images_of(step, batch):
    """The lazy images that the step's module takes for a batch."""
    (call,) = step.calls(batch, training=True)
    return call.images


def inputs_of(step, number=0):
    """The same for one whole case."""
    return images_of(step, step.study.whole(step.study.dataset.cases[number]))


def tensors(images):
    """The engine's own values of lazy images, in float64."""
    reader = torch.nn.Identity()
    reader.register_buffer("dtype", torch.zeros(1, dtype=torch.float64))
    return tuple(gigatrain.stream(reader)(image) for image in images)


def assert_tiles_change_nothing(objective, images):
    found = oracle.compare(objective, tensors(images), lazy=tuple(images), tile=10)
    assert found.error <= oracle.TOLERANCE, found.worst()
    assert any(min(sweep.grid) > 1 for sweep in found.plan.sweeps) and not found.plan.gathered


def write_masks(foreground=255):
    for i in range(6):
        mask = np.zeros(gigatrain.open(f"{i}.tiff").shape[1:], np.uint8)
        mask[20:110, 30:130] = foreground
        PIL.Image.fromarray(mask).save(f"{i}.tiff.png")
    return "data.mask={image}.png"


def losses(run):
    return [
        float(row[key]) for row in rows(f"{run}/metrics.csv") for key in ("train_loss", "val_loss")
    ]
