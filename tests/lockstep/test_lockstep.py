"""What runs in lockstep, what goes back to the tape, and that both act as a loop does."""

import math
import traceback
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from like_a_loop import Programs
from models import Outside, assert_same
from torch import nn
from torch.testing import assert_close
from with_loop import assert_like_loop, rows

import treefold as td
from treefold._tuning import thresholds

pytestmark = pytest.mark.filterwarnings("ignore")
torch.manual_seed(0)
ONE, TWO = LAYERS = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
SETTINGS = SimpleNamespace(turns=2, scales={"a": 0.5}, layer=ONE)
STEPPED, RECORDED = Programs(), Programs()


@STEPPED
def a_loop_over_rows(x):
    h = torch.zeros(4)
    for row in x:
        h = ONE(h + row).tanh()
    return h


@STEPPED
def a_loop_that_ends_on_a_value(x):
    h, turns = x.mean(0), 0
    while h.norm() > 0.05 and turns < 9:
        h, turns = h * ONE(h).sigmoid(), turns + 1
    return h, turns


@STEPPED
def jumps(x):
    total = 0.0
    for i, row in enumerate(ONE(x)):
        if i == 1:
            continue
        if row[0] > 0.5:
            break
        if row[1] > 0.8:
            return total + row
        total += TWO(row)
    else:
        total = total - 1
    return total + x[0]


@STEPPED
def lists_that_grow(x):
    states, words = [x[0]], []
    for row in x:
        states.append(ONE(states[-1] + row).tanh())
        words.append(states[-1].argmax().item())
    return torch.stack(states), torch.cat(states), sum(states), torch.tensor(words), words


@STEPPED
def a_write_that_an_alias_sees(x):
    out = x * 0
    alias = {"out": out}
    for i in range(len(x)):
        out[i] = ONE(x[i] + out[i - 1])
    return alias["out"]


@STEPPED
def python_numbers(x):
    left, step, h = float(x[0].abs().sum()), 0.5, x.mean(0)
    while left > 0:
        step = min(left, math.sqrt(step + abs(h[0].item())))
        h, left = h + step * ONE(h).tanh(), left - step
    return h


@STEPPED
def calls_that_loop(x):
    return TWO(a_loop_over_rows(x) + jumps(x * 2)).sin()


CELL = td.traced(lambda h, row: ONE(h + row).tanh())


@STEPPED
def a_marked_cell(x):
    h = x[0]
    for row in x:
        h = CELL(h, row)
    return h


@STEPPED
def settings_and_no_grad(x):
    for _ in range(SETTINGS.turns + len(x)):
        with torch.no_grad():
            shift = TWO(x).mean(0)
        x = SETTINGS.layer(x + shift).tanh() * SETTINGS.scales.get("a", 1)
    return td.ragged(x)


@STEPPED
def a_dead_result_with_an_infinite_derivative(x):
    h = ONE(x).mean(0)
    for row in x:
        proposal = (TWO(h) * (row[0] > 0)).abs().sqrt()
        if row[0] > 0:
            h = proposal
    return h


@STEPPED
def a_weight_that_only_dead_results_use(x):
    h = x.mean(0)
    for row in x:
        other = TWO(h)
        if other.isnan().any():
            h = other
        h = ONE(h + row)
    return h


@STEPPED
def a_product_that_is_assigned_with_its_operator(x):
    h = old = a_loop_over_rows(x)
    h @= TWO.weight
    return h, old


@STEPPED
def a_join_inside_a_container(x):
    h, history = ONE(x[0]).detach(), []
    for row in x:
        history += [torch.cat([row, h])]
        h += row
    return history, torch.cat([h, TWO(h)])


def _put(items, value):
    items[len(items)] = TWO(value)


@STEPPED
def containers_that_a_callee_changes(x):
    items = {0: a_loop_over_rows(x)}
    keys = items.keys()
    _put(items, x[0])
    count, before = len(keys), [*keys, _put(items, x[0])]
    return count, len(before), {**items, -1: items.pop(0)}


@RECORDED
def modes_that_are_set_by_hand(x):
    h, before = a_loop_over_rows(x), torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    if TWO(h).sum() > 0:
        h = h + 0
    torch.set_grad_enabled(before)
    return TWO(h) + a_loop_over_rows(x)


@RECORDED
def a_write_through_a_view(x):
    h = ONE(x[0])
    first = h[:2]
    for row in x:
        h += row
    return first * 1


@RECORDED
def a_write_to_the_argument(x):
    for i in range(len(x)):
        x[i] = ONE(x[i]).detach()
    return TWO(x.clone())


@RECORDED
def recursion(x):
    return ONE(x[0]).tanh() if len(x) == 1 else TWO(recursion(x[1:]) + x[0])


@RECORDED
def a_generator(x):
    def states():
        for row in x:
            yield ONE(row).tanh()

    return sum(states())


@RECORDED
def an_iterator_that_is_kept(x):
    pairs, h = zip(x, x, strict=True), x[0]
    for _ in range(2):
        for a, b in pairs:
            h = ONE(h + a * b)
    return h


@pytest.mark.parametrize("name", STEPPED)
def test_it_runs_in_lockstep(name, counts):
    report = assert_like_loop(STEPPED[name], rows(), weights=LAYERS.parameters())
    assert "the model runs in lockstep" in str(report) and counts.lockstep_batches >= 5


@pytest.mark.parametrize("name", RECORDED)
def test_it_goes_to_the_tape_and_says_why(name, counts):
    report = assert_like_loop(RECORDED[name], rows(), weights=LAYERS.parameters())
    assert not counts.lockstep_batches
    assert name == "a_write_to_the_argument" or "cannot run in lockstep: it " in str(report)
    assert torch.is_grad_enabled()


