"""`--help`."""

import os
import subprocess
import sys


def test_help_does_not_import_torch():
    code = "import sys, gigatrain.cli as c\ntry: c.main()\nfinally: assert not {'torch', 'matplotlib'} & sys.modules.keys()"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "estimate-memory" in done.stdout, done.stderr


def test_an_ascii_locale_is_no_crash():
    command, env = (
        [sys.executable, "-m", "gigatrain", "predict", "--help"],
        {"PYTHONIOENCODING": "ascii"},
    )
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert done.returncode == 0 and "m/pixel" in done.stdout, done.stderr
