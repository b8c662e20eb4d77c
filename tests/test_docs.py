"""The Python blocks of each page run, one after another, and print or raise what the page says."""

import re
import tomllib
import traceback
from pathlib import Path
from unittest.mock import Mock

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
PAGES = {
    path.relative_to(ROOT).as_posix(): blocks
    for path in [ROOT / "README.md", ROOT / "ARCHITECTURE.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (blocks := re.findall(BLOCK, path.read_text("utf-8"), re.M | re.S))
}


def _needs(page):
    """A page that prints compiled steps needs a compiler."""
    return [pytest.mark.fuses] * any("compiled" in shown for _, shown in PAGES[page])


@pytest.fixture(autouse=True)
def _tiny_pretrained_models(request, monkeypatch):
    """Stand in for the models and tokenizers that a page would download."""
    if "huggingface" not in request.node.name:
        return
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 384, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertConfig(**sizes)
    gpt2 = transformers.GPT2Config(**sizes, bos_token_id=2, eos_token_id=2)
    for name, made in {
        "AutoTokenizer": transformers.ByT5Tokenizer(),
        "AutoModel": transformers.BertModel(bert).eval(),
        "AutoModelForSequenceClassification": transformers.BertForSequenceClassification(bert),
        "AutoModelForCausalLM": transformers.GPT2LMHeadModel(gpt2).eval(),
    }.items():
        monkeypatch.setattr(getattr(transformers, name), "from_pretrained", Mock(return_value=made))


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


def test_pip_installs_every_file_of_the_package():
    options = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    listed = {
        file
        for package, patterns in options["package-data"].items()
        for pattern in patterns
        for file in (ROOT / "src" / package.replace(".", "/")).glob(pattern)
    }
    found = (ROOT / "src/treefold").rglob("*.*")
    files = {x for x in found if x.suffix not in (".py", ".pyc") and ".ruff" not in str(x)}
    assert files and files <= listed


def test_the_readmes_figures_are_those_of_the_performance_page():
    readme, page = ((ROOT / x).read_text("utf-8") for x in ("README.md", "docs/performance.md"))
    quoted, measured = (set(re.findall(r"\d[\d.]*x\b", text)) for text in (readme, page))
    assert quoted and quoted <= measured
