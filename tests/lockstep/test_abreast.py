"""The turns of a loop share steps if they are independent, and keep their order if they are not."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from like_a_loop import Programs
from torch import nn
from torch.testing import assert_close
from with_loop import assert_like_loop, rows

import treefold as td
from treefold._tuning import thresholds

pytestmark = pytest.mark.filterwarnings("ignore")
torch.manual_seed(0)
ONE, TWO = LAYERS = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
ABREAST, IN_ORDER = Programs(), Programs()
LENGTHS = 9, 5, 12, 1, 7


@pytest.fixture(autouse=True)
def _from_the_first_batch(monkeypatch):
    monkeypatch.setattr(thresholds, "is_lockstep_first", True)


@ABREAST
def a_comprehension(x):
    return torch.stack([ONE(row).tanh() * row.argmax().item() for row in x])


@ABREAST
def lists_that_some_turns_skip(x):
    states, labels = [x[0]], []
    for i, row in enumerate(x):
        if row[0] > 0.5:
            continue
        label = TWO(row).argmax().item()
        states.append(ONE(row * label))
        labels.append((i, label))
        states.append(row)
    return states, labels


@ABREAST
def totals(x):
    loss, start, penalty = 0, ONE(x[0]), TWO(x[0])
    count = x[0].argmax().item()
    alias = [start]
    for i in range(1, len(x)):
        loss = loss + ONE(x[i]).tanh().mean() - x[i - 1].mean()
        if x[i][0] > 0:
            start += TWO(x[i])
            count += 1
    for row in x:
        penalty -= row * row.argmax().item()
    return loss + x[0, 0], alias, count, penalty


@ABREAST
def nested_loops(x):
    pairs, table = [], []
    for left in x:
        line = []
        for right in x:
            pairs.append(ONE(left * right))
            line.append((left - right).argmax().item())
        table.append(line)
    return torch.stack(pairs), table


@ABREAST
def a_number_less_a_tensor(x):
    return sum([row[0].item() - ONE(row) for row in x])


@ABREAST
def a_dead_turn_with_an_infinite_derivative(x):
    total = x[0] * 0
    for row in x:
        term = (TWO(row) * (row[0] > 0)).abs().sqrt()
        if row[0] > 0:
            total = total + term
    return total


@IN_ORDER
def a_list_that_is_read_under_another_name(x):
    states = [x[0]]
    held = {"states": states}
    for row in x:
        states.append(ONE(held["states"][-1] + row).tanh())
    return states


@IN_ORDER
def a_list_that_grows_while_it_is_gone_through(x):
    queue = [x[0]]
    for row, state in zip(x, queue, strict=False):
        queue.append(ONE(state + row).tanh())
    return queue


@IN_ORDER
def one_list_under_two_names(x):
    first = second = []
    for row in x:
        first.append(ONE(row))
        second.append(row[0].item())
    return first


def _push(items, value):
    items.append(TWO(value + items[-1]).tanh())


@IN_ORDER
def a_callee_that_changes_a_list(x):
    states = [x[0]]
    for row in x:
        _push(states, row)
    return states


@IN_ORDER
def a_write_to_a_tensor(x):
    h, states = x[0] * 1, []
    for row in x:
        states.append(h.add_(row) + ONE(row))
    return states, h


@IN_ORDER
def a_total_that_is_read_under_another_name(x):
    total = x[0] * 1
    scale = x[0, 0].item()
    seen = total
    for row in x:
        term = (seen * row * scale).tanh()
        if term[0] > -0.5:
            total += term
    return ONE(total)


@IN_ORDER
def a_total_that_loses_its_history(x):
    total = ONE(x[0])
    for row in x:
        with torch.no_grad():
            total = total + TWO(row)
    return ONE(total)


@IN_ORDER
def a_total_that_is_more_precise_than_its_terms(x):
    total = x[0, 0].double()
    for i, row in enumerate(x):
        total = total + (ONE(row)[0] if i > 1 else row[0] * 0 + (1 - 2 * i) * 1e8)
    return total + x[0].argmax().item()


@ABREAST
def a_closure(x):
    shift = ONE(x[0])

    def scored(row):
        return TWO(row + shift) * row.argmax().item()

    return [scored(row) for row in x]


@IN_ORDER
def a_closure_that_reads_a_total(x):
    total = ONE(x[0])

    def scored(row):
        return TWO(row + total).tanh() * row.argmax().item()

    for row in x:
        total = total + scored(row)
    return total


@IN_ORDER
def a_closure_that_reads_a_list(x):
    states = [ONE(x[0])]

    def scored(row):
        return TWO(row + states[-1]).tanh() * row.argmax().item()

    for row in x:
        states.append(scored(row))
    return states


@IN_ORDER
def a_generator_of_numpys(x):
    chance, states = np.random.default_rng(len(x)), []
    for row in x:
        if row[0] > 0:
            states.append(ONE(row) * float(chance.random()))
        else:
            states.append(TWO(row) * float(chance.random()))
    return states


@pytest.mark.parametrize("name", ABREAST)
def test_its_steps_do_not_grow_with_its_turns(name):
    report = assert_like_loop(ABREAST[name], rows(*LENGTHS), weights=LAYERS.parameters())
    assert "the model runs in lockstep" in str(report)
    assert len(report.steps) < max(LENGTHS), report


@pytest.mark.parametrize("name", IN_ORDER)
def test_it_keeps_its_order_in_lockstep(name):
    report = assert_like_loop(IN_ORDER[name], rows(*LENGTHS), weights=LAYERS.parameters())
    assert "the model runs in lockstep" in str(report)
    assert max(x.rows for x in report.steps) == len(LENGTHS)


def test_an_array_inside_an_argument_changes_in_order():
    def example(x, world):
        states = []
        for row in x:
            states.append(ONE(row) * float(world.counts[0]) * row.argmax().item())
            world.counts[0] = world.counts[0] + 1
        return states

    worlds = [SimpleNamespace(counts=np.zeros(1)) for _ in LENGTHS]
    assert_like_loop(example, rows(*LENGTHS), worlds, view=lambda x: getattr(x, "counts", x))


def test_a_closure_that_outlives_its_turn_reads_that_turns_variables():
    def scaler(row):
        factor = row.argmax().item()
        return lambda v: ONE(v + row) * factor

    def example(x):
        scalers = [scaler(row) for row in x]
        return scalers[-1](x[0])

    assert_like_loop(example, rows(*LENGTHS))


def test_no_turn_gets_a_copy_of_a_large_tensor(monkeypatch):
    def example(x):
        return [(x @ row).softmax(0)[row.argmax().item() % len(x)] for row in x]

    monkeypatch.setattr(thresholds, "step_numbers", 100)
    report = assert_like_loop(example, rows(*LENGTHS))
    assert max(x.rows for x in report.steps) == len(LENGTHS)


def test_a_seed_gives_the_same_draws_when_a_batch_starts_again():
    def example(x):
        states = [nn.functional.dropout(ONE(row) + 9) * row[0].item() for row in x]
        return torch.stack(states).sum(0) + sum(a_callee_that_changes_a_list(x))

    model, batch, found = td.autobatch(example), rows(), []
    for _ in range(3):
        torch.manual_seed(1)
        found.append(model(batch))
    assert_close(found, found[:1] * 3)
