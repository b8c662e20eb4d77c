"""Unmarked functions and modules are traced, outermost first, and their effects are kept."""

import functools
import random
import sys
import traceback

import pytest
import torch
from models import Outside
from torch import nn
from torch.testing import assert_close
from with_loop import assert_like_loop, assert_one_step, rows

import treefold as td


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.outer(self.inner(x).tanh()) + x

    def pooled(self, x):
        return self(x).softmax(0).amax(0)


def test_the_whole_model_is_one_step_and_then_needs_no_tape(counts):
    cell = Cell()
    assert_one_step(cell.pooled, rows(), weights=cell.parameters())
    assert counts.untaped_batches >= 4


def test_trace_false_records_each_torch_call():
    cell = Cell()
    report = assert_like_loop(cell, rows(), weights=cell.parameters(), trace=False)
    assert not report.traced and [x.op for x in report.steps][:2] == ["linear", "tanh"]


def test_what_a_loop_calls_is_traced_outermost_first():
    cell = Cell()

    def squashed(x):
        return cell(x).sigmoid() * 2

    def example(x):
        for _ in range(len(x)):
            x = squashed(x)
        return cell(x)

    assert_like_loop(example, rows(), weights=cell.parameters())
    report = td.explain(td.autobatch(example, stack=False), rows())
    assert list(report.traced) == ["squashed", "cell"]
    assert "test_automatic.py:" in report.not_traced["example"]


def test_a_failed_try_is_not_repeated(counts):
    cell = Cell()
    model = td.autobatch(lambda x: sum(cell(row) for row in x))
    for _ in range(2):
        model(rows())
    before = counts.traces
    for _ in range(3):
        model(rows())
    assert counts.traces == before > 0


def _counts(state):
    state["calls"] += 1


EFFECTS = {
    "a counter": _counts,
    "a list": lambda state: state["log"].append(len(state["log"])),
    "a draw": lambda state: state["generator"].random(),
    "a print": lambda state: print("seen"),
}


@pytest.mark.parametrize("effect", EFFECTS)
@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.filterwarnings("ignore")
def test_an_effect_happens_once_for_each_example(effect, depth, capsys):
    def outcome(wrap):
        state, cell = {"calls": 0, "log": [], "generator": random.Random(0)}, Cell()

        def nested(x, left=2):
            if left == depth:
                EFFECTS[effect](state)
            return nested(cell(x), left - 1) if left else cell(x).sum(0)

        model = wrap(nested)
        for _ in range(3):
            model(rows())
        return state["calls"], state["log"], state["generator"].random(), capsys.readouterr().out

    assert outcome(td.autobatch) == outcome(lambda f: lambda batch: list(map(f, batch)))


def test_a_hook_on_a_layer_is_called_for_each_example():
    cell, seen = Cell(), Outside()
    cell.inner.register_forward_hook(lambda module, args, result: seen.append(len(result)))
    model = td.autobatch(cell.pooled)
    for _ in range(3):
        model(rows(3, 2, 5))
    assert list(seen) == [3, 2, 5] * 3


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Base(Cell):
    def step(self, x, *, scale=2):
        return self(x) * scale


class Child(Base):
    __shift = 3

    @logged
    def step(self, x, **options):
        return super().step(x, **options) + self.__shift

    def unrolled(self, x):
        total = 0

        def add(y):
            nonlocal total
            total = total + y

        for row in [self.step(row, scale=3) for row in x]:
            add(row)
        return total


def test_rewritten_code_keeps_its_closures_defaults_and_private_names():
    child = Child()
    report = assert_like_loop(child.unrolled, rows(), weights=child.parameters())
    assert any("step" in name for name in report.traced), report


def test_a_function_without_source_still_has_its_modules_traced():
    names = {"cell": Cell()}
    exec("def example(x): return sum(cell(row) for row in x)", names)
    report = assert_like_loop(names["example"], rows(), weights=names["cell"].parameters())
    assert list(report.traced) == ["cell"]


def test_source_that_was_edited_after_the_import_is_not_run(tmp_path, monkeypatch):
    source = "def example(cell, x):\n    return sum(cell(row) * {} for row in x)\n"
    (path := tmp_path / "edited_later.py").write_text(source.format(2))
    monkeypatch.syspath_prepend(tmp_path)
    example, cell = __import__(path.stem).example, Cell()
    del sys.modules[path.stem]
    path.write_text(source.format(3))
    assert_like_loop(lambda x: example(cell, x), rows(), weights=cell.parameters())


def test_a_traceback_shows_the_line_in_rewritten_code():
    cell = Cell()

    def example(x):
        total = sum(cell(row) for row in x)
        return total / (1 / (len(x) - 5))

    with pytest.raises(ZeroDivisionError) as caught:
        td.autobatch(example)(rows(3, 7, 5, 2))
    last = traceback.extract_tb(caught.tb)[-1]
    assert caught.value.example_index == 2
    assert (last.name, last.line) == ("example", "return total / (1 / (len(x) - 5))")


def test_modules_are_called_as_usual_after_a_batch():
    before = vars(nn.Module)["_compiled_call_impl"]  # which another test's stream may still hold
    td.autobatch(cell := Cell(), stack=False)(rows())
    assert cell._compiled_call_impl is None and vars(nn.Module)["_compiled_call_impl"] is before


def test_a_stream_and_a_server_trace_too(counts):
    cell, batch = Cell(), rows()
    model, expected = td.autobatch(cell.pooled), list(map(cell.pooled, batch))
    assert_close(list(model.stream(batch)), expected)
    assert counts.steps == 1
    with model.serve() as server:
        assert_close([x.result() for x in list(map(server.submit, batch))], expected)


def test_a_step_with_huge_results_is_halved_without_gradients(monkeypatch):
    layer, batch = nn.Linear(256, 256), [torch.randn(n, 256) for n in range(40, 60)]
    monkeypatch.setattr("treefold._tuning.thresholds.step_numbers", 0)
    model = td.autobatch(example := lambda x: layer(x).relu().mean(0))
    with torch.no_grad():
        model(batch)
        assert_close(model(batch), torch.stack([*map(example, batch)]))
        assert len(td.explain(model, batch).steps) > 1


def test_a_table_that_is_keyed_by_the_id_of_a_module_is_traced():
    cell = Cell()
    scales = {id(cell): 3.0}

    def example(x):
        return cell(x).sum(0) * scales[id(cell)]

    assert_one_step(example, rows(), weights=cell.parameters())


@pytest.mark.parametrize("choose", [True, False])
def test_the_id_of_an_argument_is_the_real_one(choose):
    cell, batch = Cell(), rows()
    scales = {id(x): float(i) for i, x in enumerate([cell, *batch])}

    def example(x):
        return cell(x).sum(0) * scales.get(id(x if choose else cell), -1.0)

    for _ in range(3):
        assert_close(td.autobatch(example)(batch), torch.stack([example(x) for x in batch]))


def test_a_subclass_of_list_among_the_results_keeps_its_class():
    class Path(list):
        pass

    def example(x):
        path = Path([cell(x), cell(x * 2)])
        path.name = len(x)
        return path

    cell, batch = Cell(), rows()
    model = td.autobatch(example, stack=False)
    for _ in range(3):
        for found, x in zip(model(batch), batch, strict=True):
            assert type(found) is Path and found.name == len(x)
            assert_close(list(found), list(example(x)))
