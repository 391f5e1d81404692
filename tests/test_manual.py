"""The README and the tutorials work as written, and the generated pages are current."""

import json
import re
import runpy
import shlex
from pathlib import Path

import nibabel
import numpy as np
import pytest
import typer.main

from gigatrain.cli.commands import app
from gigatrain.commands.demo import command as demo
from gigatrain.config.keys import keys
from tests.support.project import rows
from tests.support.slides import noise, write_slide

ROOT = Path(__file__).parents[1]
REFERENCE = runpy.run_path(str(ROOT / "scripts" / "reference.py"))


@pytest.mark.parametrize("page", REFERENCE["PAGES"])
def test_a_generated_page_is_current(page):
    written = (REFERENCE["FOLDER"] / page).read_text()
    assert written == REFERENCE["text_of"](page), "run scripts/reference.py"
    assert "| None" not in written, "an option has no help"


def test_the_config_page_has_each_key_with_its_choices():
    page = REFERENCE["text_of"]("config.md")
    assert [key for key in keys() if "." in key and f"**`{key}`**" not in page] == []
    assert "**`train.optimizer`** (`adamw`, `sgd` or `muon`. Default: `adamw`)" in page
    assert "**`data.val_fraction`** (a number ≥ 0 and < 1. Default: `0.2`)" in page


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    """The arguments of each gigatrain command on a page."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("gigatrain ")]


def test_every_command_in_the_manual_has_only_options_and_keys_that_exist():
    program, count = typer.main.get_command(app), 0
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for name, *arguments in commands(page):
            if name != "--version":
                count += 1
                given = program.commands[name].make_context(name, arguments).params
                for override in given.get("overrides") or ():
                    key = ".".join(override.partition("=")[0].split(".")[:2])
                    assert key in keys(), f"{page}: {override}"
    assert count > 80


def test_version_and_help(run):
    assert re.fullmatch(r"gigatrain \d[\w.]+\n", run("--version"))
    assert "--install-completion" in run("--help")
    assert "gigatrain fit config.yaml" in run("fit --help")


@pytest.mark.slow
def test_the_readme_works_as_written(run):
    write_slide(Path("slide.svs"), noise(300, 300, 3))
    for name, *arguments in commands("README.md"):
        if name != "demo":  # the tutorials run it
            no_download = ["model.name=tiny", "train.epochs=1"] * (name == "init")
            run(" ".join([name, *arguments, *no_download]))
    assert rows("predictions/predictions.csv")[0]["status"] == "ok"
    (code,), names = blocks("README.md", "python"), {}
    exec(code, names)
    assert names["net"].module.conv1.weight.grad.any()


def follow(page, run):
    """Run a tutorial's commands for one epoch, and check that the files it names are there."""
    for arguments in commands(page):
        line = " ".join(arguments) + " train.epochs=1" * (arguments == ["demo"])
        run(re.sub(r"train.epochs=\d+", "train.epochs=1", line))
    named = re.findall(r"`((?:runs|checks|predictions)/\S+)`", (ROOT / page).read_text())
    assert len(named) > 3 and [name for name in named if not Path(name).exists()] == []


@pytest.mark.slow
def test_the_tutorials_on_slides_and_on_an_own_loop(run, monkeypatch, capsys):
    fewer = demo._DEMOS["classification"]._replace(slides=8)
    monkeypatch.setitem(demo._DEMOS, "classification", fewer)
    # The page names the last slide, which is now the tenth.
    renamed = [f"classification/synthetic_{n:03}.tiff" for n in (*range(8), 56, 57)]
    monkeypatch.setattr(demo.synthetic, "slide_name", lambda task, number: renamed[number])
    follow("docs/tutorials/slides.md", run)

    assert commands("docs/tutorials/own_loop.md") == [["demo"]]
    exec("".join(blocks("docs/tutorials/own_loop.md", "python")), {})
    printed = capsys.readouterr().out
    assert float(re.search(r"relative difference: (\S+)", printed)[1]) < 1e-5
    assert printed.count("P(textured)") == 2


@pytest.mark.slow
def test_the_tutorial_on_volumes(run):
    folder, mask = Path("Task04_Hippocampus"), np.zeros((12, 16, 12), np.uint8)
    mask[4:8, 3:8, 4:8], mask[4:8, 8:13, 4:8] = 1, 2
    for number in range(1, 6):
        scan = mask + np.random.default_rng(number).random(mask.shape, np.float32)
        for part, voxels in {"imagesTr": scan, "labelsTr": mask}.items():
            (folder / part).mkdir(parents=True, exist_ok=True)
            path = folder / part / f"hippocampus_{number:03}.nii.gz"
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)
    labels = {"0": "background", "1": "Anterior", "2": "Posterior"}
    (folder / "dataset.json").write_text(json.dumps({"modality": {"0": "MRI"}, "labels": labels}))
    follow("docs/tutorials/volumes.md", run)
