"""Spectra of matrices, order statistics, searches and operators on images, at a mix of sizes."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from models import skip_on_older_torch
from torch import linalg, nn
from torch.testing import assert_close

import treefold as td
from treefold._ragged.sizes import Shapes
from treefold._trace.rules.convolution import convolution_costs

randn = partial(torch.randn, dtype=torch.float64)
CPU, UNLIKE = torch.device("cpu"), [(1, 12), (12, 1), (3, 4), (5, 5)]
SIZES = [5, 3, 7, 5, 4, 3]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def observe(run, examples, weights):
    examples = [x.detach().requires_grad_() for x in examples]
    results = list(run(examples))
    floats = [y.abs() if y.is_complex() else y for ys in results for y in ys if y.requires_grad]
    total = sum((y * torch.arange(1, y.numel() + 1).sin().view(y.shape)).sum() for y in floats)
    inputs = [*weights, *examples]
    return results, floats and torch.autograd.grad(total, inputs, materialize_grads=True)


def assert_like_loop(function, examples, weights=()):
    """Compare with a loop, traced and not, and return the report of the traced function."""

    def example(x):
        results = function(x.clone())
        return [results] if torch.is_tensor(results) else list(results)

    expected = observe(partial(map, example), examples, weights)
    for model in [td.autobatch(f, stack=False) for f in (example, td.traced(example))]:
        assert_close(observe(model, examples, weights), expected, equal_nan=True)
    return td.explain(model, examples)


def assert_one_step(function, examples, weights=()):
    report = assert_like_loop(function, examples, weights)
    skip_on_older_torch(report.not_traced)
    assert not report.not_traced
    assert [(step.rows, step.batched) for step in report.steps] == [(len(examples), True)], report


MATRICES = {
    "eigh": lambda a: linalg.eigh(a @ a.mT + torch.arange(a.shape[-2]).diag()),
    "eigvalsh": lambda a: linalg.eigvalsh(a.mT @ a, "U"),
    "eigvals": lambda a: linalg.eigvals(a.mT @ a),
    "svd": partial(linalg.svd, full_matrices=False),
    "old svd": torch.svd,
    "svdvals": linalg.svdvals,
    "qr": linalg.qr,
    "pinv": linalg.pinv,
    "rank": linalg.matrix_rank,
    "frobenius": linalg.matrix_norm,
    "nuclear": partial(linalg.matrix_norm, ord="nuc", keepdim=True),
    "column norm": partial(linalg.matrix_norm, ord=1, dim=(-1, -2)),
    "diagonal": linalg.diagonal,
}


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("shape", [lambda n: (n, 3), lambda n: (n, 4, 3)], ids=["rows", "stack"])
def test_matrices(name, shape):
    assert_one_step(MATRICES[name], [randn(shape(n)) for n in SIZES])


ROWS = {
    "median": lambda x: x.median(0),
    "median of all": torch.median,
    "nanmedian": lambda x: x.nanmedian(0, True),
    "kthvalue": lambda x: x.kthvalue(2, 0),
    "kthvalue of rows": lambda x: x.kthvalue(2),
    "mode": lambda x: x.round().mode(),
    "searchsorted": lambda x: torch.searchsorted(x[:, 0].sort().values, x * 2, right=True),
    "searchsorted by row": lambda x: torch.searchsorted(
        x.T.contiguous().sort()[0], x.T.contiguous() * 2
    ),
    "shared edges": lambda x: torch.searchsorted(torch.arange(-2, 3), x, out_int32=True),
    "cross": lambda x: linalg.cross(x, x[:1].sin()),
    "vecdot": lambda x: linalg.vecdot(x, x.cos(), dim=0),
    "vdot": lambda x: torch.vdot(x[:, 0], x[:, 1]),
    "dist": lambda x: torch.dist(x, x[0], 3),
    "kron": lambda x: torch.kron(x, x[:, 0]),
    "block_diag": lambda x: torch.block_diag(x, x.T, x[0]),
    "rot90": lambda x: [x.rot90(k) for k in range(-1, 3)],
    "clamp by a size": lambda x: x.mul(5).clamp(max=len(x)),
    "istft": lambda x: torch.istft(torch.complex(x.T, x.T.sin()), 4, 2, window=WINDOW),
}
WINDOW = torch.hamming_window(4, dtype=torch.float64)


@pytest.mark.parametrize("name", ROWS)
def test_rows(name):
    assert_one_step(ROWS[name], [randn(n, 3) for n in SIZES])


@pytest.mark.parametrize("name", [x for x in ROWS if "median" in x or "kth" in x or "search" in x])
@pytest.mark.parametrize("value", [math.nan, math.inf, 0.5])
def test_order_with_ties_and_numbers_that_are_not_finite(name, value):
    examples = [randn(n, 3) for n in SIZES]
    examples[1][:2], examples[2][3, 0] = value, value
    assert_like_loop(ROWS[name], examples)


def test_a_matrix_that_cannot_be_decomposed_raises_though_nothing_reads_it():
    def example(a):
        linalg.svdvals(a)
        return a.sum()

    with pytest.raises(linalg.LinAlgError):
        td.autobatch(td.traced(example))([randn(2, 2), randn(3, 2), randn(3, 2) * math.nan])


PICTURE = randn(1, 2, 4, 5)
IMAGES = {
    "grid_sample": lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1), align_corners=False),
    "one picture": lambda x: F.grid_sample(PICTURE, x[:, :2].movedim(1, -1), align_corners=True),
    "antialias": lambda x: F.interpolate(x, (3, 2), mode="bilinear", antialias=True),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=1.5, mode="nearest-exact"),
    "odd scale": lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear"),
    "pool with indices": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "pool with ties": lambda x: F.max_pool2d(x.relu() + 0 * x, 3, 2, 1),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, (2, 7)),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "unfold": lambda x: F.unfold(x, 3, padding=1, stride=2),
    "fold": lambda x: F.fold(F.unfold(x, 2), x.shape[-2:], 2),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images(name):
    assert_one_step(IMAGES[name], [randn(1, 4, 2 * n, 20 - 2 * n) for n in SIZES])


@pytest.mark.parametrize("value", [1.0, math.nan, math.inf])
@pytest.mark.parametrize(
    "make",
    [
        partial(nn.Conv2d, 32, 64, 1),
        partial(nn.Conv2d, 32, 64, 1, 2),
        partial(nn.Conv2d, 32, 64, (3, 2), (2, 1), (1, 2), (1, 2)),
        lambda: nn.Sequential(nn.Conv2d(32, 64, 3, 1, 1), nn.BatchNorm2d(64).eval()),
        lambda: nn.Sequential(nn.BatchNorm2d(32).eval(), nn.AdaptiveAvgPool2d(2)),
    ],
)
def test_images_of_very_different_sizes_are_convolved_without_padding(make, value):
    layer = make().double()
    images = [randn(1, 32, *size) for size in UNLIKE]
    images[2][0, 0, 0, 0] = value
    assert_like_loop(layer, images, [*layer.parameters()])


@pytest.mark.parametrize("value", [1.0, math.nan, math.inf])
@pytest.mark.parametrize(
    "make",
    [
        partial(nn.Conv2d, 2, 1, 7, padding=3),
        partial(nn.Conv2d, 2, 5, (2, 6), bias=False),
        partial(nn.Conv2d, 2, 3, (2, 3), (1, 2), (3, 1), (2, 2)),
    ],
)
def test_narrow_images_with_few_channels(make, value):
    layer = make().double()
    images = [randn(2, 2, n, 6) for n in (3, 9, 2, 5)]
    images[1][0, 0, 0, 0] = value
    assert_like_loop(layer, images, [*layer.parameters()])


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_whose_heads_share_keys(queries, is_causal):
    def attend(x):
        q = x[:1].sin().repeat(2, 1, 1, 1).view(1, 4, 1, 3).expand(1, 4, queries, 3)
        k = x.transpose(0, 1)[None]
        q = q * torch.arange(4)[:, None, None]
        return F.scaled_dot_product_attention(q, k, k.cos(), is_causal=is_causal, enable_gqa=True)

    assert_one_step(attend, [randn(n, 2, 3) for n in SIZES])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8, torch.bool])
def test_a_size_is_written_into_a_tensor(dtype):
    def mark(x):
        marks = torch.zeros(len(x), 2, dtype=dtype)
        marks[0], marks[x.argmax(), 1], marks[x > 1] = len(x), len(x) - 3, len(x) / 2
        return marks.sum(0).unsqueeze_(0)

    assert_one_step(mark, [randn(n) for n in SIZES])


def test_a_view_that_gains_an_axis_in_place_stays_a_view():
    def change(x):
        y = x.sin()
        column, row = y[:, 0].unsqueeze_(1), y[:1].squeeze_(0)
        column.mul_(2)
        y.add_(1)
        row[1] = 5
        return y + column + row

    assert_one_step(change, [randn(n, 3) for n in SIZES])


@pytest.mark.parametrize(
    ("sizes", "channels", "packs"),
    [(UNLIKE, 32, True), ([(30, 31), (31, 30)], 32, False)],
)
def test_rows_are_packed_only_where_padding_costs_more(sizes, channels, packs):
    x, out = (Shapes.of([(1, n, *size) for size in sizes], CPU) for n in (channels, 64))
    costs = convolution_costs(x, out, (64, channels, 3, 3), [1, 1], [1, 1], False, 1)
    assert (costs.packed < costs.padded) == packs
