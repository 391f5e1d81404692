"""The README's examples, and what the program says of itself."""

import re
from pathlib import Path

import pytest

from tests.support.project import rows
from tests.support.slides import noise, write_slide

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_readme_works_as_written(run):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    write_slide(Path("slide.svs"), noise(300, 300, 3))
    commands = [line for kind, text in blocks if kind == "sh" for line in text.splitlines()]
    for line in (line for line in commands if line.startswith("gigatrain ")):
        run(line.split("#")[0].removeprefix("gigatrain "))
        if " init " in line:  # in place of a download
            text, name = Path("config.yaml").read_text(), '# name: "resnet18"'
            assert name in text
            Path("config.yaml").write_text(text.replace(name, "name: tiny"))
    assert rows("predictions/predictions.csv")[0]["status"] == "ok"
    (code,), names = [text for kind, text in blocks if kind == "python"], {}
    exec(code, names)
    assert names["net"].module.conv1.weight.grad.any()


def test_version_and_help(run):
    assert re.fullmatch(r"gigatrain \d[\w.]+\n", run("--version"))
    assert "--install-completion" in run("--help") and "gigatrain fit config.yaml" in run(
        "fit --help"
    )
