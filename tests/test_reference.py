"""Each entry of the reference gives its arguments, its result and an example."""

import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
expand = runpy.run_path(str(DOCS / "hooks.py"))["on_page_markdown"]
ENTRIES = [
    name
    for page in sorted(DOCS.glob("reference/*.md"))
    for name in re.findall(r"^::: (.*)", expand(page.read_text("utf-8")), re.M)
]
# Only treefold makes these.
MADE = {"Autobatch", "Operation", "Report", "Schedule", "Server", "ReportedStep", "Weave", "Weaver"}


def missing(x, has_arguments=True):
    text = inspect.cleandoc(x.__doc__ or "")
    try:
        signature = inspect.signature(x)
    except (TypeError, ValueError):
        signature = inspect.Signature()
    names = [name for name in signature.parameters if name not in ("self", "cls", "name")]
    lacks = [name for name in names if not re.search(rf"^ +\**{name}\b.*:", text, re.M)]
    lacks = [name for name in lacks if has_arguments and not name.startswith("_")]
    gives = inspect.isroutine(x) and signature.return_annotation not in (None, "None")
    return lacks + ["Returns"] * (gives and not re.search("^(Returns|Yields):", text, re.M))


@pytest.mark.parametrize("entry", ENTRIES)
def test_an_entry_is_whole(entry):
    module, _, name = entry.rpartition(".")
    x = getattr(pkgutil.resolve_name(module), name, None) or pkgutil.resolve_name(entry)
    assert re.search(r"^ *Examples:\n *>>>", x.__doc__ or "", re.M)
    assert not missing(x, name not in MADE and entry != "treefold.graph.Tensor")
    members = vars(x).items() if inspect.isclass(x) else ()
    methods = {k: getattr(x, k) for k, _ in members if not k.startswith("_")}
    assert not [k for k, f in methods.items() if inspect.isroutine(f) and not inspect.getdoc(f)]
