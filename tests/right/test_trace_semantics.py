"""Inside a trace, numbers, types, errors, autocast and layout mean what they do in a loop."""

import copy
import functools
import math
import numbers
import signal
import warnings
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import assert_same
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._ops.memory import forget_outcomes
from treefold._torch import symbols

pytestmark = pytest.mark.filterwarnings("ignore:.*not traced")
MARKS = pytest.mark.parametrize("mark", [lambda f: f, td.traced], ids=["unmarked", "traced"])


def rows(*lengths):
    return [torch.randn(n, 4) for n in lengths]


def assert_like_loop(function, *columns, **tolerance):
    """Twice, since a model that is one traced call skips the tape once its trace is known."""
    model, expected = td.autobatch(td.traced(function), stack=False), [*map(function, *columns)]
    for _ in range(2):
        assert_close(model(*columns), expected, equal_nan=True, **tolerance)
    assert_close(td.autobatch(td.traced(function))(*columns), torch.stack(expected), **tolerance)
    return model


def is_traced(model, *columns):
    return not td.explain(model, *columns).not_traced


def or_else(function, default=-1.0):
    def guarded(*args):
        try:
            return function(*args)
        except Exception:
            return default

    return guarded


INTEGERS = [3, 9_000_000_123, -7, 0, 2**52 - 1, 1, 64]
ARITHMETIC = {
    "product": lambda k: k * 2654435761 * 2654435761 % 1000,
    "power": lambda k: k**5 % 1009,
    "true division": lambda k: (k * 2**40 + 1) / (k * 2**40 - 2**39 + 7),
    "shifts": lambda k: ((k << 70) >> 65 ^ k & 255 | 3) % 97 + ~k % 5,
    "float floor division": lambda k: k % 9 // 0.1,
    "booleans": lambda k: (k > 2) + (k > 5) * 2 - (k == 0) / 4 + ~k % 2 * (not k),
    "negative power": lambda k: 2 ** (k % 5 - 2),
    "beyond float": lambda k: or_else(lambda: min((k * 1.5) ** 40, 9.0))(),
    "unused quotient": lambda k: or_else(lambda: (1 // k, 5.0)[1])(),
    "zero in the sample": lambda k: or_else(lambda: 1 / (k - 3))(),
    "negative shift": lambda k: or_else(lambda: 1024 >> k)(),
    "root": lambda k: or_else(lambda: abs(k**0.5))(),
    "floor": lambda k: math.floor(k * 1e5 / 3) % 11 + math.ceil(k / 7) % 3,
    "round": lambda k: round(k, -1) % 100 + round(k / 2) % 7,
    "divmod": lambda k: or_else(lambda: sum(divmod(k % 100, 7)) + pow(k, 2, 5))(),
    "attributes": lambda k: or_else(lambda: k.real % 5 + k.bit_count() + len(f"{k:03d}"))(),
    "other numbers": lambda k: or_else(lambda: float(Fraction(1, 3) * (k % 9)) + np.sqrt(k % 9))(),
    "copies": lambda k: copy.deepcopy([k % 9])[0],
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_is_pythons(name):
    def function(x, k):
        return x * ARITHMETIC[name](k)

    ones = torch.ones(len(INTEGERS), 2, dtype=torch.float64)
    model = assert_like_loop(function, ones, INTEGERS, rtol=0, atol=0)
    assert is_traced(model, ones, INTEGERS)


def test_a_large_integer_does_not_split_a_step():
    model = td.autobatch(td.traced(lambda x, k: x + k * k * k % 1000))
    assert [x.rows for x in td.explain(model, torch.ones(7), INTEGERS).steps] == [7]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.uint8, torch.int32])
def test_a_number_that_a_dtype_cannot_hold(dtype):
    xs = [
        torch.tensor([3]).to(dtype) / 1024 if dtype.is_floating_point else torch.ones(1).to(dtype)
    ]
    factors = [2.0, 7e4, 1e-8, 1e200] if dtype.is_floating_point else [2, 300, -1, 2**40]
    assert_like_loop(lambda x, k: x * k, xs * 4, factors, rtol=0, atol=0)


@functools.singledispatch
def by_class(n):
    return 1


by_class.register(int, lambda n: n)


def by_match(n):
    match n:
        case 4:
            return 9
        case int():
            return n
    return 1


def by_type(n):
    return 7 if type(n) is int and n > 3 else 1


with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
    by_identity = eval("lambda x: 5 if len(x) is 3 else 1")

QUESTIONS = {
    "isinstance": lambda x: len(x) if isinstance(len(x), int) else 1,
    "of a product": lambda x: len(x) if isinstance(x.numel() * 2, int) else 1,
    "float": lambda x: len(x) if isinstance(x.size(0) / 2, float) else 1,
    "Integral": lambda x: len(x) if isinstance(x.shape[0], numbers.Integral) else 1,
    "Size": lambda x: len(x) if isinstance(x.shape[:1], torch.Size) else 1,
    "bool": lambda x: len(x) if isinstance(len(x) > 0, bool) and (len(x) > 0) is True else 1,
    "is_tensor": lambda x: len(x) if torch.is_tensor(x) and not torch.is_tensor(len(x)) else 1,
    "singledispatch": lambda x: by_class(len(x)),
    "match": lambda x: by_match(len(x)),
}
REFUSED = {
    "type": lambda x: len(x) if type(len(x)) is int else 1,
    "type in a helper": lambda x: by_type(len(x)),
    "type of a tensor": lambda x: len(x) if type(x) is torch.Tensor else 1,
    "type as a key": lambda x: {int: len(x)}.get(type(len(x)), 1),
    "identity": by_identity,
    "key": lambda x: or_else(lambda: {3: 5, 4: 6}[len(x)], 1)(),
    "shape as a key": lambda x: or_else(lambda: {(3, 4): 5}[x.shape], 1)(),
    "format": lambda x: or_else(lambda: int(f"{len(x):02d}"), 1)(),
    "is_contiguous": lambda x: 1 if x.T.is_contiguous() else 2,
}


@pytest.mark.parametrize("name", QUESTIONS | REFUSED)
def test_a_question_of_type_is_answered_though_the_sample_hides_it(name):
    def function(x):
        return x.sum(0) * (QUESTIONS | REFUSED)[name](x)

    batch = rows(1, 3, 4, 2, 5)
    assert is_traced(assert_like_loop(function, batch), batch) == (name in QUESTIONS)


def test_a_cache_that_does_without_unhashable_sizes_pins_none():
    half = functools.cache(lambda n: n / 2)

    def function(x):
        try:
            scale = half(len(x))
        except TypeError:
            scale = len(x) / 2
        return x.sum(0) * scale

    batch = rows(2, 3, 4)
    assert is_traced(assert_like_loop(function, batch), batch)


def test_a_weight_among_the_arguments_is_a_parameter():
    first, second = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4))
    by_kind = td.traced(lambda x, w: x.sum(0) + w * (2 if isinstance(w, nn.Parameter) else 3))
    by_identity = td.traced(lambda x, w: x.sum(0) + w * (2 if w is second else 3))

    def example(x):
        return by_kind(x, first) + by_identity(x, first) + by_identity(x, second)

    batch, model = rows(2, 3), td.autobatch(example, trace=False)
    assert_same(model(batch), torch.stack([*map(example, batch)]), [first, second])
    assert len(td.explain(model, batch).not_traced) == 1


