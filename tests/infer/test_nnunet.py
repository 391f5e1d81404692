"""nnU-Net's results folders predict as nnU-Net does, which is written out in `support.nnunet`."""

import json
import pickle
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import PIL.Image
import pytest
import tifffile
from scipy import ndimage

import gigatrain
from gigatrain.data.cases import Case, ImageFiles
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.images.storage.arrays import InMemory, OnDisk
from gigatrain.images.views.splines import Interpolated
from gigatrain.infer.ensemble import load_model
from gigatrain.infer.finding import Stated, find_cases
from gigatrain.infer.flags import MaskFlags
from gigatrain.infer.model import prediction_memory
from gigatrain.models.weights import read_state
from gigatrain.store.nnunet_plans import is_stock_trainer
from gigatrain.store.run import Run
from tests.support.nnunet import ORGANS, REGIONS, Results, body, read_scan, save_scan
from tests.support.project import rows


def predicted(folder, *paths, memory=None, **flags):
    """The mask and the probabilities, in the axes of the file."""
    model = load_model(Run.open(folder).members)
    model.options = MaskFlags(probabilities=True, **flags).for_model(model)
    opened = model.open(Case(0, (ImageFiles(paths),)))
    result = model.predict(opened, model.session(Job(), prediction_memory(memory)))
    restored = opened.images[0].restored
    return restored(result.prediction.image, True)[0], restored(result.probabilities, False)[:]


def assert_same(ours, theirs):
    assert len(np.unique(theirs[0])) > 1
    np.testing.assert_allclose(ours[1], theirs[1], atol=5e-5)
    assert (ours[0] != theirs[0]).sum() <= 1  # a near tie may round either way


def reversed_axes(mask, probabilities):
    return mask.T, np.moveaxis(probabilities.T, -1, 0)


