"""The Python blocks of each page run, one after another, and print or raise what the page says."""

import re
import traceback
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
PAGES = {
    path.relative_to(ROOT).as_posix(): blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (blocks := re.findall(BLOCK, path.read_text("utf-8"), re.M | re.S))
}


def _needs(page):
    """A page that prints compiled steps needs a compiler."""
    return [pytest.mark.fuses] * any("compiled" in shown for _, shown in PAGES[page])


@pytest.mark.parametrize("page", [pytest.param(x, marks=_needs(x)) for x in PAGES])
@pytest.mark.filterwarnings("ignore:.*td.explain shows", "ignore:the examples run one after")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.on_default_path
def test_a_page_runs(page, capsys, tmp_path):
    namespace = {"__name__": "page"}
    for number, (source, shown) in enumerate(PAGES[page]):
        (path := tmp_path / f"block{number}.py").write_text(source, "utf-8")  # for tracing to read
        code = compile(source, path, "exec")
        if re.match(r"\w+Error: ", shown):
            with pytest.raises(Exception) as caught:
                exec(code, namespace)
            print(*traceback.format_exception_only(caught.value))
        else:
            exec(code, namespace)
        pattern = ".*".join(re.escape(" ".join(x.split())) for x in shown.split("..."))
        assert re.search(pattern, output := " ".join(capsys.readouterr().out.split())), output


def test_the_readmes_figures_are_those_of_the_performance_page():
    readme, page = ((ROOT / x).read_text("utf-8") for x in ("README.md", "docs/performance.md"))
    quoted, measured = (set(re.findall(r"\d[\d.]*x\b", text)) for text in (readme, page))
    assert quoted and quoted <= measured
