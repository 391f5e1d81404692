"""docs/reference/config.md is written from the schema."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_config_page_is_current():
    page = runpy.run_path(str(ROOT / "scripts" / "config_page.py"))["page"]()
    assert (ROOT / "docs/reference/config.md").read_text() == page, "run scripts/config_page.py"
    assert not re.search(r"\| None \|$", page, re.MULTILINE), "a key has no description"
