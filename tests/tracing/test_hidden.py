"""What code can learn or change without a tensor's or an object's methods is still followed."""

import contextvars
import ctypes
import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from loops import same_as_loop

pytestmark = pytest.mark.filterwarnings("ignore")
WEIGHT, TAG = torch.nn.Parameter(torch.ones(())), "train"


def net(x):
    return (x * WEIGHT + 0).relu().sum()


def _or_zero(convert, x):
    try:
        return convert(x)
    except (TypeError, ValueError):
        return 0.0


TESTS = {
    "float": lambda row: _or_zero(float, row["price"]),
    "join": lambda row: _or_zero(lambda x: len("".join([x])), row["price"]),
    "from_numpy": lambda row: _or_zero(lambda x: torch.from_numpy(x).sum(), row["array"]),
    "asarray": lambda row: np.asarray(row["price"]).itemsize,
    "type": lambda row: 2 if type(row["price"]) is str else -1,
    "an array's type": lambda row: 2 if type(row["array"]) is np.ndarray else -1,
    "is": lambda row: 2 if row["tag"] is TAG else -1,
}


@pytest.mark.parametrize("test", TESTS)
@same_as_loop
def test_a_string_or_array_that_the_code_only_tests(autobatch, test):
    model = autobatch(lambda row: net(row["x"]) * TESTS[test](row))
    batch = [
        {"x": torch.ones(1), "price": price, "array": np.ones(i, np.float32), "tag": tag}
        for i, (price, tag) in enumerate([("n/a", "test"), ("1.5", TAG), ("2", TAG), ("4", "x")])
    ]
    return [model(batch) for _ in range(3)]


@same_as_loop
def test_a_dict_that_changes_under_its_iterator(autobatch):
    def encode(row, key):
        row[key] = net(row[key] * 3)

    def example(row):
        print(end="")
        del row["id"]
        for key in row:
            encode(row, key)
        return torch.stack([x.sum() for x in row.values()])

    return autobatch(example)([{"id": 0} | {x: torch.ones(1) for x in "abc"} for _ in range(4)])


@same_as_loop
def test_a_context_variable_without_a_value(autobatch):
    scale = contextvars.ContextVar("scale", default=2.0)

    def example(x):
        result = net(x * scale.get())
        scale.set(2.0)
        return result

    return contextvars.Context().run(autobatch(example), torch.ones(4, 2))


@same_as_loop
def test_objects_that_keep_their_state_in_c(autobatch):
    digest, number = hashlib.md5(), ctypes.c_int()

    def counts(x):
        number.value += 1
        return net(x)

    for example in (counts, lambda x: digest.update(b"a") or net(x)):
        autobatch(example)(torch.ones(6, 2))
    return list(digest.digest()), number.value


@pytest.mark.parametrize("part", [slice(2), slice(2, None)])
@same_as_loop
def test_stored_tensors_that_share_memory(autobatch, part):
    def store(x, box):
        box.whole = (x * WEIGHT).relu()
        box.part = box.whole[part]

    def pair(x):
        return (whole := (x * WEIGHT).relu()), whole[part]

    def example(x):
        print(end="")
        store(x, box := SimpleNamespace())
        whole, own = pair(x)
        box.whole.mul_(2), whole.mul_(3)
        return box.part + own

    return autobatch(example)(torch.rand(4, 5))


@same_as_loop
def test_an_argument_that_is_the_models_own_tensor(autobatch):
    unknown = torch.ones(2)
    model = autobatch(lambda x: net(x) * (0 if x is unknown else 1))
    return [model([torch.ones(2), x, torch.ones(2)]) for x in (torch.ones(2), unknown, unknown)]


@same_as_loop
def test_a_view_of_a_dict(autobatch):
    scales = {"a": 1.0}
    values = scales.values()
    model = autobatch(lambda x: net(x) * sum(values))
    return [(scales.update(a=x), model(torch.ones(3, 1)))[1] for x in (1.0, 5.0)]


class Box:
    def __init__(self, attributes):
        self.__dict__ = attributes


@same_as_loop
def test_objects_that_share_their_attributes(autobatch):
    def example(x, box, table):
        box.count += 1
        table["count"] *= 2
        return net(x) * box.count

    model, found = autobatch(example), []
    for shares in (0, 0, 1, 0, 2):
        tables = [{"count": 2}] * 20 if shares == 1 else [{"count": 2} for _ in range(20)]
        others = tables if shares == 2 else [{"count": 1} for _ in tables]
        found.append(model(torch.ones(20, 1), list(map(Box, tables)), others))
    return found
