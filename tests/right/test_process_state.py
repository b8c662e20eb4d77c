"""Examples use locks, streams and settings of the process across a read, or fail after effects."""

import contextlib
import io
import sys
import threading
import warnings
from types import ModuleType

import pytest
import torch
from loops import same_as_loop
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import treefold as td


def reader():
    layer = nn.Linear(1, 1)
    return lambda: layer(torch.ones(1)).item()


@same_as_loop
def test_a_lock_that_is_held_across_a_read(autobatch):
    read, lock = reader(), threading.Lock()

    def example(n):
        is_taken = lock.acquire(blocking=False)
        try:
            return read() + n * is_taken
        finally:
            if is_taken:
                lock.release()

    model = autobatch(example)
    return [model([1, 2, 3]) for _ in range(3)]


@same_as_loop
def test_output_that_is_redirected_across_a_read(autobatch):
    read = reader()

    def example(n):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            read()
            print(n)
        return int(output.getvalue())

    return autobatch(example)([1, 2, 3])


@same_as_loop
def test_warnings_that_are_caught_across_a_read(autobatch):
    read = reader()

    def example(n):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            read()
            warnings.warn(str(n), stacklevel=1)
        return int(str(caught[-1].message))

    return autobatch(example)([1, 2, 3])


@same_as_loop
def test_a_shared_file_in_memory(autobatch):
    read, log = reader(), io.StringIO()
    autobatch(lambda n: (log.write(str(n)), read(), log.write(str(n)))[1])([1, 2, 3])
    return int(log.getvalue())


@same_as_loop
def test_a_setting_of_an_installed_package(autobatch, monkeypatch):
    read, package = reader(), ModuleType("package")
    package.__file__, package.level = "site-packages/package.py", 0
    monkeypatch.setitem(sys.modules, "package", package)

    def example(n):
        package.level = n
        return read() + package.level

    return autobatch(example)([1, 2, 3])


@same_as_loop
def test_an_array_sees_a_later_write_to_its_tensor(autobatch):
    layer = nn.Linear(2, 2)

    def example(x):
        h = layer(x).detach()
        array = h.numpy()
        h += 1
        return torch.tensor(array.tolist())

    return autobatch(example)(torch.randn(3, 2))


@same_as_loop
def test_a_failed_batch_leaves_only_what_came_before_the_failure(autobatch):
    table, log = nn.Embedding(5, 2), []
    with pytest.raises(IndexError):
        autobatch(lambda word: (table(torch.tensor(word)), log.append(word))[0])([1, 12, 3])
    return log


@same_as_loop
def test_seeding_with_an_argument_that_cannot_be_put_back(autobatch):
    layer = nn.Linear(8, 8)

    def example(seeds):
        torch.manual_seed(next(seeds))
        return nn.functional.dropout(layer(torch.ones(8)))

    return autobatch(example)([iter([n]) for n in range(3)])


def test_a_loaders_worker_passes_on_a_weave_that_only_holds_its_example():
    log = []
    model = td.autobatch(lambda x: log.append(x) or log.reverse() or torch.tensor(x))
    log += [5, 6]
    loader = DataLoader([model.weave(1)], collate_fn=model.collate, num_workers=1, timeout=60)
    assert model(next(iter(loader))).tolist() == [1]
    assert log == [1, 6, 5]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reads", [False, True])
def test_an_example_may_change_the_default_dtype_for_a_while(reads):
    layer = nn.Linear(4, 4)

    def example(x):
        y = layer(x)
        scale = y.argmax().item() + 1 if reads else 1
        torch.set_default_dtype(torch.float64)
        try:
            return y.argmin() / 3 * scale
        finally:
            torch.set_default_dtype(torch.float32)

    model, xs = td.autobatch(example), list(torch.randn(8, 4))
    for _ in range(3):
        assert_close(model(xs), torch.stack([*map(example, xs)]))
