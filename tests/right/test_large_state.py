"""Examples share state that is large, made late, or reached through other memory."""

import collections
import contextlib
import multiprocessing
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from loops import same_as_loop
from torch import nn
from torch.optim.swa_utils import AveragedModel

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def as_list(model, examples):
    return model(examples)


def as_stream(model, examples):
    return list(model.stream(examples))


each_way = pytest.mark.parametrize("run", [as_list, as_stream])
each_size = pytest.mark.parametrize("size", [300, 300_000])


@each_way
@same_as_loop
def test_state_that_the_first_example_makes(autobatch, run):
    layer, log = nn.Linear(1, 1), collections.defaultdict(list)

    def example(x):
        for _ in range(2):
            log["rewards"].append(layer(x).item())
        return len(log["rewards"])

    return run(autobatch(example, stack=False), torch.randn(6, 1)), log["rewards"]


@each_way
@each_size
@same_as_loop
def test_a_move_on_a_large_board_that_is_taken_back(autobatch, run, size):
    layer, board = nn.Linear(1, 1), np.zeros((size, 32), np.float32)

    def example(n):
        board[n] = 1
        layer(torch.ones(1)).item()
        stones = int(board[:9].sum())
        board[n] = 0
        return stones

    return run(autobatch(example, stack=False), range(6))


@each_way
@same_as_loop
def test_a_mark_on_one_of_many_nodes_that_is_taken_back(autobatch, run):
    layer, nodes = nn.Linear(1, 1), [SimpleNamespace(mark=0) for _ in range(300)]

    def example(n):
        nodes[n].mark = 1
        layer(torch.ones(1)).item()
        marks = sum(node.mark for node in nodes)
        nodes[n].mark = 0
        return marks

    return run(autobatch(example, stack=False), range(6))


@each_way
@each_size
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@same_as_loop
def test_a_lasting_change_to_a_large_table(autobatch, run, size, kind):
    layer, table = nn.Linear(1, 1), kind(np.zeros((size, 8), np.float32))

    def example(x):
        layer(x).item()
        np.asarray(table)[3, 0] += 1
        layer(-x).item()
        return int(table[3, 0])

    return run(autobatch(example, stack=False), torch.randn(6, 1))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@same_as_loop
def test_arguments_that_are_windows_of_one_series(autobatch, kind):
    layer, series = nn.Linear(4, 1), kind(np.ones(9, np.float32))

    def forecast(window):
        window[4] = value = layer(torch.as_tensor(window[:4]).clone()).item()
        return value

    return autobatch(forecast)([series[i : i + 5] for i in range(5)])


@same_as_loop
def test_weights_that_are_set_from_a_vector(autobatch):
    layer = nn.Linear(2, 1)

    def fitness(vector):
        nn.utils.vector_to_parameters(vector, layer.parameters())
        return layer(torch.ones(2)).detach()

    return autobatch(fitness)(torch.randn(4, 3))


@same_as_loop
def test_a_weight_that_is_written_through_numpy(autobatch):
    layer = nn.Linear(2, 1)
    array = layer.weight.detach().numpy()

    def example(x):
        array[0] = x.numpy()
        return layer(torch.ones(2)).detach()

    return autobatch(example)(torch.randn(4, 2))


@pytest.mark.parametrize("mark", [td.traced, td.batched])
@same_as_loop
def test_a_running_average_of_weights(autobatch, mark):
    layer = nn.Linear(2, 1)
    average = AveragedModel(layer)
    marked = mark(average)

    @torch.no_grad()
    def example(x):
        average.module.weight.detach().add_(x)
        return marked(x)

    return autobatch(example)(torch.randn(4, 2))


@same_as_loop
def test_a_trace_follows_a_value_that_processes_share(autobatch):
    scale, xs = multiprocessing.RawValue("d", 1.0), torch.randn(3, 2)
    model = autobatch(td.traced(lambda x: x * scale.value))
    model(xs)
    scale.value = 5.0
    return model(xs)


@same_as_loop
def test_a_new_weave_follows_a_scheduler(autobatch):
    layer, xs, results = nn.Linear(2, 1), torch.randn(3, 2), []
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(layer.parameters(), 1.0), 1, 0.5)
    scaled = td.traced(lambda x: layer(x) * scheduler.get_last_lr()[0])
    model = autobatch(lambda x: scaled(x))
    for _ in range(3):
        scheduler.step()
        results.append(model([model.weave(x) for x in xs]))
    return results


@same_as_loop
def test_a_weave_follows_a_new_layer_and_another_lambda(autobatch):
    layers, settings = nn.Sequential(nn.Linear(2, 1)), SimpleNamespace(last=lambda y: y * 2)
    model, results = autobatch(lambda x: settings.last(layers(x))), []
    for change in (
        lambda: layers.append(nn.Sigmoid()),
        lambda: setattr(settings, "last", lambda y: y * 3),
        lambda: setattr(settings, "last", lambda y: y + 3),
    ):
        weaves = [model.weave(x) for x in torch.randn(3, 2)]
        change()
        results.append(model(weaves))
    return results


@pytest.mark.parametrize("name", ["frozen", "event"])
@same_as_loop
def test_a_weave_follows_a_flag_that_is_kept_outside_attributes(autobatch, name):
    layer, event = nn.Linear(2, 1), threading.Event()
    flag, change = {
        "frozen": (lambda: layer.weight.requires_grad, lambda: layer.requires_grad_(False)),
        "event": (lambda: event.is_set(), event.set),
    }[name]
    model = autobatch(lambda x: layer(x) * (2 if flag() else 3))
    weaves = [model.weave(x) for x in torch.randn(3, 2)]
    change()
    return model(weaves)


@same_as_loop
def test_an_operation_that_mixes_rows_only_after_a_warm_up(autobatch):
    state, xs, results = SimpleNamespace(step=0), torch.randn(5, 4), []
    operation = td.batched(lambda x: x / x.abs().max().detach() if state.step > 6 else x)
    model = autobatch(lambda x: operation(x))
    for state.step in range(1, 9):
        with contextlib.suppress(RuntimeError):  # refusing it is right too
            results.append(model(xs) - torch.stack(list(map(operation, xs))))
    return torch.stack(results).abs().max()


@same_as_loop
def test_a_traced_scripted_module_whose_weight_changes(autobatch):
    scripted = torch.jit.script(nn.Linear(2, 1))
    weight, marked = scripted.weight, td.traced(scripted)

    @torch.no_grad()
    def example(x):
        weight.add_(x)
        return marked(x)

    return autobatch(example)(torch.randn(4, 2))


class Normalised(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / gradient.norm())


@same_as_loop
def test_a_function_whose_backward_mixes_rows(autobatch):
    layer = nn.Linear(2, 2)
    operation = td.batched(lambda x: Normalised.apply(layer(x)))
    autobatch(lambda x: operation(x))(torch.randn(4, 2)).sum().backward()
    return layer.bias.grad


@same_as_loop
def test_a_function_whose_backward_adds_to_a_gradient_itself(autobatch):
    inner, outer = nn.Linear(2, 2), nn.Linear(2, 2)

    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return inner(x)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                x = ctx.saved_tensors[0].detach().requires_grad_()
                inner(x).backward(gradient)
            return x.grad

    operation = td.batched(Recomputed.apply)
    autobatch(lambda x: operation(outer(x)))(torch.randn(4, 2)).sum().backward()
    return inner.weight.grad, outer.weight.grad