@pytest.mark.parametrize("order", [0, 1, 3])
def test_interpolation_is_scipys_in_every_region(order):
    values = np.random.default_rng(0).normal(size=(1, 5, 61, 9)).astype(np.float32)
    view = Interpolated(InMemory(values), (13, 25, 9), [order] * 3)
    zoom = (13 / 5, 25 / 61, 1)
    expected = ndimage.zoom(values[0], zoom, order=order, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(view[0], expected, atol=1e-5)
    assert np.array_equal(view[:, 3:7, 11:13], view[:][:, 3:7, 11:13])


VOLUMES = {
    "padded, mirrored": ({"mirror": (0, 2)}, (1, 1, 1)),
    "cubic, CT": ({"channels": ["CT"]}, (1.5, 0.75, 1.25)),
    "thick slices, transposed": ({"transpose": (2, 0, 1)}, (0.75, 2.5, 0.75)),
    "to thick slices, masked": ({"spacing": [3.5, 1, 1], "use_mask_for_norm": [True]}, (2, 1, 1.5)),
    "residual, regions": ({"residual": True, "dataset": REGIONS}, (1, 1.25, 1)),
    "folds, more classes than features": ({"folds": (0, 3), "dataset": ORGANS}, (1, 1, 1.25)),
    "folds": ({"folds": (0, 1), "channels": ["RescaleTo01"]}, (1, 1, 1)),
    "2D": (
        {"patch": (12, 8), "mirror": (0,), "transpose": (1, 0, 2), "residual": True},
        (1, 4, 1.5),
    ),
}


@pytest.mark.parametrize("name", VOLUMES)
def test_volumes_are_predicted_as_by_nnunet(name, tmp_path):
    settings, spacing = VOLUMES[name]
    results, values = Results(tmp_path / "model", **settings), body((7, 9, 11))
    scan = save_scan(tmp_path / "scan.nii.gz", values[0], spacing, signs=(1, -1, -1))
    assert_same(reversed_axes(*predicted(results.path, scan)), results.predict(values, spacing))


def test_a_reader_that_reorients_does_not_go_by_the_files_axes(tmp_path):
    results, values = Results(tmp_path / "model", reader="NibabelIOWithReorient"), body((7, 9, 8))
    upright = nibabel.load(save_scan(tmp_path / "ras.nii", values[0], (1, 1, 1.5)))
    nibabel.save(upright.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "turned.nii")
    mask = gigatrain.load(results.path).predict(tmp_path / "turned.nii").image[0]
    assert np.array_equal(mask, results.predict(values, (1, 1, 1.5))[0])


def test_channels_come_from_numbered_files_of_any_format(tmp_path):
    results = Results(tmp_path / "model", channels=["CT", "ZScore"], use_mask_for_norm=[True] * 2)
    values, header = body((7, 9, 8), 2), {"space": "LPS", "space directions": np.diag([1.5, 1, 1])}
    values[0, 4, 2:5] = 0  # which the other channel keeps inside the body
    (tmp_path / "scans").mkdir()
    for number, channel in enumerate(values):
        nrrd.write(str(tmp_path / f"scans/a_{number:04}.nrrd"), channel.T, header)
    (case,) = find_cases([tmp_path / "scans"], Run.open(results.path), tmp_path / "out", Stated())
    assert_same(predicted(results.path, *case.paths), results.predict(values, (1, 1, 1.5)))


def test_a_colour_picture_is_one_file(tmp_path):
    results = Results(
        tmp_path / "model", patch=(12, 8), channels=["RGBTo01"] * 3, reader="NaturalImage2DIO"
    )
    values = body((5, 15, 11), 3)[:, 4:5].astype(np.uint8)
    PIL.Image.fromarray(values[:, 0].transpose(1, 2, 0)).save(path := tmp_path / "a_0000.png")
    (case,) = find_cases([path], Run.open(results.path), tmp_path / "out", Stated())
    mask, probabilities = results.predict(values, (999, 1, 1))
    assert_same(predicted(results.path, *case.paths), (mask[0], probabilities[:, 0]))


def test_a_tiff_has_its_spacing_beside_it(tmp_path):
    results, values = Results(tmp_path / "model", reader="Tiff3DIO"), body((6, 9, 8))
    tifffile.imwrite(path := tmp_path / "a_0000.tif", values[0], metadata={"axes": "ZYX"})
    (tmp_path / "a.json").write_text('{"spacing": [1.5, 1, 1]}')
    assert_same(predicted(results.path, path), results.predict(values, (1.5, 1, 1)))


def test_tiles_change_nothing_and_the_logits_are_never_stored(tmp_path, monkeypatch):
    results, values = Results(tmp_path / "model", ORGANS, patch=(16, 24, 24)), body((16, 24, 30))
    scan, stored, create = save_scan(tmp_path / "a.nii", values[0], (1, 1, 1)), [], OnDisk.__init__
    monkeypatch.setattr(OnDisk, "__init__", lambda *a, **k: stored.append(a[1]) or create(*a, **k))
    ours = predicted(results.path, scan, memory="400KiB")
    assert_same(reversed_axes(*ours), results.predict(values, (1, 1, 1)))
    assert (3, 16, 24, 24) in stored  # only a window that is tiled goes to a file
    assert max(shape[0] for shape in stored) == 3


def test_mirroring_and_windows_can_be_turned_off(tmp_path):
    results, values = Results(tmp_path / "model", patch=(4, 8), mirror=(0, 1)), body((5, 8, 12))
    scan = save_scan(tmp_path / "a.nii", values[0], (1, 1, 1))
    ours = predicted(results.path, scan, mirror=False, whole=True)
    results.mirror, results.settings["patch_size"] = (), [8, 12]
    assert_same(reversed_axes(*ours), results.predict(values, (1, 1, 1)))


def test_early_plans_describe_the_same_network(tmp_path):
    results, values = Results(tmp_path / "model"), body((6, 9, 8))
    expected, given = results.predict(values, (1, 1, 1)), results.settings.pop("architecture")
    results.settings |= {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 3,
        "unet_max_num_features": 4,
        "n_conv_per_stage_encoder": [1, 1, 1],
        "n_conv_per_stage_decoder": [1, 1],
        "conv_kernel_sizes": given["arch_kwargs"]["kernel_sizes"],
        "pool_op_kernel_sizes": given["arch_kwargs"]["strides"],
    }
    results.save()
    scan = save_scan(tmp_path / "a.nii", values[0], (1, 1, 1))
    assert_same(reversed_axes(*predicted(results.path, scan)), expected)


def test_folds_are_chosen_as_by_nnunet(tmp_path, caplog):
    def weights(path):
        return [run.weights_file.relative_to(folder).as_posix() for run in Run.open(path).members]

    results = Results(folder := tmp_path / "Dataset001" / "model", folds=(0, 1, 2, "all"))
    (folder / "fold_1/checkpoint_final.pth").rename(best := folder / "fold_1/checkpoint_best.pth")
    both = ["fold_0/checkpoint_final.pth", "fold_2/checkpoint_final.pth"]
    assert weights(folder) == weights(folder.parent) == both
    assert "fold_1 is left out" in caplog.text
    assert weights(best) == ["fold_1/checkpoint_best.pth"]
    assert weights(folder / "fold_2") == both[1:]
    assert read_state(best).keys() == results.networks[1].state_dict().keys()
    for name in both:
        (folder / name).unlink()
    assert weights(folder) == ["fold_all/checkpoint_final.pth"]
    (folder / "fold_all/checkpoint_final.pth").unlink()
    with pytest.raises(Error, match=r"name a checkpoint: .*checkpoint_best\.pth"):
        Run.open(folder)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("settings", {"previous_stage": "3d_lowres"}, "cascade, which takes masks of 3d_lowres"),
        ("settings", {"preprocessor_name": "Mine"}, "preprocessor Mine"),
        ("settings", {"normalization_schemes": ["Mine"]}, "normalisation Mine"),
        ("settings", {"resampling_fn_data": "resample_torch"}, "function resample_torch"),
        ("settings", {"resampling_fn_data_kwargs": {"order": 5}}, "'order': 5"),
        ("settings", {"resampling_fn_probabilities_kwargs": {"order": 3}}, "'order': 3"),
        ("settings", {"inherits_from": "own"}, "configuration own"),
        ("settings", {"spacing": [1, 0, 1]}, "not as nnU-Net v2 writes it"),
        ("plans", {"image_reader_writer": "MyIO"}, "reader MyIO"),
        ("plans", {"label_manager": "Mine"}, "label manager Mine"),
        ("dataset", {"labels": {"background": 0, "a": 1, "b": 3}}, r"labels \[0, 1, 3\]"),
        ("dataset", {"labels": REGIONS["labels"]}, "regions_class_order"),
        ("dataset", {"labels": {"background": 0, "a": 1}}, "final.pth does not fit the network"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(part, change, message, tmp_path):
    results = Results(tmp_path)
    getattr(results, part).update(change)
    results.save()
    with pytest.raises(Error, match=message):
        gigatrain.load(tmp_path)


def test_only_a_foreign_trainer_is_warned_of(tmp_path, caplog):
    stock = "nnUNetTrainer_4000epochs_NoMirroring nnUNetTrainer_DASegOrd0 nnUNetTrainerAdam3en4"
    assert all(map(is_stock_trainer, stock.split()))
    results = Results(tmp_path)
    results.save_checkpoint(0, results.networks[0], trainer_name="nnUNetTrainerUMamba")
    Run.open(tmp_path)
    assert "nnUNetTrainerUMamba" in caplog.text


class _MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


def test_no_code_of_a_checkpoint_runs(tmp_path):
    results = Results(tmp_path)
    results.save_checkpoint(0, results.networks[0], logging=_MakesFolder(tmp_path / "ran"))
    with pytest.raises(Error, match="holds Python objects"):
        gigatrain.load(tmp_path, trust_code=True)
    assert not (tmp_path / "ran").exists()
    for damaged in (b"", results.path.joinpath("plans.json").read_bytes(), pickle.dumps({})):
        (tmp_path / "fold_0/checkpoint_final.pth").write_bytes(damaged)
        with pytest.raises(Error, match="cannot be read"):
            gigatrain.load(tmp_path)


@pytest.mark.parametrize("key", ["network_class_name", "nonlin"])
def test_an_unknown_class_is_imported_only_if_trusted(key, tmp_path, monkeypatch):
    results, values = Results(tmp_path / "model"), body((6, 9, 8))
    described = results.settings["architecture"]
    place = described if key in described else described["arch_kwargs"]
    module, _, name = place[key].rpartition(".")
    code = f"open('imported', 'w').close()\nfrom {module} import {name} as Mine\n"
    (tmp_path / f"my_{key}.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    place[key] = f"my_{key}.Mine"
    results.save()
    with pytest.raises(Error, match=rf"import my_{key}\.Mine.*--trust-code"):
        gigatrain.load(results.path)
    assert not Path("imported").exists()
    model = gigatrain.load(results.path, trust_code=True)
    mask = model.predict(save_scan(tmp_path / "a.nii", values[0], (1, 1, 1))).image[0]
    assert np.array_equal(mask, results.predict(values, (1, 1, 1))[0])


@pytest.mark.slow
def test_the_commands_take_the_folder(run):
    results, values = Results(Path("model"), folds=(0, 1), mirror=(1,)), body((7, 9, 8))
    mask, probabilities = results.predict(values, (1, 1.5, 1))
    save_scan(Path("a_0000.nii.gz"), values[0], (1, 1.5, 1))
    save_scan(Path("a.nii.gz"), mask.astype(np.uint8), (1, 1.5, 1))
    Path("scans.csv").write_text("image,mask\na_0000.nii.gz,a.nii.gz\n")
    run("predict scans.csv --model model")
    assert np.array_equal(read_scan("predictions/a_0000/mask.nii.gz"), mask)
    best = max(float(row["score"]) for row in rows("predictions/a_0000/findings.csv"))
    assert best == pytest.approx(probabilities.max(0)[mask > 0].max(), abs=1e-3)
    assert "--data" in run("evaluate model", fails=True)
    assert "does not list the cases" in run("evaluate model --data scans.csv")
    assert float(rows("model/evaluation/scans/cases.csv")[0]["dice"]) == 1
    report = json.loads(run("estimate-memory --model model --size 20x30x30 --json"))
    assert report["model"] == "nnunet"
