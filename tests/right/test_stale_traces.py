"""A traced function follows a change, between batches, to anything that it reads."""

import argparse
import contextvars
import dataclasses
import decimal
import functools
import itertools
import os
import sys
import threading
import weakref
from os import lstat
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from loops import same_as_loop, sequences
from torch import nn
from torch.nn.utils import parametrizations, prune

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Settings:
    scale = 1.0


SYSTEM = SimpleNamespace(ask=os.stat, table={"ask": os.lstat})


def stats_by_import(names):
    from os import stat

    return map(stat, names)


def around(autobatch, function, change, before=2):
    """The results of some batches before the change, and of two after it."""
    model, xs = autobatch(td.traced(function)), sequences()
    results = [model(xs) for _ in range(before)]
    change()
    return [*results, model(xs), model(xs)]


def setting(holder, name, value):
    return functools.partial(setattr, holder, name, value)


@pytest.mark.parametrize(
    ("save", "load"),
    [
        (np.save, np.load),
        (np.savetxt, np.loadtxt),
        (lambda path, x: x.tofile(path), np.fromfile),
        (lambda path, x: torch.save(torch.tensor(x), path), torch.load),
    ],
)
def test_a_file_that_numpy_or_torch_reads(save, load, tmp_path):
    layer, path, xs = nn.Linear(4, 2), str(tmp_path / "scale.npy"), torch.randn(32, 4)
    model = td.autobatch(lambda x: layer(x) * load(path).item())
    for scale in (1.0, 2.0, 3.0):
        save(path, np.array([scale]))
        torch.testing.assert_close(model(xs), layer(xs) * scale)


@pytest.mark.parametrize(
    "stats",
    [
        lambda x: map(os.stat, x),
        lambda x: map(lstat, x),
        lambda x, given=os.stat: map(given, x),
        lambda x: map(SYSTEM.ask, x),
        lambda x: map(SYSTEM.table["ask"], x),
        lambda x: iter(next(itertools.groupby(x, SYSTEM.ask))[:1]),
        stats_by_import,
    ],
)
def test_what_the_system_tells_a_function_that_only_c_calls(stats, tmp_path):
    layer, path, xs = nn.Linear(4, 2), tmp_path / "file", torch.randn(32, 4)
    names = [str(path)]
    model = td.autobatch(lambda x: layer(x).tanh() * next(stats(names)).st_size)
    for size in (1, 2, 3):
        path.write_bytes(bytes(size))
        torch.testing.assert_close(model(xs), layer(xs).tanh() * size)


@pytest.mark.parametrize(
    ("put", "get"),
    [
        (torch.manual_seed, torch.initial_seed),
        (torch.set_num_threads, torch.get_num_threads),
        (torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled),
        (torch.set_anomaly_enabled, torch.is_anomaly_enabled),
    ],
)
def test_a_setting_of_the_process(put, get):
    layer, xs, before = nn.Linear(4, 2), torch.randn(32, 4), get()
    model = td.autobatch(lambda x: layer(x).tanh() * (get() % 5))
    try:
        for value in (before, before, type(before)(before + 1)):
            put(value)
            torch.testing.assert_close(model(xs), layer(xs).tanh() * (value % 5))
    finally:
        put(before)


TEMPLATE = "{0.scale}"
TEMPLATES = {
    "kept": lambda x: TEMPLATE.format(x),
    "built": lambda x: ("{0." + "SCALE".lower() + "}").format(x),
    "chosen": lambda x: (TEMPLATE if x else "0").format(x),
    "mapped": lambda x: TEMPLATE.replace("0", "x").format_map({"x": x}),
    "bound": TEMPLATE.format,
    "partial": functools.partial(str.format, TEMPLATE),
    "method": lambda x: getattr(x, "SCALE".lower()),
    "operator": lambda x: getattr(x, "%cca" % 115 + "le"),  # noqa: UP031
    "inner call": lambda x: (lambda find: getattr(find("x"), TEMPLATE[3:-1]))({"x": x}.get),
    "state": lambda x: x.__getstate__()[TEMPLATE[3:-1]],
    "reduced": lambda x: x.__reduce_ex__(2)[2][TEMPLATE[3:-1]],
    "slot": lambda x, get=object.__getattribute__: get(x, TEMPLATE[3:-1]),
    "long": lambda x: (  # noqa: UP030, UP032
        "A message that is far too long to be the name of an attribute ends with {0.scale:>9}"
    ).format(x)[-9:],
}


