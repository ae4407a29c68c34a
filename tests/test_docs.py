"""The examples in the docs and the tutorials run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run_in_order(page):
    namespace = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page, "exec"), namespace)
    assert "mt" in namespace


def test_the_demo_beats_independent_gps_and_saves_its_plot(tmp_path):
    command, environment = (
        [sys.executable, ROOT / "tutorials/airports.py"],
        os.environ | {"QUICK": "1", "OMP_NUM_THREADS": "1"},
    )
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout
    apart, *together = map(float, re.findall(r"(?:GPs|SVI|NUTS) +([\d.]+)", output))
    assert len(together) == 2 and max(together) < apart
    assert (tmp_path / "airports.png").stat().st_size > 10_000
