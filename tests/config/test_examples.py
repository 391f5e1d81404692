"""Every file in configs/ trains, on a small imitation of its data."""

import json
import shutil
import zlib
from pathlib import Path

import PIL.Image
import pytest
import yaml

from tests.support.files import write_volumes, write_xray
from tests.support.marks import slow_except
from tests.support.project import rows
from tests.support.slides import noise, write_slide

CONFIGS = Path(__file__).parents[2] / "configs"
NAMES = sorted(path.stem for path in CONFIGS.glob("*.yaml"))


def slide(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_slide(Path(path), noise(140, 160, 3, seed=zlib.crc32(path.encode())))  # no copies


def table(name, header, lines):
    Path(name).write_text("\n".join([header, *lines]))


def panda():
    for i in range(6):
        slide(f"train_images/00{i}e5.tiff")
    lines = (f"00{i}e5,radboud,{i % 3},3+4" for i in range(6))
    table("train.csv", "image_id,data_provider,isup_grade,gleason_score", lines)
    return "val_kappa", 6


def camelyon17():
    lines = []
    for i, stage in enumerate(("negative", "itc", "micro", "macro")):
        slide(f"images/patient_00{i}_node_0.tif"), slide(f"images/patient_00{i}_node_1.tif")
        lines += [
            f"patient_00{i}.zip,pN0",
            *(f"patient_00{i}_node_{n}.tif,{stage}" for n in (0, 1)),
        ]
    table("stage_labels.csv", "patient,stage", lines)
    return "val_auc", 8


def rsna_mammography():
    lines = [f"{i // 4},{i},{'LR'[i % 2]},CC,{int(i % 2 and i < 8)}" for i in range(16)]
    for i in range(16):
        write_xray(Path(f"train_images/{i // 4}/{i}.dcm"), 16 * noise(60, 50, seed=i).astype(int))
    table("train.csv", "patient_id,image_id,laterality,view,cancer", lines)
    return "val_auc", 16


def cbis_ddsm():
    kinds = "BENIGN", "BENIGN_WITHOUT_CALLBACK", "MALIGNANT", "MALIGNANT"
    for i in range(4):
        write_xray(Path(f"Mass_P_{i}/1.3.6/000000.dcm"), 16 * noise(60, 50, seed=i).astype(int))
    lines = [
        f'P_{i},{kind},"Mass_P_{i}/1.3.6/000000.dcm\n"'
        for i, kind in (*enumerate(kinds), (3, "BENIGN"))
    ]
    table("mass_case_description_train_set.csv", "patient_id,pathology,image file path", lines)
    return "val_auc", 4


def chexpert():
    findings, lines = yaml.safe_load((CONFIGS / "chexpert.yaml").read_text())["data"]["label"], []
    for i in range(12):
        path = Path(f"train/patient{i // 2:05}/study{i % 2}/view1_frontal.jpg")
        path.parent.mkdir(parents=True)
        PIL.Image.fromarray(noise(60, 50, seed=i)).save(path)
        cells = [("1.0", "0.0")[i % 2], *(("-1.0", "", "0.0")[(i + k) % 3] for k in range(13))]
        lines.append(",".join([f"{Path.cwd().name}/{path}", "Female", *cells]))
    table("train.csv", ",".join(["Path", "Sex", *findings]), lines)
    return "val_auc", 12


def hippocampus():
    write_volumes(Path())
    return "val_dice", 4, "data.table=volumes.csv"


def slide_segmentation():
    ring = [[30, 30], [110, 30], [110, 100], [30, 100], [30, 30]]
    feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    feature["properties"] = {"classification": {"name": "Tumor"}}
    Path("a.geojson").write_text(json.dumps(feature))
    lines = (f"{i}.tiff,{'a.geojson' * (i > 0)},{'val' if i == 3 else 'train'}" for i in range(4))
    table("slides.csv", "image,mask,split", lines)
    return "val_dice", 4


def paired_translation():
    table("pairs.csv", "image,target", (f"{i}.tiff,{i}.tiff" for i in range(3)))
    return "val_psnr", 3, "model.args.width=2 translation.critic_width=2"


def cyclegan():
    table("pairs.csv", "image,target", ("0.tiff,2.tiff", "1.tiff,3.tiff", ",4.tiff"))
    return "val_cycle_mae", 3, "model.args.width=2 translation.critic_width=2 data.crop=64"


def slides():
    return "val_auc", 6


own_network = slides


def encoder_frozen():
    return "val_auc", 6, "model.args.depth=1 model.args.embed_dim=24 model.args.num_heads=2"


encoder_lora = encoder_full = encoder_frozen


@pytest.mark.parametrize("name", slow_except(NAMES, "slides"))
def test_example(name, run):
    for path in CONFIGS.glob(f"{name}.*"):
        shutil.copy(path, ".")
    metric, cases, *overrides = globals()[name]()
    run(
        f"fit {name}.yaml train.epochs=1 model.pretrained=false model.batchnorm=frozen {' '.join(overrides)}"
    )
    assert rows(f"runs/{name}/metrics.csv")[0][metric]
    assert len(rows(f"runs/{name}/splits.csv")) == cases
