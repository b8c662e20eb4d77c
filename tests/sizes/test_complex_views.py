"""Writes through views of complex tensors, which may conjugate, negate or reinterpret them."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treefold as td

pytestmark = pytest.mark.parametrize("mark", [td.traced, lambda f: f], ids=["traced", "unmarked"])
VIEWS = {
    "conj": torch.conj,
    "twice": lambda s: s.conj().conj(),
    "row of conj": lambda s: s.conj()[0],
    "conj of row": lambda s: s[0].conj(),
    "mH": lambda s: s.mH,
    "H": lambda s: s.H,
    "adjoint": torch.adjoint,
    "real": lambda s: s.real,
    "imag": lambda s: s.imag,
    "imag of conj": lambda s: s.conj().imag,
    "negated": torch._neg_view,
    "resolved": lambda s: s.resolve_conj(),
    "resolved conj": lambda s: s.conj().resolve_conj(),
    "physical": lambda s: s.conj().conj_physical(),
    "view_as_real": torch.view_as_real,
    "view_as_complex": lambda s: torch.view_as_complex(torch.view_as_real(s)),
    "dtype": lambda s: s.view(torch.float32),
}
weight = nn.Parameter(torch.tensor(1.5 + 0.5j))


def assert_like_loop(function):
    torch.manual_seed(0)
    examples = [torch.randn(n, 2, dtype=torch.cfloat) for n in (3, 1, 3)]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        expected = [function(x.clone()) for x in examples]
        assert_close(list(td.autobatch(function, stack=False)(examples)), expected)


def change(x):
    x.add_(1 + 2j if x.is_complex() else 3)


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("to_view", [True, False], ids=["view", "base"])
def test_a_write_reaches_the_other_side(mark, name, to_view):
    def example(x):
        s = x * weight
        view = VIEWS[name](s)
        change(view if to_view else s)
        return s * 1, view * 1

    assert_like_loop(mark(example))


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_to_a_view_that_a_function_returned(mark, name):
    view_of = mark(lambda s: VIEWS[name](s))

    def example(x):
        s = x * weight
        change(view_of(s))
        return s

    assert_like_loop(example)


@pytest.mark.parametrize("lazy", [torch.conj, lambda s: s.conj().imag, torch.fft.ihfft])
def test_resolving_copies_a_lazy_view(mark, lazy):
    def example(x):
        view = lazy((x * weight).real if lazy is torch.fft.ihfft else x * weight)
        change(view.resolve_conj().resolve_neg())
        return view * 1

    assert_like_loop(mark(example))


def test_a_lazy_argument_is_resolved(mark):
    def resolve(view):
        change(view.resolve_conj())
        return view * 1

    marked = mark(resolve)
    assert_like_loop(lambda x: marked((x * weight).conj()))


def test_asking_whether_a_view_is_lazy(mark):
    def example(x):
        s = x * weight
        return s * (1 + s.conj().is_conj() + 2 * s.conj().imag.is_neg() + 4 * s.is_conj())

    assert_like_loop(mark(example))


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("to_view", [True, False], ids=["view", "base"])
def test_a_pending_value_is_written_into_data(mark, name, to_view):
    def example(x):
        s = x.clone()
        view = VIEWS[name](s)
        target, amount = view if to_view else s, (x * weight).sum()
        target.add_(amount if target.is_complex() else amount.real)
        return s * 1, view * 1

    assert_like_loop(mark(example))