def stepping(function, batch, **options):
    """Return a model that has been recorded, and so tries lockstep next."""
    model = td.autobatch(function, **options)
    model(batch)
    return model


@pytest.mark.on_default_path
def test_a_loop_takes_a_step_to_start_and_one_for_each_turn():
    model = stepping(a_loop_over_rows, batch := rows(3, 7, 5, 2))
    assert [x.rows for x in td.explain(model, batch).steps] == [4, 4, 4, 3, 2, 2, 1, 1]
    assert_same(model(batch), torch.stack([*map(a_loop_over_rows, batch)]), ONE.parameters())


def test_a_marked_model_that_cannot_be_traced_whole_runs_in_lockstep(counts):
    assert_like_loop(td.traced(a_loop_over_rows), rows(), weights=ONE.parameters())
    assert counts.lockstep_batches


def test_second_derivatives(counts):
    batch = [x.double().requires_grad_() for x in rows(2, 4, 3)]
    weight = nn.Parameter(torch.ones((), dtype=torch.float64))

    def example(x):
        states = [x[0] * weight]
        for row in x:
            states.append((states[-1] * row).sin())
        return torch.stack(states).square().sum(0)

    model = stepping(example, batch)
    assert torch.autograd.gradgradcheck(lambda *xs: model(xs), batch, fast_mode=True)
    assert counts.lockstep_batches


@dataclass
class Sentence:
    words: torch.Tensor
    options: dict


def test_objects_and_keywords_are_looked_into(counts):
    def example(sentence, *, shift, turns=1):
        h = sentence.words.mean(0)
        for _ in range(turns + sentence.options["more"]):
            h = ONE(h + shift + sentence.words[-1]).tanh()
        return h

    batch, shift = [Sentence(x, {"more": len(x)}) for x in rows()], torch.rand(4)
    model = td.autobatch(example)
    for turns in (1, 2, 3):
        expected = torch.stack([example(x, shift=shift, turns=turns) for x in batch])
        assert_close(model(batch, shift=shift, turns=td.each([turns] * 6)), expected)
    assert counts.lockstep_batches == 2


def test_changed_settings_are_followed(monkeypatch, counts):
    model = stepping(settings_and_no_grad, batch := rows(), stack=False)
    for name, value in [("turns", 0), ("layer", TWO), ("scales", {}), ("turns", 3)]:
        monkeypatch.setattr(SETTINGS, name, value)
        assert_close(model(batch), list(map(settings_and_no_grad, batch)))
    assert counts.lockstep_batches == 4


class Counting:
    reads = 0

    @property
    def limit(self):
        self.reads += 1
        return 2


@pytest.mark.parametrize("effect", ["append", "property", "argument"])
def test_an_effect_on_a_rare_path_happens_once(effect):
    log, counting = Outside(), Counting()

    def example(x, own):
        h = a_loop_over_rows(x)
        if len(x) > 8:
            if effect == "append":
                log.append(len(x))
            elif effect == "property":
                h = h * counting.limit
            else:
                own.append(1)
        return h

    model = td.autobatch(example)
    for lengths in [(3, 7, 5, 2), (3, 7, 5, 2), (3, 9, 5, 9)]:
        model(rows(*lengths), owns := [[] for _ in lengths])
    assert len(log) + counting.reads + sum(map(len, owns)) == 2


def test_an_error_names_its_example_and_its_line(counts):
    def example(x):
        h = a_loop_over_rows(x)
        return h * (1 / (len(x) - 9))

    model = stepping(example, rows(3, 7, 5, 2))
    with pytest.raises(ZeroDivisionError) as caught:
        model(rows(3, 7, 9, 2))
    assert caught.value.example_index == 2
    assert traceback.extract_tb(caught.tb)[-1].line == "return h * (1 / (len(x) - 9))"
    model(rows(3, 7, 5, 2))
    assert counts.lockstep_batches == 1


def test_rows_that_are_taken_without_gradients_send_none():
    def example(x):
        states = ONE(x)
        with torch.no_grad():
            for row in states:
                last = row
        return TWO(last) + sum(TWO(row) for row in x)

    assert_like_loop(example, rows(), weights=LAYERS.parameters())


def test_a_sum_in_low_precision_rounds_as_in_a_loop():
    def example(x):
        return sum([(ONE(row) * 0 + 1).bfloat16() for row in x], torch.tensor(256).bfloat16())

    def without_start(x):
        terms = [(ONE(row) * 0 + (1 if i else 256)).bfloat16() for i, row in enumerate(x)]
        return sum(terms)

    for function in (example, without_start):
        assert_like_loop(function, rows(3, 4, 3, 4))


def test_a_model_that_draws_keeps_its_draws(counts):
    def example(x):
        return nn.functional.dropout(a_loop_over_rows(x) + 1)

    model, batch, found = td.autobatch(example), rows(), []
    for _ in range(3):
        torch.manual_seed(1)
        found.append(model(batch))
    assert_close(found, found[:1] * 3)


def test_the_tape_is_kept_where_it_takes_far_fewer_steps(monkeypatch, counts):
    monkeypatch.setattr(thresholds, "lockstep_dearness", 1)

    def example(x):
        states, count = [], 0
        while count < len(x):
            states.append(ONE(x[count]).tanh())
            count += 1
        return torch.stack(states).sum(0)

    model = td.autobatch(example)
    for _ in range(5):
        model(rows(90, 100))
    assert counts.lockstep_batches == 1
