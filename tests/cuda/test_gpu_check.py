"""scripts/gpu-check runs to its end at toy sizes, and a part that fails loses nothing else."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"
# Three parts of its own, in place of the real ones.
FAULTY = """
import os, runpy, sys, time, torch, types
script = runpy.run_path(sys.argv[0])
from benchmarks.gpu_check import PARTS

def hangs(report):
    report.check("before", True, value=1)
    time.sleep(600)

parts = sys.modules["benchmarks.gpu_check.faulty"] = types.ModuleType("faulty")
parts.hangs, parts.dies = hangs, lambda report: os.abort()
parts.misses = lambda report: report.check("wrong", False)
PARTS.clear()
PARTS.update(hangs=("faulty", 10), dies=("faulty", 60), misses=("faulty", 60))
sys.exit(script["main"](sys.argv[1:]))
"""


def results(tmp_path, *command):
    output = tmp_path / "results.json"
    done = subprocess.run([sys.executable, *command, "--output", output], cwd=tmp_path)
    return done.returncode, json.loads(output.read_text())


def test_every_part_passes_at_toy_size(tmp_path):
    failed, found = results(tmp_path, SCRIPT, "--toy", "--patience", "10")
    assert not failed and found["toy"] and found["gpu"]
    assert all(part["status"] == "passed" and part["rows"] for part in found["parts"].values())
    assert found["parts"]["held_pixels"]["rows"][-1]["seconds_off"] > 0


def test_a_part_that_hangs_or_dies_keeps_its_rows_and_the_next_runs(tmp_path):
    code = f"import sys; sys.argv[0] = {str(SCRIPT)!r}\n{FAULTY}"
    failed, found = results(tmp_path, "-c", code)
    statuses = [part["status"] for part in found["parts"].values()]
    assert (failed, statuses) == (3, ["out of time", "crashed", "failed"])
    assert found["parts"]["hangs"]["rows"] == [{"name": "before", "met": True, "value": 1}]