FAILING = {
    "unused factor": lambda x, i: torch.linalg.cholesky(torch.eye(2) * (2.5 - i)),
    "unused lookup": lambda x, i: x[i],
    "unused embedding": lambda x, i: F.embedding(i, torch.ones(3, 2)),
    "unused quotient": lambda x, i: i // (i - 7),
    "sizes": lambda x, i: x + torch.ones(3, 4),
}


@pytest.mark.parametrize("name", FAILING)
@pytest.mark.parametrize("order", [1, -1], ids=["good sample", "bad sample"])
def test_an_error_that_the_code_catches_is_never_missed(name, order):
    def function(x, i):
        with suppress(RuntimeError, IndexError):
            FAILING[name](x, i)
            return x.sum()
        return -x.sum()

    columns = rows(3, 3, 2)[::order], list(torch.tensor([0, 1, 7]))[::order]
    expected = torch.stack([*map(function, *columns)])
    try:
        found = td.autobatch(td.traced(function))(*columns)
    except (RuntimeError, IndexError) as error:
        assert error.example_index == (2 if order == 1 else 0)
    else:
        assert_close(found, expected)


def test_a_call_that_returns_no_tensor_still_fails():
    table = nn.Embedding(3, 2)
    model = td.autobatch(td.traced(lambda word: table(word).dim()))
    with pytest.raises(IndexError):
        model(torch.tensor([0, 7]))


