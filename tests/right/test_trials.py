"""What a trial finds does not depend on the numbers of the call that happens to come first."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import treefold as td
from treefold._device.transfers import HOST
from treefold._ir.outcome import SINGLY, VMAP
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Static, structure_of
from treefold._torch.compare import close
from treefold._trace.trial import examine

SAMPLES = {
    "zeros": torch.zeros,
    "equal": torch.ones,
    "tiny": lambda *shape: 1e-9 * torch.rand(shape),
    "huge": lambda *shape: 1e30 * torch.randn(shape),
    "nan": lambda *shape: torch.full(shape, math.nan),
    "one huge": lambda *shape: F.pad(torch.zeros(math.prod(shape) - 1), (0, 1), value=1e6).view(
        shape
    ),
}
samples = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def method_for(function, *rows):
    def leaf(x):
        return Slot(RowType.of(x)) if torch.is_tensor(x) else Static(x)

    return examine(function, structure_of(({}, *rows), leaf), rows, HOST).method


def wrong_under_vmap(right, wrong):
    return lambda *args: (wrong if torch._C._are_functorch_transforms_active() else right)(*args)


@samples
@pytest.mark.parametrize(
    ("right", "wrong"),
    [(torch.clone, lambda x: x.flip(0)), (torch.relu, torch.clone), (torch.log, torch.log2)],
)
def test_a_wrong_batching_fails(sample, right, wrong):
    with torch.no_grad():
        assert method_for(wrong_under_vmap(right, wrong), sample(3, 3)) == SINGLY


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_a_wrong_batching_of_integers_fails(dtype):
    function = wrong_under_vmap(torch.clone, lambda x: x.flip(0))
    assert method_for(function, torch.zeros(3, 3, dtype=dtype)) == SINGLY


@samples
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("function", [torch.matmul, F.linear, torch.atan2, F.cosine_similarity])
def test_a_right_batching_passes(sample, dtype, function):
    rows = [sample(40, 40).to(dtype).requires_grad_() for _ in range(2)]
    assert method_for(function, *rows) == VMAP


def test_a_function_with_a_narrow_domain_is_tried_on_the_real_call():
    assert method_for(torch.linalg.cholesky, torch.eye(9)) == VMAP
    wrong = wrong_under_vmap(torch.linalg.cholesky, torch.clone)
    assert method_for(wrong, 4 * torch.eye(9)) == SINGLY


@samples
def test_a_write_is_right_whatever_its_first_target_held(sample):
    identity = td.batched(lambda x: x + 0)

    def example(target, x):
        target = identity(target)
        target[..., 0] = identity(x)
        return target

    model = td.autobatch(example)
    with torch.no_grad():
        model(torch.stack([sample(3, 7)] * 3), torch.zeros(3, 3))
        targets, xs = torch.randn(3, 3, 7), torch.randn(3, 3)
        assert_close(model(targets, xs), torch.stack([*map(example, targets, xs)]))


def test_a_large_entry_excuses_only_rounding():
    assert not close(torch.tensor([0.0, 1e6]), torch.tensor([1.0, 1e6]))
    assert close(torch.tensor([0.1, 1e6 + 0.1]), torch.tensor([0.0, 1e6]))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_another_threads_vmap_may_loop_during_a_trial():
    def slow_vmap():
        return torch.vmap(torch.histc)(torch.ones(2, 3))

    def function(x):
        futures.append(pool.submit(slow_vmap))
        futures[-1].exception()
        return x + 1

    futures = []
    with ThreadPoolExecutor(1) as pool:
        assert method_for(function, torch.ones(3)) == VMAP
    assert_close([x.result() for x in futures], [slow_vmap()] * len(futures))


@pytest.mark.filterwarnings("error")
def test_a_call_that_vmap_would_loop_over_is_noticed_quietly():
    assert method_for(torch.histc, torch.ones(3)) != VMAP
