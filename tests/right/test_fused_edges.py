"""Compiled arithmetic gives torch's results at the ends of each dtype's range."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import treefold as td

pytestmark = [pytest.mark.fuses, pytest.mark.filterwarnings("error:.*is not fused")]


def assert_fused_like_loop(function, pairs, dtype):
    # The first call is the one that the compiled code is checked on, so it is an easy one.
    x, y = torch.tensor([(7, 2), (9, 4), *pairs], dtype=dtype).t().contiguous()
    operation = td.batched(function)
    with torch.no_grad():
        found = td.autobatch(lambda x, y: operation(x, y), fuse=True)(x, y)
    expected = tuple(map(torch.stack, zip(*map(function, x, y), strict=True)))
    assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integer_division(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    numbers = [x for x in (low, low + 1, -3, -2, 0, 1, 2, 3, high - 1, high) if x >= low]
    pairs = [(x, y) for x, y in itertools.product(numbers, [*numbers, max(-1, low)]) if y]
    pairs = [pair for pair in pairs if pair != (low, -1)]  # which crashes some releases of torch
    assert_fused_like_loop(
        lambda x, y: (x // y, x % y, torch.div(x, y, rounding_mode="floor"), x // 3), pairs, dtype
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_division_and_powers(dtype):
    high = torch.finfo(dtype).max
    numbers = [-math.inf, -high, -1, -0.0, 0.1, 0.5, 1, high, math.inf, math.nan]
    pairs = itertools.product(numbers, repeat=2)
    assert_fused_like_loop(lambda x, y: (x // y, x**y, x**0.5, x**-0.5), pairs, dtype)
