"""The benchmarks still import and run, and the docs give commands that exist."""

import pkgutil
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import benchmarks
from benchmarks import BENCHMARKS, load, measuring
from benchmarks.__main__ import main
from gigatrain.config.files import load_config

ROOT = Path(__file__).parents[1]
MODULES = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]


@pytest.mark.parametrize("name", MODULES)
def test_every_module_imports(name):
    import_module(name)


def test_without_a_name_it_lists_every_benchmark(capsys):
    assert main([]) == 0
    listed = re.findall(r"^  (\S+)", capsys.readouterr().out, re.MULTILINE)
    runnable = {name for name in MODULES if hasattr(import_module(name), "main")}
    assert {load(name).__name__ for name in listed} == runnable - {"benchmarks.__main__"}
    assert "no benchmark 'speed'" in main(["speed"])


def test_the_docs_name_only_benchmarks_and_parts_that_exist():
    text = "\n".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    commands = re.findall(r"python -m benchmarks ([a-z-]+)((?: [a-z]+\b(?!/))*)", text)
    assert {name for name, _ in commands} >= set(BENCHMARKS) - {"gpu-check"}
    for name, parts in commands:
        assert all(callable(getattr(load(name), part)) for part in parts.split())


def test_the_exit_status_counts_the_missed_targets_of_the_chosen_parts(capsys):
    def good(options):
        yield "fast", True

    def bad(options):
        yield from ((name, False) for name in options.cases({"a": 1, "b": 2}, {"toy": 3}))

    for line, missed in {"good": 0, "--toy": 0, "bad --only b": 1, "": 2}.items():
        assert measuring.run_parts(line.split(), "", good, bad) == missed
    assert capsys.readouterr().out.endswith("met: fast\nMISSED: a\nMISSED: b\n")
    for line, message in {"ugly": "no part 'ugly'", "--slide absent.svs": "not a file"}.items():
        with pytest.raises(SystemExit):
            measuring.run_parts(line.split(), "", good, bad)
        assert message in capsys.readouterr().err


def test_heimed_writes_a_table_and_a_valid_config(tmp_path):
    for name, lesions in {"a": "1\nExudate\n", "b": "1\nHemorrhage\nnotes on exudates\n"}.items():
        (tmp_path / f"{name}.GND").write_text(lesions)
        (tmp_path / f"{name}.meta").write_text("~PatientGender~F\n~PatientRace~Asian\n")
    arguments = [str(tmp_path), str(study := tmp_path / "study")]
    assert load("heimed").main(arguments) == 0
    rows = (study / "heimed.csv").read_text().splitlines()[1:]
    assert rows == ["../a.jpg,1,F,asian,1", "../b.jpg,0,F,asian,1"]
    assert load_config(study / "heimed.yaml").data.folds == 5
    with pytest.raises(SystemExit):
        load("heimed").main(arguments)


def test_the_gpu_check_starts_without_any_installed_package(tmp_path):
    command = [sys.executable, "-I", "-S", ROOT / "scripts" / "gpu-check", "--help"]
    assert "--wheels" in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n in BENCHMARKS if n not in ("heimed", "idrid", "nnunet", "gpu-check")]
)
def test_it_runs_at_toy_size(name):
    command = [sys.executable, "-m", "benchmarks", name, "--toy"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.stderr.startswith("The mock GPU needs"):
        pytest.skip(done.stderr)
    print(printed := done.stdout)
    assert done.returncode == 0, done.stderr
    tables = re.findall(r"^\|---.*\n(.*)", printed, re.MULTILINE)
    assert tables and all(first_row.startswith("| ") for first_row in tables)