@pytest.mark.parametrize("show", TEMPLATES.values(), ids=TEMPLATES)
def test_an_attribute_that_no_code_names(show):
    settings, layer, xs = Settings(), nn.Linear(4, 2), torch.randn(32, 4)
    model = td.autobatch(lambda x: layer(x).tanh() * float(show(settings)))
    for settings.scale in (1.0, 1.0, 2.0):
        torch.testing.assert_close(model(xs), layer(xs).tanh() * settings.scale)


@dataclasses.dataclass
class Options:
    scale: float


@pytest.mark.parametrize("kind", [SimpleNamespace, argparse.Namespace, Options])
@pytest.mark.parametrize(
    "read",
    [lambda x, _: len(str(x)), lambda x, _: len(f"{[x]}"), lambda x, y: 1 + (x == y)],
    ids=["text", "text of a list", "equality"],
)
@pytest.mark.parametrize("rounds", [lambda x: 1, lambda x: int(x[0] > 0) + 1], ids=["flat", "loop"])
def test_an_attribute_that_is_only_shown_or_compared(kind, read, rounds):
    options, usual, layer, xs = kind(scale=1), kind(scale=1), nn.Linear(4, 4), torch.randn(32, 4)

    def example(x):
        for _ in range(rounds(x)):
            x = layer(x).tanh() * read(options, usual)
        return x

    model = td.autobatch(example)
    for options.scale in (1, 1, 1, 20):
        torch.testing.assert_close(model(xs), torch.stack(list(map(example, xs))))


CONTEXTS = pytest.mark.parametrize(
    ("under", "read"),
    [
        (lambda n: decimal.localcontext(capitals=n % 2), lambda: decimal.getcontext().capitals),
        (lambda n: decimal.localcontext(prec=n), lambda: len(str(decimal.Decimal(1) / 3))),
        (lambda n: np.printoptions(precision=n), lambda: len(str(np.ones(1) / 3))),
        (lambda n: np.errstate(over=["ignore", "warn"][n % 2]), lambda: len(np.geterr()["over"])),
    ],
)


@CONTEXTS
def test_a_setting_that_an_example_changes_between_two_calls(under, read):
    layer, xs = nn.Linear(4, 2), torch.randn(32, 4)

    def scaled(x):
        return layer(x).tanh().sum() * read()

    def example(x):
        with under(2):
            first = scaled(x).tolist()
        with under(3):
            return first + scaled(x)

    model = td.autobatch(example)
    for _ in range(3):
        torch.testing.assert_close(model(xs), torch.stack(list(map(example, xs))))


@CONTEXTS
def test_a_setting_of_numpy_or_decimal(under, read):
    layer, xs = nn.Linear(4, 2), torch.randn(32, 4)
    model = td.autobatch(lambda x: layer(x).tanh() * read())
    for value in (2, 2, 3):
        with under(value):
            torch.testing.assert_close(model(xs), layer(xs).tanh() * read())


SCRIPT = """
import importlib, pkgutil, sys
from sys import modules
from importlib import import_module as find
kept = [find]
LISTED, TABLE = [sys.modules[__name__]], dict(own=sys.modules[__name__])
def here(): return sys.modules[__name__]
def example(x): return layers.out(x).tanh() * {}
"""


def script(monkeypatch, factor):
    module = ModuleType("script")
    monkeypatch.setitem(sys.modules, "script", module)
    module.layers, module.NAME = nn.ModuleDict({"out": nn.Linear(4, 2)}), "scale"
    module.load = lambda name: sys.modules[name]
    exec(SCRIPT.format(factor), vars(module))
    return module


@pytest.mark.parametrize(
    "factor",
    [
        "scale",
        "eval(NAME)",
        "globals()[NAME]",
        "here.__globals__[NAME]",
        "here().scale",
        "LISTED[0].scale",
        "TABLE['own'].scale",
        "modules[__name__].scale",
        "load(__name__).scale",
        "pkgutil.resolve_name('script:scale')",
        "sys.modules['script'].scale",
        "importlib.import_module('script').scale",
        "sys.modules['tpircs'[::-1]].scale",
        "find('tpircs'[::-1]).scale",
        "kept[0]('tpircs'[::-1]).scale",
    ],
)
def test_a_global_however_it_is_reached(factor, monkeypatch):
    module, xs = script(monkeypatch, factor), torch.randn(32, 4)
    model = td.autobatch(module.example)
    for module.scale in (1.0, 1.0, 2.0):
        torch.testing.assert_close(model(xs), module.example(xs))