def test_a_view_that_works_only_for_the_sample_is_guarded():
    model = td.autobatch(td.traced(lambda x: x.T.view(-1).sum()))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        model(rows(1, 3))


DRAWING = {
    "dropout": (lambda: nn.Dropout(0.3), lambda m, x: m(x.T)),
    "channels": (lambda: nn.Dropout1d(0.3), lambda m, x: m(x.T[None])),
    "noise": (nn.Identity, lambda m, x: torch.normal(x, 1.0) + torch.rand(len(x), 4)),
    "choice": (nn.Identity, lambda m, x: x[0] * torch.multinomial(x[0].softmax(0), 4)),
    "lstm": (lambda: nn.LSTM(4, 4, 2, dropout=0.3, batch_first=True), lambda m, x: m(x[None])[0]),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.3), lambda m, x: m(x)),
    "attention": (lambda: nn.MultiheadAttention(4, 2, 0.3), lambda m, x: m(x, x, x)[0]),
    "after a norm": (lambda: nn.GroupNorm(2, 4), lambda m, x: F.dropout(m(x.T[None]))),
    "after a convolution": (lambda: nn.Conv1d(4, 4, 2), lambda m, x: F.dropout(m(x.T).T)),
    "after einsum": (nn.Identity, lambda m, x: F.dropout(torch.einsum("ik,jk->ji", x, x.cos()))),
    "after padding": (nn.Identity, lambda m, x: F.dropout(F.pad(x.T, (1, 1)))),
    "after a copy": (nn.Identity, lambda m, x: F.dropout(torch.empty_like(x.T).copy_(x.T))),
    "after rms": (
        lambda: nn.RMSNorm(4),
        lambda m, x: F.dropout(m(x.repeat(2, 1, 1).transpose(0, 1))),
    ),
}


@pytest.mark.parametrize("name", DRAWING)
def test_code_that_draws_passes_the_check_of_its_values(name):
    make, use = DRAWING[name]
    layer = make()
    assert is_traced(td.autobatch(td.traced(lambda x: use(layer, x).sum())), rows(3, 5, 4))


def test_dropout_hides_no_other_value():
    def function(x):
        scale = torch.from_numpy(np.float32([1 + (type(x).__name__ == "Tensor")]))
        return x.sum(0) * scale + 0 * F.dropout(x, 0.5).sum(0)

    assert_like_loop(function, rows(3, 5, 4))


def island(dtype):
    def function(m, x):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return m(x) @ x.T

    return function


CASTS = {
    "off": (lambda: nn.Linear(4, 4), island(None)),
    "half": (lambda: nn.Linear(4, 4), island(torch.float16)),
    "on": (lambda: nn.Linear(4, 4), island(torch.bfloat16)),
    "mv": (lambda: nn.Linear(4, 4), lambda m, x: torch.mv(x, m.bias)),
    "dot": (lambda: nn.Linear(4, 4), lambda m, x: torch.dot(x[0], m.bias)),
    "einsum": (lambda: nn.Linear(4, 4), lambda m, x: torch.einsum("ik,jk->ij", x, m.weight)),
    "tensordot": (lambda: nn.Linear(4, 4), lambda m, x: torch.tensordot(x, m.weight, 1)),
    "bilinear": (lambda: nn.Bilinear(4, 4, 2), lambda m, x: m(x, x)),
    "resize": (lambda: nn.Linear(4, 4), lambda m, x: F.adaptive_avg_pool1d((x * m.bias).T, 2)),
    "gru": (lambda: nn.GRU(4, 4), lambda m, x: m(x)[0]),
    "lstm": (lambda: nn.LSTM(4, 4), lambda m, x: m(x)[0]),
    "cell": (lambda: nn.LSTMCell(4, 4), lambda m, x: m(x)[0]),
    "attention": (lambda: nn.MultiheadAttention(4, 2), lambda m, x: m(x, x, x)[0]),
}


