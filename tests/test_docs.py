"""The examples in the docs and the tutorials run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pyro_mtgp

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run_in_order(page):
    namespace = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page, "exec"), namespace)
    assert "mt" in namespace


def test_the_api_page_has_every_public_name_and_every_link_leads_somewhere():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in pyro_mtgp.__all__ if not re.search(rf"`{name}\b", text)] == []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w/]+\.md)#?([\w-]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in ["", *(text.lower().replace("`", "").replace(" ", "-") for text in headings)], (
                page,
                anchor,
            )


def run(tutorial, folder):
    """What a tutorial prints at its small size. It must also save a plot."""
    command, environment = [sys.executable, ROOT / f"tutorials/{tutorial}.py"], {"QUICK": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (folder / f"{tutorial}.png").stat().st_size > 10_000
    return done.stdout


def figures(pattern, output):
    return [float(figure) for figure in re.findall(pattern + r" +([\d.]+)", output)]


def test_the_demo_beats_independent_gps(tmp_path):
    apart, *together = figures("(?:GPs|SVI|NUTS)", run("airports", tmp_path))
    assert len(together) == 2 and max(together) < apart


def test_more_inducing_inputs_give_each_method_a_better_boundary(tmp_path):
    scores = figures("score", run("boundaries", tmp_path))
    assert len(scores) == 6 and all(few > many for few, many in zip(scores[:3], scores[3:], strict=True))


def test_gps_beat_logistic_regression_on_the_flights(tmp_path):
    output = run("delays", tmp_path)
    linear, *gps = figures("(?:regression|GP|tasks)", output)
    assert "273,853 flights" in output and len(gps) == 2 and max(gps) < linear


def test_sampling_widens_the_intervals_of_a_point_estimate(tmp_path):
    gaussian, free, full = figures(r"(?:q\(u\)|Bayes)", run("hyperparameters", tmp_path))
    assert full > max(gaussian, free)


def test_the_cox_process_covers_its_true_intensity(tmp_path):
    assert figures("interval:", run("events", tmp_path))[0] > 70


def test_a_correlation_is_less_certain_with_fewer_rows(tmp_path):
    many, few = figures("wide:", run("correlations", tmp_path))
    assert many < few


def test_a_measurement_helps_a_count(tmp_path):
    apart, together = figures("(?:Apart|Together)", run("mixed", tmp_path))
    assert together < apart