def test_a_module_that_a_global_string_names(monkeypatch):
    module, xs = script(monkeypatch, "importlib.import_module(NAME).scale"), torch.randn(32, 4)
    monkeypatch.setitem(sys.modules, module.NAME, settings := ModuleType(module.NAME))
    model = td.autobatch(module.example)
    for settings.scale in (1.0, 1.0, 2.0):
        torch.testing.assert_close(model(xs), module.example(xs))


def test_each_example_takes_its_own_line_of_standard_input(monkeypatch, tmp_path):
    (path := tmp_path / "input").write_text("\n".join(map(str, range(32))))
    layer, xs = nn.Linear(4, 2), torch.randn(32, 4)
    with path.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        found = td.autobatch(lambda x: layer(x).tanh() * int(next(sys.stdin)))(xs)
    torch.testing.assert_close(found, layer(xs).tanh() * torch.arange(32)[:, None])


def test_names_that_only_sound_like_lookups_cost_no_trace(monkeypatch):
    module = script(monkeypatch, "modules.locate + len(modules.filter)")
    module.modules = SimpleNamespace(locate=2, filter="", log=print)
    assert len(td.explain(td.autobatch(module.example), torch.randn(32, 4)).steps) == 1


def test_a_global_that_is_named_like_an_attribute_costs_no_trace(monkeypatch, counts):
    module, xs = script(monkeypatch, "2"), torch.randn(32, 4)
    model, module.out = td.autobatch(module.example, fuse=False), None
    module.out, traces = model(xs), counts.traces
    for _ in range(4):
        module.out = model(xs)
    assert counts.traces == traces > 0 and not counts.looped_examples


@same_as_loop
def test_an_object_behind_a_weak_reference(autobatch):
    reference = weakref.ref(settings := Settings())
    return around(
        autobatch, lambda x: x.sum(0) * reference().scale, setting(settings, "scale", 3.0)
    )


@same_as_loop
def test_an_object_behind_a_weak_proxy(autobatch):
    proxy = weakref.proxy(settings := Settings())
    return around(autobatch, lambda x: x.sum(0) * proxy.scale, setting(settings, "scale", 3.0))


@same_as_loop
def test_an_object_in_a_weak_dictionary(autobatch):
    table = weakref.WeakValueDictionary(a=(settings := Settings()))
    return around(autobatch, lambda x: x.sum(0) * table["a"].scale, setting(settings, "scale", 3.0))


@same_as_loop
def test_an_attribute_of_a_parameter(autobatch):
    w = nn.Parameter(torch.ones(4))
    w.scale = 1.0
    return around(autobatch, lambda x: x.sum(0) * w * w.scale, setting(w, "scale", 3.0))


@same_as_loop
def test_an_attribute_that_a_parameter_did_not_have(autobatch):
    w = nn.Parameter(torch.ones(4))
    change = setting(w, "scale", 3.0)
    return around(autobatch, lambda x: x.sum(0) * w * getattr(w, "scale", 1.0), change)


@same_as_loop
def test_the_gradient_of_a_parameter(autobatch):
    w = nn.Parameter(torch.ones(4))
    w.grad = torch.ones(4)
    return around(autobatch, lambda x: x.sum(0) * w.grad, setting(w, "grad", torch.full((4,), 2.0)))


@same_as_loop
def test_an_attribute_whose_name_is_computed(autobatch):
    class Net(nn.Module):
        def forward(self, x):
            return sum(getattr(self, f"weight_{task}") * x.sum(0) for task in "ab")

    net = Net()
    net.weight_a, net.weight_b = 1.0, 2.0
    return around(autobatch, net, setting(net, "weight_a", 9.0), before=1)


INSTALLED = """
import torch

class Net(torch.nn.Module):
    def forward(self, x):
        return x.sum(0) / self.settings.scale
"""


@same_as_loop
def test_the_settings_of_a_model_that_lies_in_site_packages(autobatch, monkeypatch):
    module = ModuleType("installed_models")
    module.__file__ = "/venv/lib/site-packages/installed_models.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(INSTALLED, vars(module))
    net = module.Net()
    net.settings = Settings()
    net.settings.scale = 1.0
    return around(autobatch, net, setting(net.settings, "scale", 3.0), before=1)


