"""Code in C may keep a state that nothing shows, so no trace may stand in for its calls."""

import ctypes
import dataclasses
import mmap
import re
import sqlite3
from collections import OrderedDict
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from models import assert_same
from PIL import Image
from tokenizers.normalizers import BertNormalizer
from torch import nn

import treefold as td

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("always_batched")]
MARKS = pytest.mark.parametrize("mark", [lambda x: x, td.traced], ids=["plain", "traced"])


@pytest.fixture
def disguised(monkeypatch):
    """Make one of torch's own pybind11 functions pass for an extension's."""

    def disguise(function):
        monkeypatch.setattr(function, "__module__", "extension")
        return function

    return disguise


def assert_follows(read, prepare, mark, in_loop=False):
    layer, xs = nn.Linear(3, 3), [torch.randn(n, 3) for n in (4, 2, 5, 3) * 2]

    def scaled(x):
        return layer(x).tanh().sum() * read()

    def example(x, scaled=scaled):
        return sum([scaled(row) for row in x]) if in_loop else scaled(x)

    model = td.autobatch(partial(example, scaled=mark(scaled)))
    for batch in range(4):
        prepare(batch)
        expected = torch.stack(list(map(example, xs)))
        prepare(batch)
        assert_same(model(xs), expected, layer.parameters())


@MARKS
@pytest.mark.parametrize("in_loop", [False, True])
def test_a_function_of_ctypes_is_called_by_each_example(mark, in_loop):
    library = ctypes.CDLL(None)
    assert_follows(lambda: library.rand() % 7, library.srand, mark, in_loop)


@MARKS
@pytest.mark.parametrize("wrap", [lambda x: x, partial], ids=["direct", "partial"])
def test_a_function_of_pybind11_is_asked_again(mark, wrap, disguised, request):
    write = torch._C._jit_set_num_profiled_runs
    request.addfinalizer(partial(write, write(1)))
    read = wrap(disguised(torch._C._jit_get_num_profiled_runs))
    assert_follows(lambda: read(), write, mark)


@MARKS
def test_an_attribute_that_is_kept_in_rust_is_read_again(mark):
    normalizer = BertNormalizer()

    def prepare(batch):
        normalizer.lowercase = batch % 2 == 0

    assert_follows(lambda: 1 + normalizer.lowercase, prepare, mark)


@MARKS
def test_a_class_in_c_that_names_no_module_is_read_again(mark):
    image = Image.new("L", (2, 2))
    assert_follows(lambda: image.getpixel((0, 0)), partial(image.putpixel, (0, 0)), mark)


def test_pythons_own_classes_that_name_no_module_cost_no_trace():
    layer, match, keys = nn.Linear(3, 3), re.compile("a").match, type(OrderedDict().keys())

    def example(x):
        return layer(x).tanh() * bool(match("a") and keys)

    report = td.explain(td.autobatch(example), torch.randn(32, 3))
    assert [step.op for step in report.steps] == ["example"]


class Keeper(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.tools, self.read = {"text": [BertNormalizer()]}, read
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        assert not dataclasses.is_dataclass(self)  # a library that computes a name
        return self.layer(x).tanh() * self.read(self)


def test_an_object_that_a_model_only_keeps_costs_no_trace():
    module = Keeper(lambda _: 2)
    report = td.explain(td.autobatch(module), torch.randn(32, 3))
    assert [step.op for step in report.steps] == ["Keeper"]


@pytest.mark.parametrize(
    "find", [lambda x: x.tools, lambda x: getattr(x, "TOOLS".lower())], ids=["named", "computed"]
)
def test_an_object_that_is_found_late_is_read_again(find):
    module, xs = Keeper(lambda x: 1 + find(x)["text"][0].lowercase), torch.randn(32, 3)
    model = td.autobatch(module)
    for batch in range(4):
        module.tools["text"][0].lowercase = batch % 2 == 0
        torch.testing.assert_close(model(xs), module(xs))


@pytest.mark.parametrize(
    "view", [lambda x: x, memoryview, lambda x: np.frombuffer(memoryview(x).toreadonly(), "u1")]
)
@pytest.mark.parametrize("make", [bytearray, partial(mmap.mmap, -1)])
def test_memory_that_another_may_write_to_is_read_again(make, view):
    shown = view(memory := make(4))
    assert_follows(lambda: int(shown[0]), partial(memory.__setitem__, 0), lambda x: x)


def test_an_attribute_of_a_database_is_read_again():
    with closing(sqlite3.connect(":memory:")) as database:
        levels, put = ["DEFERRED", "IMMEDIATE"] * 2, partial(setattr, database, "isolation_level")
        assert_follows(lambda: len(database.isolation_level), lambda n: put(levels[n]), lambda x: x)


@pytest.mark.parametrize(("mode", "buffering"), [("rb", 0), ("rb", -1), ("r", -1), ("r+", -1)])
def test_each_example_takes_its_own_line_of_a_file(mode, buffering, tmp_path):
    (path := tmp_path / "numbers").write_text("\n".join(map(str, range(96))))
    layer, xs = nn.Linear(3, 3), torch.randn(32, 3)
    with path.open(mode, buffering) as file:
        model = td.autobatch(lambda x: layer(x).tanh() * int(next(file)))
        for scales in torch.arange(96).view(3, 32, 1):
            assert_same(model(xs), layer(xs).tanh() * scales, layer.parameters())


def test_cpp_that_takes_tensors_gets_real_ones(disguised):
    layer, address_of = nn.Linear(3, 3), disguised(torch._C._data_address)

    def example(x):
        h = layer(x)
        return h.sum() * (address_of(h) != 0)

    xs = torch.randn(8, 3)
    expected = torch.stack(list(map(example, xs)))
    assert_same(td.autobatch(example)(xs), expected, layer.parameters())
    torch.testing.assert_close(torch.stack(list(td.autobatch(example).stream(xs))), expected)


def test_inside_an_autograd_function_it_costs_no_batching(disguised, counts):
    layer, address_of = nn.Linear(3, 3), disguised(torch._C._data_address)

    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * (address_of(x) != 0)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    xs = torch.randn(8, 3)
    assert_same(td.autobatch(lambda x: Copy.apply(layer(x)))(xs), layer(xs), layer.parameters())
    assert counts.looped_examples == 0
