"""Parsing of model names and factories, and the paths in them."""

import subprocess
import sys
from pathlib import Path

import pytest

from gigatrain.config.model_names import (
    Architecture,
    BuiltIn,
    Factory,
    HubRepository,
    LocalFolder,
    PresetName,
    TimmRepository,
    absolute_name,
    parse_code,
    parse_model_name,
    portable_name,
)
from gigatrain.config.presets import PRESETS

UNI = PRESETS["uni"]
NAMES = {
    "tiny": BuiltIn("tiny"),
    "pooling": BuiltIn("pooling"),
    "resnet18": Architecture("resnet18"),
    "resnet50.a1_in1k": Architecture("resnet50.a1_in1k"),
    "UNI": PresetName(UNI, "MahmoodLab/uni"),
    "MahmoodLab/UNI": PresetName(UNI, "MahmoodLab/UNI"),
    "hf-hub:MahmoodLab/uni@v2": PresetName(UNI, "MahmoodLab/uni@v2"),
    "hf-hub:lab/net": TimmRepository("lab/net"),
    "hf_hub:lab/net@v2": TimmRepository("lab/net@v2"),
    "lab/net@v2": HubRepository("lab/net@v2"),
    "/models/uni": LocalFolder(Path("/models/uni")),
    "./tiny": LocalFolder(Path("tiny")),
    "/code/net.py:make": Factory("/code/net.py", "make"),
    "lab.nets:Net": Factory("lab.nets", "Net"),
    "uni:make": Factory("uni", "make"),
}


@pytest.mark.parametrize("name", NAMES)
def test_each_kind_of_name(name):
    assert parse_model_name(name) == NAMES[name]


def test_parsing_imports_no_network_library():
    code = f"""
import sys
from gigatrain.config.model_names import parse_model_name
for name in {list(NAMES)}:
    parse_model_name(name)
assert not sys.modules.keys() & {{"torch", "timm"}}
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_a_factory_in_a_file_has_a_path():
    assert parse_code("focal") is None
    assert parse_code("lab.losses:make").path is None
    factory = parse_code("run 12:30/loss.py:make")
    assert (factory.path, factory.function) == (Path("run 12:30/loss.py"), "make")


@pytest.mark.parametrize(
    ("name", "absolute", "portable"),
    [
        ("net.py:make", "/study/net.py:make", "net.py:make"),
        ("..\\code\\net.py:make", "/code/net.py:make", "../code/net.py:make"),
        ("/code/net.py:make", "/code/net.py:make", "../code/net.py:make"),
        ("./vit", "/study/vit", "./vit"),
        ("/models/vit/", "/models/vit", "../models/vit"),
    ],
)
def test_paths_become_absolute_and_relative_again(name, absolute, portable):
    base = Path("/study")
    assert absolute_name(name, base) == absolute
    assert portable_name(absolute, base) == portable
    assert absolute_name(portable, base) == absolute


@pytest.mark.parametrize("name", ["tiny", "resnet18", "lab/net", "hf-hub:lab/net", "lab.nets:Net"])
def test_names_without_a_path_do_not_change(name, tmp_path):
    assert absolute_name(name, tmp_path) == name == portable_name(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "is_folder"),
    [("lab/net", True), ("my_vit", True), ("resnet18", False), ("uni", False), ("tiny", False)],
)
def test_a_saved_folder_hides_a_repository_but_not_an_architecture(name, is_folder, tmp_path):
    (tmp_path / name).mkdir(parents=True)
    (tmp_path / name / "config.json").touch()
    assert absolute_name(name, tmp_path) == (str(tmp_path / name) if is_folder else name)