@MARKS
@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("name", CASTS)
def test_autocast_casts_where_a_loop_does(name, outside, mark):
    make, use = CASTS[name]
    layer, batch = make(), rows(3, 5, 4)
    model = td.autobatch(mark(lambda x: use(layer, x)), stack=False)
    with torch.autocast("cpu", torch.bfloat16, enabled=outside):
        expected, found = [use(layer, x) for x in batch], model(batch)
        report = td.explain(model, batch)
    is_low = expected[0].dtype != torch.float32 or (
        outside and name in ("gru", "lstm", "cell", "bilinear")
    )
    assert_close(found, expected, **{"rtol": 0.02, "atol": 0.02} if is_low else {})
    assert all(x.requires_grad for x in found)
    assert not report.not_traced and all(step.rows > 1 for step in report.steps)


def written_copy(x):
    h = (x * 2).T
    return (h.contiguous().relu_() + h).sum(1)


def written_source(x):
    h = x * 2
    flat = h.T.reshape(-1)
    h += 1
    return flat.sum()


def written_slice(x):
    h = x * 2
    h[:, : len(x)].flatten().zero_()
    return h.sum()


@pytest.mark.parametrize("function", [written_copy, written_source, written_slice])
@pytest.mark.parametrize("lengths", [(1, 3, 4, 2), (3, 1, 4, 2), (4, 3, 1)])
def test_a_view_or_a_copy_is_not_taken_from_the_sample(function, lengths):
    batch = rows(*lengths)
    assert_like_loop(function, batch)
    assert "a view in some calls" in str(td.explain(td.autobatch(td.traced(function)), batch))


def test_a_write_that_cannot_tell_a_view_from_a_copy_is_traced():
    def function(x):
        out = torch.zeros(len(x), 4)
        out.reshape(-1)[::2] = 1
        return (x * out).T.contiguous().relu_().sum(1)

    batch = rows(1, 3, 4)
    assert is_traced(assert_like_loop(function, batch), batch)


def test_no_gradient_passes_through_a_view_that_is_taken_without_gradients():
    weight = nn.Parameter(torch.ones(4))

    def function(x):
        h = x * weight
        with torch.no_grad():
            whole, same = h[: len(h)], h[...]
        return (h * whole * same).sum(0)

    batch = rows(2, 3, 4)
    expected = torch.stack([*map(function, batch)])
    assert_same(td.autobatch(td.traced(function))(batch), expected, [weight])


@MARKS
@pytest.mark.parametrize("method", ["simplest", "is_int", "__repr__"])
def test_ctrl_c_inside_a_symbol_reaches_the_user(mark, method, monkeypatch, request):
    # A shell starts its background jobs with the signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    original, left = getattr(symbols.SymNode, method), [0]

    def interrupted(*args):
        left[0] -= 1
        if not left[0]:
            signal.raise_signal(signal.SIGINT)
        return original(*args)

    def example(x):
        return (weight * x).view(len(x), 2, 2).repeat(len(x), 1, 1)[1:].softmax(0).sum(0)

    monkeypatch.setattr(symbols.SymNode, method, interrupted)
    before, batch = signal.getsignal(signal.SIGINT), rows(2, 3)
    for calls in (1, 2, 5, 9, 14, 20, 33, 54):
        weight, left[0] = nn.Parameter(torch.ones(4)), calls
        model, reached = td.autobatch(mark(example)), False
        forget_outcomes()
        try:
            model(batch)
        except KeyboardInterrupt:
            reached = True
        assert reached == (left[0] <= 0) and signal.getsignal(signal.SIGINT) is before
        left[0] = 0
        assert_same(model(batch), torch.stack([*map(example, batch)]), [weight])
        assert is_traced(model, batch)
