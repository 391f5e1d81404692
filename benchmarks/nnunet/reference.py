"""nnunetv2 as the reference: its data sets, its short trainings and its predictions.

nnunetv2 reads its folders from the environment, so each function here runs in a process of its own.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
import PIL.Image

TRAINED, TESTED, _STEPS = 30, 8, 150  # cases, and steps of training
_CLASSES = {"labels": {"background": 0, "anterior": 1, "posterior": 2}}
_REGIONS = {
    "labels": {"background": 0, "whole": [1, 2], "posterior": 2},
    "regions_class_order": [1, 2],
    "overwrite_image_reader_writer": "NibabelIOWithReorient",
}


class Study(NamedTuple):
    dataset: str
    configuration: str
    patch: list[int] | None  # in place of the planner's, so that an image takes several windows
    tested: int = TESTED  # cases
    folds: int = 1
    planner: str = "ExperimentPlanner"


STUDIES = {
    "3D, two folds": Study("Dataset001_Plain", "3d_fullres", [32, 40, 32], 2, 2),
    "2D, by slice": Study("Dataset001_Plain", "2d", None, 3),
    "3D residual, regions": Study(
        "Dataset002_Thick", "3d_fullres", None, 3, planner="nnUNetPlannerResEncM"
    ),
    "2D, PNG files": Study("Dataset003_Pictures", "2d", [32, 32]),
}


def environment(folder: Path) -> dict[str, str]:
    names = {f"nnUNet_{name}": str(folder / name) for name in ("raw", "preprocessed", "results")}
    threads = os.environ.get("OMP_NUM_THREADS", "8")
    return names | {"nnUNet_n_proc_DA": "1", "nnUNet_def_n_proc": threads, "nnUNet_compile": "0"}


def _resampled(scan: Any, spacing: list[float], order: int) -> Any:
    from scipy import ndimage

    zoom = np.divide(scan.header.get_zooms(), spacing)
    values = ndimage.zoom(scan.get_fdata(dtype=np.float32), zoom, order=order)
    return nibabel.Nifti1Image(values, np.diag([*spacing, 1]))


def _stripped(scan: Any) -> Any:
    """The scan in a margin of zeros, as after skull stripping, and stored from left to right."""
    values = scan.get_fdata(dtype=np.float32)
    values[:4, :, :4] = 0
    padded = nibabel.Nifti1Image(np.pad(values, [(9, 5), (1, 2), (7, 8)]), scan.affine)
    return padded.as_reoriented([[0, -1], [1, 1], [2, 1]])


def write_datasets(source: Path, raw: Path) -> None:
    """Write three data sets from the hippocampus. Each has test images, some of them resampled."""
    suffix = "Tr" if (source / "imagesTr").exists() else ""
    paths = sorted((source / f"images{suffix}").glob("[!.]*.nii.gz"))[: TRAINED + TESTED]
    plain, thick, pictures = (raw / name for name in sorted({s.dataset for s in STUDIES.values()}))

    def save(folder: Path, name: str, content: Any) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            PIL.Image.fromarray(content.round().astype(np.uint8)).save(folder / f"{name}.png")
        else:
            nibabel.save(content, folder / f"{name}.nii.gz")

    for number, path in enumerate(paths):
        case, part = path.name.removesuffix(".nii.gz"), "Tr" if number < TRAINED else "Ts"
        for kind, order, name in (("images", 1, f"{case}_0000"), ("labels", 0, case)):
            scan: Any = nibabel.load(source / f"{kind}{suffix}" / path.name)
            save(plain, f"{kind}{part}/{name}", scan)
            save(thick, f"{kind}{part}/{name}", _stripped(_resampled(scan, [1, 3.5, 1], order)))
            if part == "Ts":
                other = _resampled(scan, [0.7, 0.8, 3], order)
                save(plain, f"{kind}Resampled/{name}", other)
                other = _stripped(_resampled(scan, [0.8, 2.7, 0.7], order))
                save(thick, f"{kind}Resampled/{name}", other)
            plane = scan.get_fdata()[scan.shape[0] // 2]
            save(pictures, f"{kind}{part}/{name}", plane * 255 / plane.max() if order else plane)
    for folder, notes in ((plain, _CLASSES), (thick, _REGIONS), (pictures, _CLASSES)):
        ending = ".png" if folder == pictures else ".nii.gz"
        notes = notes | {"channel_names": {"0": "MRI"}, "numTraining": TRAINED}
        (folder / "dataset.json").write_text(json.dumps(notes | {"file_ending": ending}))


def train(name: str) -> str:
    """Plan, preprocess and briefly train a study, at a quarter of the width. Returns its folder."""
    import torch
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.run.run_training import get_trainer_from_args

    study = STUDIES[name]
    number = [int(study.dataset[7:10])]
    api.extract_fingerprints(number, num_processes=1, clean=False, verbose=False)
    identifier = api.plan_experiments(number, study.planner)
    path = Path(os.environ["nnUNet_preprocessed"], study.dataset, f"{identifier}.json")  # noqa: SIM112
    plans = json.loads(path.read_text())
    own = plans["configurations"][study.configuration]
    own |= {"batch_size": 8 if study.configuration == "2d" else 2}
    own["patch_size"] = study.patch or own["patch_size"]
    settings = own["architecture"]["arch_kwargs"]
    settings["features_per_stage"] = [width // 4 for width in settings["features_per_stage"]]
    path.write_text(json.dumps(plans))
    api.preprocess(number, identifier, [study.configuration], [1])
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112  (no workers; the planner needs one)
    for fold in range(study.folds):
        torch.manual_seed(fold)
        np.random.seed(fold)
        trainer = get_trainer_from_args(
            *(study.dataset, study.configuration, fold, "nnUNetTrainerVanillaAdam", identifier),
            device=torch.device("cpu"),
        )
        trainer.num_epochs, trainer.num_val_iterations_per_epoch = 2, 1
        trainer.num_iterations_per_epoch = _STEPS // 2
        trainer.run_training()
    return trainer.output_folder_base


def predict(model: str, *folders: str) -> None:
    """Predict with nnU-Net's defaults, on the CPU and in one process.

    `folders` are pairs of a folder of images and one for their masks.
    """
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(model, None)
    for images, output in zip(folders[::2], folders[1::2], strict=True):
        Path(output).mkdir(parents=True, exist_ok=True)
        predictor.predict_from_files_sequential(images, output)


def write_large_model(trained: str, target: str) -> None:
    """A model for CT with 117 classes at 1.5 mm. It is narrow, and not trained."""
    import torch
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    plans = json.loads(Path(trained, "plans.json").read_text())
    own = plans["configurations"]["3d_fullres"]
    own |= {"patch_size": [128] * 3, "spacing": [1.5] * 3}
    own |= {"normalization_schemes": ["CTNormalization"], "use_mask_for_norm": [False]}
    plans["foreground_intensity_properties_per_channel"]["0"] = {
        "percentile_00_5": -1000, "percentile_99_5": 1000, "mean": 0, "std": 300
    }  # fmt: skip
    described = own["architecture"]
    described["arch_kwargs"] |= {
        "n_stages": 6,
        "features_per_stage": [4, 8, 16, 32, 40, 40],
        "kernel_sizes": [[3] * 3] * 6,
        "strides": [[1] * 3] + [[2] * 3] * 5,
        "n_conv_per_stage": [1] * 6,
        "n_conv_per_stage_decoder": [1] * 5,
    }
    torch.manual_seed(0)
    network = get_network_from_plans(*described.values(), 1, 118)
    # Random transposed convolutions would break the mask into millions of specks.
    torch.nn.init.zeros_(network.decoder.transpconvs[-1].weight)
    labels = {"background": 0} | {f"organ_{number}": number for number in range(1, 118)}
    dataset = {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"}
    checkpoint = {
        "network_weights": network.state_dict(),
        "init_args": {"configuration": "3d_fullres"},
        "trainer_name": "nnUNetTrainerNoMirroring",
        "inference_allowed_mirroring_axes": None,
    }
    Path(target, "fold_0").mkdir(parents=True)
    torch.save(checkpoint, Path(target, "fold_0", "checkpoint_final.pth"))
    Path(target, "plans.json").write_text(json.dumps(plans))
    Path(target, "dataset.json").write_text(json.dumps(dataset))


def write_large_scan(path: str, size: list[int]) -> None:
    """A CT of smooth random blobs, with voxels of 0.8×0.8×1 mm."""
    import torch

    torch.manual_seed(0)
    coarse = 300 * torch.randn(1, 1, *(side // 64 + 2 for side in size))
    values = torch.nn.functional.interpolate(coarse, tuple(size), mode="trilinear")[0, 0]
    Path(path).parent.mkdir(parents=True)
    nibabel.save(nibabel.Nifti1Image(values.short().numpy(), np.diag([0.8, 0.8, 1, 1])), path)
