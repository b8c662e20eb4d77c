"""Linear algebra, CTC, Fourier transforms and bicubic resizing at a mix of sizes."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from models import skip_on_older_torch
from torch import fft, linalg, nn
from torch.testing import assert_close

import treefold as td

pytestmark = pytest.mark.parametrize("mark", [td.traced, lambda f: f], ids=["traced", "unmarked"])
SIZES = [5, 1, 7, 4, 2, 6]
randn = partial(torch.randn, dtype=torch.float64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def observe(run, columns, weights):
    """Return the results, and their gradients for the weights and all floating-point arguments."""
    columns = [[x.detach().requires_grad_(x.is_floating_point()) for x in xs] for xs in columns]
    results = list(run(*columns))
    parts = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]
    total = sum((y * torch.arange(1, y.numel() + 1).sin().view(y.shape)).sum() for y in parts)
    inputs = [*weights, *[x for xs in columns for x in xs if x.requires_grad]]
    return results, torch.autograd.grad(total, inputs, materialize_grads=True)


def assert_like_loop(function, *columns, weights=()):
    # Arguments are copied, so that the function is given pending values, as it is in a model.
    def example(*arguments):
        return function(*[x.clone() if x.is_floating_point() else x for x in arguments])

    expected = observe(partial(map, example), columns, weights)
    actual = observe(td.autobatch(example, stack=False), columns, weights)
    assert_close(actual, expected, equal_nan=True)
    return example


def assert_shares_steps(function, *columns, weights=()):
    example = assert_like_loop(function, *columns, weights=weights)
    report = td.explain(td.autobatch(example, stack=False), *columns)
    skip_on_older_torch(report.not_traced)
    assert not report.not_traced
    ways = "packed", "padded", "stacked", "compiled"
    assert all(step.how.startswith(ways) for step in report.steps), report
    assert all(step.rows % len(columns[0]) == 0 for step in report.steps), report


def positive_definite(n, *batch):
    x = randn(*batch, n, n)
    return x @ x.mT / max(n, 1) + torch.eye(n)


def scaled(function):
    """Multiply the first argument by a weight, as a model would."""
    weight = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))
    return lambda x, *others: function(x * weight, *others)


MATRICES = {
    "cholesky": linalg.cholesky,
    "upper cholesky": lambda a: linalg.cholesky_ex(a, upper=True).L,
    "cholesky_inverse": torch.cholesky_inverse,
    "inv": linalg.inv,
    "inv_ex": lambda a: linalg.inv_ex(a).inverse,
    "det": linalg.det,
    "logdet": torch.logdet,
    "slogdet": lambda a: math.prod(linalg.slogdet(-a)),
    "matrix_power": lambda a: linalg.matrix_power(a, -2),
    "matrix_exp": torch.matrix_exp,
}
SYSTEMS = {
    "solve": linalg.solve,
    "solve_ex": lambda a, b: linalg.solve_ex(a, b).result,
    "vector": lambda a, b: linalg.solve(a, b.sum(-1)),
    "right": lambda a, b: linalg.solve(a, b.mT, left=False),
    "triangular": lambda a, b: linalg.solve_triangular(a, b, upper=True),
    "cholesky_solve": lambda a, b: torch.cholesky_solve(b, a),
}


@pytest.mark.parametrize("name", MATRICES)
def test_matrices_of_different_sizes(mark, name):
    assert_shares_steps(mark(scaled(MATRICES[name])), list(map(positive_definite, SIZES)))


@pytest.mark.parametrize("size", [lambda n: 3, lambda n: 8 - n], ids=["packed", "padded"])
@pytest.mark.parametrize("name", ["cholesky", "slogdet"])
def test_stacks_of_matrices(mark, name, size):
    stacks = [positive_definite(size(n), n) for n in SIZES]
    assert_shares_steps(mark(scaled(MATRICES[name])), stacks)


@pytest.mark.parametrize("name", SYSTEMS)
def test_systems_of_different_sizes(mark, name):
    columns = list(map(positive_definite, SIZES)), [randn(n, 9 - n) for n in SIZES]
    assert_shares_steps(mark(scaled(SYSTEMS[name])), *columns)


@pytest.mark.parametrize("name", ["solve", "solve_ex", "right", "triangular"])
def test_systems_that_share_their_matrix(mark, name):
    a = nn.Parameter(positive_definite(3))
    function = mark(lambda b: SYSTEMS[name](a, b))
    assert_shares_steps(function, [randn(2, 3, n) for n in SIZES], weights=[a])


def test_systems_broadcast(mark):
    columns = [positive_definite(n, 9) for n in SIZES], [randn(2, 1, n, 8) for n in SIZES]
    assert_shares_steps(mark(scaled(linalg.solve)), *columns)
    assert_shares_steps(mark(scaled(linalg.solve)), columns[0], list(map(randn, SIZES)))


@pytest.mark.filterwarnings("ignore:.*one call at a time")
@pytest.mark.parametrize("odd", [0.0, math.nan, math.inf])
@pytest.mark.parametrize("name", ["det", "slogdet", "inv_ex", "upper cholesky"])
def test_singular_empty_and_infinite_matrices(mark, name, odd):
    matrices = list(map(positive_definite, [3, 1, 0, 4, 2]))
    matrices[1][0, 0] = matrices[4][1] = odd
    assert_like_loop(mark(scaled(MATRICES[name])), matrices)


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.inv, lambda a: linalg.solve(a, a)])
@pytest.mark.parametrize("is_used", [True, False])
def test_a_matrix_that_cannot_be_factorised_raises_its_own_error(mark, function, is_used):
    def example(a):
        result = function(a)
        return (result if is_used else a).sum()

    matrices = [positive_definite(3), positive_definite(4), randn(2, 2) * 0]
    with pytest.raises(linalg.LinAlgError) as expected:
        example(matrices[2])
    with pytest.raises(linalg.LinAlgError) as actual:
        td.autobatch(mark(scaled(example)))(matrices)
    assert str(actual.value) == str(expected.value)


def test_linear_algebra_shares_a_step(mark):
    warp = nn.Linear(2, 2).double()

    def evidence(x, y):
        z = warp(x)
        kernel = (-(z[:, None] - z).square().sum(-1)).exp()
        factor = linalg.cholesky(kernel + 0.5 * torch.eye(len(x)))
        return y @ torch.cholesky_solve(y[:, None], factor)[:, 0] + factor.diagonal().log().sum()

    columns = [randn(n, 2) for n in range(3, 19)], [randn(n) for n in range(3, 19)]
    assert_shares_steps(mark(evidence), *columns, weights=[warp.weight])


def test_ctc_loss_shares_a_step(mark):
    net = nn.Linear(8, 6).double()

    def loss(x, y):
        return F.ctc_loss(net(x).log_softmax(-1), y, torch.tensor(len(x)), torch.tensor(len(y)))

    sounds = [randn(n, 8) for n in range(10, 26)]
    labels = [torch.randint(1, 6, (2 + n % 3,)) for n in range(16)]
    assert_shares_steps(mark(loss), sounds, labels, weights=[net.weight])


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_ctc_loss_of_padded_labels_that_may_be_too_many(mark, reduction, zero_infinity):
    loss = nn.CTCLoss(4, reduction, zero_infinity)
    scores = [randn(n, 2, 5).log_softmax(-1) for n in SIZES]
    labels = [F.pad(torch.randint(4, (2, 2)), (0, n), value=-100) for n in SIZES]
    lengths = [torch.tensor([n, n - 1]) for n in SIZES], [torch.tensor([2, n % 2]) for n in SIZES]
    assert_shares_steps(mark(scaled(loss)), scores, labels, *lengths)


@pytest.mark.parametrize(("frames", "labels"), [(5, 2), (4, 3), (4, 1), (-1, 2)])
def test_ctc_lengths_are_checked_against_each_call(mark, frames, labels):
    scores, targets = [randn(n, 3) for n in (9, 4)], [torch.ones(n).long() for n in (4, 2)]
    lengths = [list(torch.tensor(x)) for x in ([9, frames], [4, labels])]
    with pytest.raises(RuntimeError, match="Expected"):
        td.autobatch(mark(scaled(F.ctc_loss)))(scores, targets, *lengths)


TRANSFORMS = {
    "fft": fft.fft,
    "rfft": lambda x: fft.rfft(x, norm="ortho"),
    "ihfft": fft.ihfft,
    "irfft": lambda x: fft.irfft(fft.rfft(x) * 2),
    "to one length": lambda x: fft.rfft(x, 4, 0),
    "two axes": lambda x: fft.irfft2(x, (3, -1)),
    "shifts": lambda x: fft.fftshift(x) + 2 * fft.ifftshift(x, 0),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_one_length(mark, name):
    assert_shares_steps(mark(scaled(TRANSFORMS[name])), [randn(n, 6) for n in SIZES])


@pytest.mark.parametrize("sizes", [SIZES, [4, 5, 4, 1, 5]])
def test_transforms_along_a_size_that_varies(mark, sizes):
    def convolve(x):
        return fft.irfft(fft.rfft(x, 2 * len(x), 0).square(), dim=0)[: len(x)] + fft.fftn(x).real

    assert_like_loop(mark(scaled(convolve)), [randn(n, 3) for n in sizes])


def test_conjugates_of_spectra(mark):
    def correlate(x):
        spectrum = fft.rfft(x)
        return fft.irfft(spectrum * spectrum.conj())

    check = assert_shares_steps if mark is td.traced else assert_like_loop
    check(mark(scaled(correlate)), [randn(n, 6) for n in SIZES])


def test_stft_is_traced(mark):
    head, window = nn.Linear(17, 4).double(), torch.hann_window(32)

    def listen(wave):
        return head(torch.stft(wave, 32, 8, window=window, return_complex=True).abs().T).mean(0)

    assert_shares_steps(mark(listen), list(map(randn, range(100, 260, 20))), weights=[head.weight])


@pytest.mark.parametrize(
    "options", [{"center": False, "normalized": True}, {"onesided": False, "pad_mode": "constant"}]
)
def test_stft_with_a_short_window_that_learns(mark, options):
    window = nn.Parameter(randn(5))
    function = mark(lambda x: torch.stft(x, 8, 3, 5, window, return_complex=True, **options))
    assert_shares_steps(function, [randn(2, 7 + n) for n in SIZES], weights=[window])


def test_bicubic_resizing_is_traced(mark):
    patches, places = nn.Conv2d(3, 8, 4, 4).double(), nn.Parameter(randn(1, 8, 4, 4))

    def embed(image):
        h = patches(image[None])
        return (h + F.interpolate(places, size=h.shape[2:], mode="bicubic")).tanh().mean((0, 2, 3))

    images = [randn(3, 4 * (2 + n % 3), 4 * n) for n in range(2, 10)]
    assert_shares_steps(mark(embed), images, weights=[places])


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("options", [{"size": (1, 5)}, {"scale_factor": 2}])
def test_bicubic_resizing_of_different_images(mark, options, align_corners):
    resize = partial(F.interpolate, mode="bicubic", align_corners=align_corners, **options)
    # A plain torch call with a scale factor is not traced, in any mode.
    check = assert_shares_steps if "size" in options or mark is td.traced else assert_like_loop
    check(mark(scaled(resize)), [randn(1, 2, n, 8 - n) for n in SIZES])
