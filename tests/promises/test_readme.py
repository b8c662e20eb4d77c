"""What the README says, where no other test does."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from models import assert_same

import treefold as td

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text("utf-8")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_its_example_takes_a_few_large_steps_and_gives_the_loops_values_and_gradients(tmp_path):
    (path := tmp_path / "readme.py").write_text(re.search(r"```python\n(.*?)```", README, re.S)[1])
    page = runpy.run_path(str(path))
    assert page["states"].shape == (2, 32)

    ponder, weights = page["ponder"], [*page["embed"].parameters(), *page["cell"].parameters()]
    page["embed"].double(), page["cell"].double()
    torch.set_default_dtype(torch.float64)  # so that no near tie changes when a sentence stops
    try:
        model, batch = td.autobatch(ponder), [torch.randint(100, (n,)) for n in range(1, 17)]
        for _ in range(2):
            assert_same(model(batch), torch.stack(list(map(ponder, batch))), weights)
        rows = [step.rows for step in td.explain(model, batch).steps]
    finally:
        torch.set_default_dtype(torch.float32)
    assert max(rows) == 16 and sum(rows) > 4 * len(rows)
    assert min(rows) < 16  # some have stopped before the others


def test_its_links_lead_to_files_and_headings():
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", README)
    assert links
    for name, anchor in links:
        assert (ROOT / name).exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / name).read_text("utf-8"), re.M)
            assert anchor in [x.lower().replace(" ", "-") for x in headings], name


def test_the_reference_has_every_name_of_the_package():
    pytest.importorskip("griffe")
    expand = runpy.run_path(str(ROOT / "docs/hooks.py"))["on_page_markdown"]
    pages = "\n".join(expand(x.read_text("utf-8")) for x in ROOT.glob("docs/reference/*.md"))
    listed = set(re.findall(r"^::: treefold\.(\w+)", pages, re.M))
    assert set(td.__all__) <= listed