@pytest.mark.parametrize(
    "read", [lambda: os.environ["SCALE"], lambda: os.getenv("SCALE")], ids=["environ", "getenv"]
)
@same_as_loop
def test_an_environment_variable(autobatch, read, monkeypatch):
    monkeypatch.setenv("SCALE", "1")
    change = functools.partial(monkeypatch.setenv, "SCALE", "2")
    return around(autobatch, lambda x: x.sum(0) * float(read()), change)


@same_as_loop
def test_a_context_variable(autobatch):
    scale = contextvars.ContextVar("scale", default=1.0)
    return around(autobatch, lambda x: x.sum(0) * scale.get(), lambda: scale.set(2.0))


@same_as_loop
def test_a_thread_local(autobatch):
    local = threading.local()
    local.scale = 1.0
    return around(autobatch, lambda x: x.sum(0) * local.scale, setting(local, "scale", 2.0))


@same_as_loop
def test_an_event(autobatch):
    event = threading.Event()
    return around(autobatch, lambda x: x.sum(0) * (2 if event.is_set() else 1), event.set)


@same_as_loop
def test_the_default_dtype(autobatch):
    layer, change = nn.Linear(4, 4), functools.partial(torch.set_default_dtype, torch.float64)
    try:
        return around(autobatch, lambda x: layer(x).sum(0) * torch.ones(4), change)
    finally:
        torch.set_default_dtype(torch.float32)


@same_as_loop
def test_a_class_attribute(autobatch):
    class Net(nn.Module):
        scale = 1.0

        def forward(self, x):
            return x.sum(0) * type(self).scale

    return around(autobatch, Net(), setting(Net, "scale", 2.0))


@same_as_loop
def test_a_patched_method(autobatch):
    class Net(nn.Module):
        def finish(self, x):
            return x

        def forward(self, x):
            return self.finish(x.sum(0))

    return around(autobatch, Net(), setting(Net, "finish", lambda self, x: -x))


@same_as_loop
def test_the_class_of_an_object(autobatch):
    class Single:
        def scale(self):
            return 1.0

    class Double:
        def scale(self):
            return 2.0

    rule = Single()
    return around(autobatch, lambda x: x.sum(0) * rule.scale(), setting(rule, "__class__", Double))


@same_as_loop
def test_the_defaults_of_a_function(autobatch):
    def total(x, scale=1.0):
        return x.sum(0) * scale

    return around(autobatch, total, setting(total, "__defaults__", (2.0,)))


@same_as_loop
def test_the_code_of_a_function(autobatch):
    """A notebook's autoreload replaces it."""

    def total(x):
        return x.sum(0)

    return around(autobatch, total, setting(total, "__code__", (lambda x: -x.sum(0)).__code__))


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
@same_as_loop
def test_a_cached_function_whose_cache_is_cleared(autobatch, is_warm):
    settings = {"scale": 1.0}

    @functools.lru_cache
    def scale():
        return settings["scale"]

    def change():
        settings["scale"] = 2.0
        scale.cache_clear()

    if is_warm:
        scale()
    return around(autobatch, lambda x: x.sum(0) * scale(), change)


@same_as_loop
def test_a_renamed_key(autobatch):
    scales = {"a": 2.0}

    def rename():
        scales["b"] = scales.pop("a")

    return around(autobatch, lambda x: x.sum(0) * scales.get("a", 1.0), rename)


@same_as_loop
def test_an_item_of_a_large_dict(autobatch):
    idf = {f"w{i}": 1.0 for i in range(3000)}
    return around(autobatch, lambda x: x.sum(0) * idf["w1"], lambda: idf.update(w1=3.0), before=1)


@same_as_loop
def test_an_array_of_class_counts(autobatch):
    counts = np.ones(4)

    def weigh(x):
        return x.sum(0) * torch.tensor(counts / counts.sum()).float()

    return around(autobatch, weigh, lambda: np.add.at(counts, 1, 5), before=1)


@same_as_loop
def test_an_entry_of_a_large_array(autobatch):
    array = np.ones((1000, 400))
    return around(autobatch, lambda x: x.sum(0) * float(array[5, 5]), lambda: array.fill(2))


@same_as_loop
def test_the_shape_of_an_array(autobatch):
    array = np.arange(6.0).reshape(2, 3)
    change = setting(array, "shape", (3, 2))
    return around(autobatch, lambda x: x.sum(0) * float(array[1, 0]), change)


