"""What a marked operation does besides giving its result happens once for each call."""

import io
import itertools
import logging
import queue
from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from loops import same_as_loop, sequences
from torch import nn

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def four_batches(model, examples):
    """Later batches find the operation known, and must not skip its effects."""
    return [model(examples) for _ in range(4)]


def logger_and_records(level):
    logger, handler, records = logging.Logger("model", level), logging.Handler(), []
    handler.emit = records.append
    logger.addHandler(handler)
    return logger, records


@same_as_loop
def test_a_traced_step_appends_to_the_cache_that_it_is_given(autobatch):
    key = nn.Linear(4, 4)

    @td.traced
    def step(x, cache):
        cache.append(key(x))
        keys = torch.stack(cache)
        return (keys @ x).softmax(0) @ keys

    def decode(xs):
        cache = []
        for x in xs:
            result = step(x, cache)
        return result

    return autobatch(decode)(sequences())


@same_as_loop
def test_a_traced_function_replaces_an_item_of_a_dict(autobatch):
    layer = nn.Linear(4, 4)

    @td.traced
    def update(graph):
        graph["h"] = layer(graph["h"]).tanh()
        return graph["h"].mean(0)

    def network(x):
        graph = {"h": x}
        return update(graph) + update(graph)

    return autobatch(network)(sequences())


@same_as_loop
def test_a_traced_function_changes_the_fields_of_a_dataclass(autobatch):
    @dataclass
    class State:
        h: torch.Tensor
        steps: int = 0

    layer = nn.Linear(4, 4)

    @td.traced
    def step(state):
        state.h = layer(state.h)
        state.steps += 1
        return state.h.sum()

    def network(x):
        state = State(x)
        step(state)
        step(state)
        return state.h.sum() + state.steps

    return autobatch(network)(sequences())


@same_as_loop
def test_a_model_that_is_one_traced_call_changes_its_examples(autobatch):
    layer = nn.Linear(4, 4)

    @td.traced
    def annotate(example):
        example["h"] = layer(example["x"]).sum()
        return example["h"]

    model = autobatch(annotate)
    for _ in range(2):
        model(examples := [{"x": x} for x in sequences()])
    return [example["h"] * 1 for example in examples]


@same_as_loop
def test_a_list_that_a_traced_function_hands_back_is_the_same_list(autobatch):
    double = td.traced(lambda x, cache: (x * 2, cache))

    def network(x):
        y, returned = double(x, cache := [])
        returned.append(1)
        return y.sum() + len(cache)

    return autobatch(network)(sequences())


@pytest.mark.parametrize(
    ("written", "initial"), [(True, lambda x: len(x) == 3), (3, len)], ids=["flag", "number"]
)
@same_as_loop
def test_a_write_to_an_argument_that_changes_nothing_in_the_first_call(autobatch, written, initial):
    @td.traced
    def double(x, notes):
        notes["value"] = written
        return x * 2

    def network(x):
        notes = {"value": initial(x)}
        return double(x, notes).sum() + notes["value"]

    return autobatch(network)(sequences((3, 7, 5, 2)))


@pytest.mark.parametrize("initial", [{}, {"length": 3}], ids=["new", "as in the first call"])
@same_as_loop
def test_a_traced_method_leaves_a_length_on_self(autobatch, initial):
    class Mean(nn.Module):
        @td.traced
        def total(self, x):
            self.length = len(x)
            return x.sum(0)

        def forward(self, x):
            return self.total(x) / self.length

    net = Mean()
    vars(net).update(initial)
    return autobatch(net)(sequences((3, 7, 5, 2)))


@same_as_loop
def test_a_batched_method_leaves_an_auxiliary_loss_on_self(autobatch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        @td.batched
        def cell(self, x):
            h = self.layer(x)
            self.auxiliary_loss = h.square().mean()
            return h

        def forward(self, x):
            return self.cell(x).sum() + self.auxiliary_loss

    return autobatch(Net())(torch.randn(5, 4))


@same_as_loop
def test_a_batched_method_whose_write_changes_nothing_in_the_first_call(autobatch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.largest = 0

        @td.batched
        def cell(self, x):
            self.largest = max(x.tolist())
            return x * 1.0

        def forward(self, x):
            return self.cell(x) + self.largest

    return autobatch(Net())([0, 0, 1, 2])


@same_as_loop
def test_a_forward_hook_collects_one_row_for_each_example(autobatch):
    layer, activations = nn.Linear(4, 4), []
    layer.register_forward_hook(lambda module, given, result: activations.append(result.detach()))
    net = td.batched(layer)
    autobatch(lambda x: net(x))(torch.randn(5, 4))
    return torch.cat(activations)


@same_as_loop
def test_a_backward_hook_sees_each_examples_gradient(autobatch):
    layer, norms = nn.Linear(4, 4), []
    layer.register_full_backward_hook(lambda module, _, grads: norms.append(grads[0].norm()))
    net = td.batched(layer)
    autobatch(lambda x: net(x))(torch.randn(4, 4, requires_grad=True)).square().sum().backward()
    return torch.stack(norms).sort().values


@same_as_loop
def test_a_batched_layer_with_spectral_norm_iterates_once_for_each_call(autobatch):
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    net = td.batched(layer)
    return autobatch(lambda x: net(x))(torch.randn(4, 4)), layer.state_dict()


@same_as_loop
def test_a_traced_function_advances_an_iterator(autobatch):
    numbers = itertools.count()
    return four_batches(autobatch(td.traced(lambda x: x.sum(0) * next(numbers))), sequences())


@same_as_loop
def test_a_traced_function_updates_a_counter(autobatch):
    counts = Counter()

    @td.traced
    def total(x):
        counts.update(["calls"])
        return x.sum(0)

    return four_batches(autobatch(total), sequences()), counts["calls"]


@same_as_loop
def test_a_traced_function_prints(autobatch):
    file = io.StringIO()

    @td.traced
    def total(x):
        print("called", file=file)
        return x.sum(0)

    return four_batches(autobatch(total), sequences()), len(file.getvalue())


@pytest.mark.parametrize("level", [logging.NOTSET, logging.ERROR], ids=["always", "later"])
@same_as_loop
def test_a_traced_function_logs_while_its_level_is_enabled(autobatch, level):
    logger, records = logger_and_records(level)

    @td.traced
    def total(x):
        logger.warning("called")
        return x.sum(0)

    model, xs = autobatch(total), sequences()
    results = [model(xs), model(xs)]
    if level:
        logger.setLevel(logging.DEBUG)
        logger._cache.clear()  # which `setLevel` does only for loggers from `getLogger`
    return results, model(xs), model(xs), len(records)


@pytest.mark.parametrize("mark", [td.traced, td.batched], ids=["traced", "batched"])
@same_as_loop
def test_an_operation_puts_to_a_queue(autobatch, mark):
    events = queue.Queue()

    @mark
    def total(x):
        events.put(1)
        return x.sum(-2)

    xs = sequences() if mark is td.traced else [torch.randn(3, 4)] * 3
    return four_batches(autobatch(total), xs), events.qsize()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["partial", "map"])
def test_a_print_that_only_c_calls_comes_once_for_each_example(how, capsys):
    layer, log = nn.Linear(4, 4), partial(print, "seen")

    def by_partial(x):
        log()
        return layer(x).tanh()

    def by_map(x):
        list(map(print, ["seen"]))
        return layer(x).tanh()

    model = td.autobatch(by_partial if how == "partial" else by_map)
    for _ in range(3):
        model(torch.randn(5, 4))
        assert capsys.readouterr().out.count("seen") == 5
