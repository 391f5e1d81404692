"""Small results folders in nnU-Net v2's format, and its prediction written out on whole arrays."""

import itertools
import json
import pydoc

import nibabel
import numpy as np
import torch
from scipy import ndimage

LIBRARY = "dynamic_network_architectures.architectures.unet"
CLASSES = {"labels": {"background": 0, "liver": 1, "spleen": 2}}
ORGANS = {"labels": {"background": 0} | {f"organ {n}": n for n in range(1, 12)}}
REGIONS = {
    "labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3, "ignore": 4},
    "regions_class_order": [1, 2, 3],
}
WINDOW = {"percentile_00_5": 20.0, "percentile_99_5": 90.0, "mean": 50.0, "std": 15.0}


def _architecture(rank, residual):
    arguments = {
        "n_stages": 3,
        "features_per_stage": [3, 4, 4],
        "kernel_sizes": [[3] * rank] * 3,
        "strides": [[1] * rank, [2] * rank, [1] + [2] * (rank - 1)],
        "n_blocks_per_stage" if residual else "n_conv_per_stage": [1, 1, 1],
        "n_conv_per_stage_decoder": [1, 1],
        "conv_bias": True,
        "conv_op": f"torch.nn.modules.conv.Conv{rank}d",
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{rank}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "network_class_name": f"{LIBRARY}.{'ResidualEncoder' if residual else 'PlainConv'}UNet",
        "arch_kwargs": arguments,
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


class Results:
    """A results folder with random weights. Further keywords are settings of its configuration."""

    def __init__(
        self, path, dataset=CLASSES, folds=(0,), patch=(6, 12, 8), mirror=(), residual=False,
        channels=("ZScore",), reader="SimpleITKIO", transpose=(0, 1, 2), **settings,
    ):  # fmt: skip
        self.path, self.mirror, self.networks = path, mirror, []
        flat = reader == "NaturalImage2DIO"
        self.dataset = dataset | {"channel_names": {str(k): c for k, c in enumerate(channels)}}
        resampling = {"is_seg": False, "order_z": 0, "force_separate_z": None}
        self.settings = {
            "preprocessor_name": "DefaultPreprocessor",
            "patch_size": list(patch),
            "spacing": [1.0] * len(patch),
            "normalization_schemes": [f"{name}Normalization" for name in channels],
            "use_mask_for_norm": [False] * len(channels),
            "resampling_fn_data": "resample_data_or_seg_to_shape",
            "resampling_fn_data_kwargs": resampling | {"order": 3},
            "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
            "resampling_fn_probabilities_kwargs": resampling | {"order": 1},
            "architecture": _architecture(len(patch), residual),
        } | settings
        self.plans = {
            "original_median_spacing_after_transp": [999 if flat else 1, 1, 1],
            "original_median_shape_after_transp": [1 if flat else 10, 10, 10],
            "image_reader_writer": reader,
            "transpose_forward": list(transpose),
            "configurations": {"base": self.settings, "own": {"inherits_from": "base"}},
            "foreground_intensity_properties_per_channel": dict.fromkeys("0123", WINDOW),
        }
        for seed, fold in enumerate(folds):
            (path / f"fold_{fold}").mkdir(parents=True)
            self.networks.append(self._network(seed))
            self.save_checkpoint(fold, self.networks[-1])
        self.save()

    def save(self):
        (self.path / "plans.json").write_text(json.dumps(self.plans))
        (self.path / "dataset.json").write_text(json.dumps(self.dataset))

    def save_checkpoint(self, fold, network, name="final", **more):
        content = {
            "network_weights": network.state_dict(),
            "logging": {"mean_fg_dice": [np.float32(0.5)], "losses": [np.ones(2)]},
            "_best_ema": np.float64(0.5),
            "init_args": {"configuration": "own", "device": torch.device("cuda")},
            "trainer_name": "nnUNetTrainer",
            "inference_allowed_mirroring_axes": self.mirror or None,
        }
        torch.save(content | more, self.path / f"fold_{fold}" / f"checkpoint_{name}.pth")

    def _network(self, seed):
        torch.manual_seed(100 + seed)
        described = self.settings["architecture"]
        arguments = dict(described["arch_kwargs"])
        for key in described["_kw_requires_import"]:
            arguments[key] = arguments[key] and pydoc.locate(arguments[key])
        count = len(self.dataset.get("regions_class_order", self.dataset["labels"]))
        network = pydoc.locate(described["network_class_name"])(
            input_channels=len(self.dataset["channel_names"]), num_classes=count, **arguments
        )
        # Centre the logits, so that every class has pixels.
        logits = network(
            torch.randn(1, len(self.dataset["channel_names"]), *self.settings["patch_size"])
        )
        network.decoder.seg_layers[-1].bias.data -= logits.detach()[0].flatten(1).mean(1)
        return network.eval()

    def logits(self, values, spacing):
        """The logits of an array (C, Z, Y, X) as nnU-Net's reader gives it, and its cropped box."""
        order, settings = self.plans["transpose_forward"], self.settings
        values = values.astype(float).transpose(0, *np.add(order, 1))
        inside = ndimage.binary_fill_holes(values.any(0))
        (box,) = ndimage.find_objects(inside.astype(int))
        values, inside = values[:, *box], inside[box]
        rules = zip(settings["normalization_schemes"], settings["use_mask_for_norm"], strict=True)
        values = [_normalised(c, *rule, inside) for c, rule in zip(values, rules, strict=True)]
        before = np.take(spacing, order)
        after = np.array([*before[: 3 - len(settings["spacing"])], *settings["spacing"]])
        shape = np.round(before / after * inside.shape).astype(int)
        resized = np.stack([_resized(channel, shape, before, after, 3) for channel in values])
        logits = np.mean([self._in_windows(net, resized) for net in self.networks], 0)
        return np.stack([_resized(c, inside.shape, after, before, 1) for c in logits]), box

    def predict(self, values, spacing):
        """The mask and the probabilities, in the axes of `values`."""
        logits, box = self.logits(values, spacing)
        order, logits = self.plans["transpose_forward"], torch.from_numpy(logits)
        mask = np.zeros(np.take(values.shape[1:], order), int)
        probabilities = np.zeros((len(logits), *mask.shape))
        if painted := self.dataset.get("regions_class_order"):
            probabilities[:, *box] = logits.sigmoid().numpy()
            for region, label in zip(probabilities, painted, strict=True):
                mask[region > 0.5] = label
        else:
            probabilities[0] = 1
            probabilities[:, *box] = logits.softmax(0).numpy()
            mask = probabilities.argmax(0)
        back = np.argsort(order)
        return mask.transpose(back), probabilities.transpose(0, *back + 1)

    @torch.no_grad()
    def _in_windows(self, network, values):
        patch, shape = self.settings["patch_size"], np.array(values.shape[1:])
        window = np.array([1] * (3 - len(patch)) + patch)
        extra = np.maximum(window - shape, 0)
        values = np.pad(values, [(0, 0), *zip(extra // 2, extra - extra // 2, strict=True)])
        peak = np.zeros(window)
        peak[*window // 2] = 1
        weight = ndimage.gaussian_filter(peak, window / 8, mode="constant")
        rooms = shape + extra - window
        counts = np.ceil(rooms / (window / 2)).astype(int) + 1
        starts = [sorted({round(r * k / max(n - 1, 1)) for k in range(n)}) for r, n in zip(rooms, counts, strict=True)]  # fmt: skip
        total = np.zeros((network.decoder.seg_layers[-1].out_channels, *values.shape[1:]))
        weights = np.zeros(values.shape[1:])
        for start in itertools.product(*starts):
            place = tuple(map(slice, start, start + window))
            x = torch.tensor(values[:, *place]).float().reshape(1, -1, *patch)
            for chosen in itertools.product((0, 1), repeat=len(self.mirror)):
                axes = [axis + 2 for axis in itertools.compress(self.mirror, chosen)]
                total[:, *place] += weight * network(x.flip(axes)).flip(axes).numpy().reshape(-1, *window)  # fmt: skip
                weights[place] += weight
        return (total / weights)[:, *map(slice, extra // 2, extra // 2 + shape)]


def _normalised(values, scheme, masked, inside):
    if scheme.startswith("CT"):
        return (values.clip(20, 90) - 50) / 15
    if scheme.startswith("RGB"):
        return values / 255
    if scheme.startswith("Rescale"):
        return (values - values.min()) / np.ptp(values)
    inside = inside | (not masked)
    return (values - values[inside].mean()) / values[inside].std() * inside


def _resized(values, shape, before, after, order):
    def zoomed(array, shape, order):
        zoom = np.divide(shape, array.shape)
        result = ndimage.zoom(array, zoom, order=order, mode="nearest", grid_mode=True)
        return result.clip(array.min(), array.max())

    thick = [spacing.argmax() for spacing in (before, after) if spacing.max() > 3 * spacing.min()]
    if not thick:
        return zoomed(values, shape, order)
    planes = [
        zoomed(p, np.delete(shape, thick[0]), order) for p in np.moveaxis(values, thick[0], 0)
    ]
    return zoomed(np.stack(planes, thick[0]), shape, 0)


def body(shape, channels=1, seed=0):
    """Values (C, Z, Y, X) in a margin of zeros, with zeros at a corner and in two cavities.

    The second cavity touches the outside only at an edge, which does not connect it.
    """
    values = np.random.default_rng(seed).integers(1, 120, (channels, *shape)).astype(np.int16)
    values[:, :2, :2, :2] = values[:, 1, 2, 2] = values[:, -3, -4:-2, -4:-2] = 0
    return np.pad(values, [(0, 0), (1, 0), (2, 1), (0, 3)])


def save_scan(path, values, spacing, signs=(1, 1, 1)):
    """Write an array (Z, Y, X) as NIfTI. With a sign of -1, an axis runs to I, P or L."""
    affine = np.diag([*np.multiply(spacing, signs)[::-1], 1])
    nibabel.save(nibabel.Nifti1Image(values.T, affine), path)
    return path


def read_scan(path):
    return np.asarray(nibabel.load(path).dataobj).T