@same_as_loop
def test_a_sparse_matrix(autobatch):
    matrix = pytest.importorskip("scipy.sparse").csr_matrix(np.eye(4))

    def project(x):
        return x.sum(0) @ torch.tensor(matrix.toarray()).float()

    return around(autobatch, project, lambda: matrix.data.fill(2))


@same_as_loop
def test_an_array_that_shares_a_tensors_memory(autobatch):
    tensor = torch.ones(4)
    array = tensor.numpy()
    return around(autobatch, lambda x: x.sum(0) * torch.tensor(array), lambda: tensor.mul_(2))


@same_as_loop
def test_a_tensor_that_is_used_as_a_number(autobatch):
    scale = torch.tensor(1.0)
    return around(autobatch, lambda x: x.sum(0) * torch.full((4,), scale), lambda: scale.mul_(2))


@same_as_loop
def test_the_mean_of_a_distribution(autobatch):
    normal = torch.distributions.Normal(torch.zeros(4), torch.ones(4), validate_args=False)
    change = setting(normal, "loc", torch.ones(4))
    return around(autobatch, lambda x: normal.log_prob(x).sum(0), change)


@same_as_loop
def test_the_learning_rate_of_an_optimizer(autobatch):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
    change = functools.partial(optimizer.param_groups[0].update, lr=1.0)
    return around(autobatch, lambda x: x.sum(0) * optimizer.param_groups[0]["lr"], change)


@same_as_loop
def test_a_layer_appended_to_a_sequential(autobatch):
    net = nn.Sequential(nn.Linear(4, 4))
    return around(autobatch, lambda x: net(x).sum(0), lambda: net.append(nn.Tanh()))


@same_as_loop
def test_a_layer_added_to_a_module_dict(autobatch):
    layers = nn.ModuleDict({"a": nn.Tanh()})

    def total(x):
        return sum(layer(x).sum(0) for layer in layers.values())

    return around(autobatch, total, lambda: layers.update({"b": nn.ReLU()}))


@same_as_loop
def test_a_layer_that_gets_a_parametrization(autobatch):
    layer = nn.Linear(4, 4)

    def change():
        parametrizations.weight_norm(layer)
        layer.parametrizations.weight.original0.data.mul_(2)

    return around(autobatch, lambda x: layer(x).sum(0), change)


@same_as_loop
def test_a_layer_that_gets_pruned(autobatch):
    layer = nn.Linear(4, 4)
    change = functools.partial(prune.l1_unstructured, layer, "weight", 0.5)
    return around(autobatch, lambda x: layer(x).sum(0), change)


@same_as_loop
def test_a_replaced_weight_of_an_lstm(autobatch):
    lstm = nn.LSTM(4, 4)
    change = setting(lstm, "weight_ih_l0", nn.Parameter(torch.ones(16, 4)))
    return around(autobatch, lambda x: lstm(x)[0].sum(0), change)


@pytest.mark.parametrize("mark", [td.traced, td.batched])
@pytest.mark.parametrize("fuse", [False, True])
def test_a_function_of_torchs_that_is_patched(mark, fuse, monkeypatch):
    layer, linear = nn.Linear(4, 4), nn.functional.linear
    cell = mark(lambda x: layer(x).tanh())
    model, xs = td.autobatch(lambda x: cell(cell(x)), fuse=fuse), torch.randn(8, 4)
    for holder, name, patch in [
        (nn.functional, "linear", linear),
        (nn.functional, "linear", lambda x, weight, bias: linear(x, weight * 2, bias)),
        (nn.Linear, "forward", lambda self, x: linear(x, self.weight)),
    ]:
        monkeypatch.setattr(holder, name, patch)
        for _ in range(2):
            torch.testing.assert_close(model(xs), layer(layer(xs).tanh()).tanh())


def test_the_default_dtype_of_a_constant_in_compiled_code():
    cell = td.batched(lambda x: (x + torch.tensor(1000 + 1 / 3)).sin())
    model, xs = td.autobatch(lambda x: cell(cell(x)), fuse=True), torch.randn(8, 4).double()
    try:
        for dtype in torch.float32, torch.float64:
            torch.set_default_dtype(dtype)
            torch.testing.assert_close(model(xs), cell.module(cell.module(xs)))
    finally:
        torch.set_default_dtype(torch.float32)
