"""Code that torch's function modes cannot see into gives the loop's values and gradients."""

import copy
import ctypes
import math
import pprint
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from models import assert_same
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore")


class Subclass(torch.Tensor):
    pass


class SineForCosine(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        func = torch.ops.aten.sin.default if func is torch.ops.aten.cos.default else func
        return func(*args, **kwargs or {})


def by_address(h):
    y = h.detach().clone()
    ctypes.c_double.from_address(y.data_ptr()).value += 3
    return y


def by_dlpack(h):
    y = h.detach().clone()
    torch.from_dlpack(y).add_(1)
    return y


def running_statistics(h):
    mean, variance = h[0].detach() * 1, h[0].detach().abs() + 1
    F.batch_norm(h, mean, variance, training=True)
    return mean + variance


def under_a_dispatch_mode(h):
    for _ in range(12):  # so often that the call gets a shortcut
        h = h.cos()
    with SineForCosine():
        return h.detach().cos()


def forward_mode(h):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(h, h.cos()).sin()).tangent


def in_a_pool(h):
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(torch.tanh, h.unbind()))


def in_a_thread(h):
    found = []
    thread = threading.Thread(target=lambda: found.append(float(h.sum())))
    thread.start()
    thread.join()
    return found[0]


def only_plain_tensors(h):
    assert h.__class__ is torch.Tensor
    return h


def by_class(h):
    are_tensors = set(map(type, [h, h * 2])) == {torch.Tensor} and type(h) is torch.Tensor
    return 2 if are_tensors and type(h[h > 0]) in (torch.Tensor, list) else 3


def by_array(h):
    y = h.detach().clone()
    np.asarray(y)[0] = 3
    return y


def by_shallow_copy(h):
    copy.copy(y := h.detach().clone()).add_(1)
    return y


def with_a_hook_on_its_node(h):
    if (y := h.sin()).grad_fn is not None:
        y.grad_fn.register_prehook(lambda gradients: (3 * gradients[0],))
    return y


class Doubled:
    """An object that handles torch's calls, as a linear operator does."""

    def __init__(self, x):
        self.x = x

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func(*[2 * y.x if type(y) is cls else y for y in args])


CASES = [
    by_class,
    lambda h: 2 if type(h).__name__ == "Tensor" else 3,
    lambda h: getattr(h, "value", h),
    lambda h: len(pprint.pformat({"best": h.argmax(1)})),
    by_array,
    by_shallow_copy,
    with_a_hook_on_its_node,
    lambda h: torch.add(h, Doubled(h)),
    lambda h: sum(map(ord, str(h.argmax(1)) + repr([h[h > 0].long()]))),
    lambda h: pad_packed_sequence(pack_sequence([h[:1], h], enforce_sorted=False))[0],
    by_address,
    by_dlpack,
    running_statistics,
    under_a_dispatch_mode,
    forward_mode,
    in_a_pool,
    in_a_thread,
    only_plain_tensors,
    lambda h: h.detach().clone().apply_(math.sin),
    lambda h: h.detach().clone().map_(h.detach(), max),
    lambda h: h.as_subclass(Subclass).sin().as_subclass(torch.Tensor),
    lambda h: torch.nested.as_nested_tensor([h, h[:1]]).to_padded_tensor(0.0),
    lambda h: torch.nested.as_nested_tensor([h, h[:1]], layout=torch.jagged).values(),
]


def assert_as_in_a_loop(code, mark, reset=lambda: None):
    layer = nn.Linear(3, 3).double()
    first, batch = mark(layer), [torch.randn(n, 3, dtype=torch.float64) for n in (4, 2, 5, 3) * 2]

    def example(x, first=first):
        h = first(x)
        while h.norm() > 2:
            h = h / 2
        return (h.sum() * code(h)).sum()

    def looped():
        reset()
        expected = torch.stack([example(x, layer) for x in batch])
        reset()
        return expected

    model = td.autobatch(example)
    for _ in range(3):
        expected = looped()
        assert_same(model(batch), expected, layer.parameters())
    expected = looped()
    torch.testing.assert_close(torch.stack(list(model.stream(batch))), expected)


MARKS = pytest.mark.parametrize("mark", [lambda x: x, td.batched], ids=["plain", "marked"])


@MARKS
@pytest.mark.parametrize("code", CASES)
def test_it_gives_the_loops_result(code, mark):
    assert_as_in_a_loop(code, mark)


@MARKS
@pytest.mark.parametrize(
    "convert",
    [
        lambda module: torch.jit.trace(module, torch.ones(2, 3, dtype=torch.float64)),
        lambda module: torch.jit.freeze(torch.jit.script(module.eval())),
    ],
    ids=["traced", "frozen"],
)
def test_a_torchscript_module(convert, mark):
    assert_as_in_a_loop(convert(nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double()), mark)


@MARKS
def test_torchscript_sees_true_sizes_and_strides(mark):
    def describe(x):
        return x.size(0) + 10 * x.size(1) + (100 if x.is_contiguous() else 0)

    scripted = torch.jit.script(describe)
    assert_as_in_a_loop(lambda h: scripted(h) + 2 * scripted(h.T), mark)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.last = 0, torch.zeros(3, dtype=torch.float64)

    def forward(self, x):
        self.count += 1
        self.last = self.last / 2 + x.detach().mean(0)
        return x * self.count + self.last


@MARKS
def test_a_scripted_module_that_keeps_a_state(mark):
    module = torch.jit.script(Counting())

    def reset():
        module.count, module.last = 0, torch.zeros(3, dtype=torch.float64)

    assert_as_in_a_loop(module, mark, reset)


def test_a_test_of_the_class_costs_no_batching_and_leaves_nothing_behind():
    layer, names = nn.Linear(3, 3), set(map(str, globals()))
    model = td.autobatch(lambda x: layer(x).tanh() * by_class(layer(x)))
    steps = td.explain(model, torch.ones(32, 3)).steps
    assert steps and all(step.rows >= 32 for step in steps)
    assert set(map(str, globals())) == names


def test_an_error_that_a_loop_has_too_names_its_example():
    layer = nn.Linear(3, 3)
    model = td.autobatch(lambda x, y: layer(x) @ y)
    with pytest.raises(RuntimeError) as caught:
        model(torch.ones(3, 3), [torch.ones(3), torch.ones(3), torch.ones(2)])
    assert caught.value.example_index == 2
