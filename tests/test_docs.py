"""The Python blocks of each page run, one after another."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page):
    namespace = {"__name__": "page"}
    for block in PAGES[page]:
        exec(block, namespace)


def test_the_first_model_learns_and_batches_as_it_says(capsys):
    namespace = {"__name__": "page"}
    exec(block := PAGES["README.md"][0], namespace)
    assert namespace["loss"] < 0.01
    calls, steps = re.search(r"(\d+) calls in (\d+) steps", block).groups()
    assert f"calls: {calls}, steps: {steps}\n" in capsys.readouterr().out
