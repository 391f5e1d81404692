"""The earlier name of scripts/reference.py."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).with_name("reference.py")), run_name="__main__")
