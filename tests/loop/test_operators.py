"""A quick sample of `opinfo.py` and `operators.py`, which run torch's own operator samples."""

import itertools

import pytest
import torch

pytest.importorskip("expecttest")

import operators
import opinfo

pytestmark = pytest.mark.filterwarnings("ignore")
USABLE = [place for place, op in enumerate(opinfo.op_db) if operators.is_repeatable(op)]
# These write to their arguments' shapes, or crash torch at sizes that do not fit.
UNFIT = ("resize", "max_pool3d", "embedding_bag", "ctc_loss", "segment_reduce", "_norm", "addmv")


def name(place):
    return opinfo.op_db[place].full_name


def samples_of(op):
    torch.manual_seed(0)
    return itertools.islice(op.sample_inputs("cpu", torch.float64), 10)


def compared_as_they_are(op):
    """The outcomes of the first two samples that the loop can run."""
    outcomes = (opinfo.classify(op, sample) for sample in samples_of(op))
    return list(itertools.islice((x for x in outcomes if x[0] != opinfo.SKIPPED), 2))


def sample_of_mixed_sizes(op):
    """The first sample that the loop can run at several sizes, or None."""
    return next((x for x in samples_of(op) if any(operators.batches(op, x, None))), None)


@pytest.mark.parametrize("name", ["add", "cumsum", "softmax"])
def test_common_operators_are_never_skipped(name):
    op = next(x for x in opinfo.op_db if x.full_name == name)
    assert len(compared_as_they_are(op)) == 2
    assert list(operators.classify(op, sample_of_mixed_sizes(op)))


@pytest.mark.parametrize("place", USABLE[::12], ids=name)
def test_an_operator_gives_the_loops_values_and_gradients(place):
    if not (outcomes := compared_as_they_are(opinfo.op_db[place])):
        pytest.skip("the loop runs none of its samples on a tensor")
    assert [why for outcome, why in outcomes if outcome in (opinfo.WRONG, opinfo.RAISES)] == []


@pytest.mark.parametrize(
    "place", [x for x in USABLE[5::25] if not any(y in name(x) for y in UNFIT)], ids=name
)
def test_so_it_does_at_mixed_sizes(place):
    if (sample := sample_of_mixed_sizes(op := opinfo.op_db[place])) is None:
        pytest.skip("the loop runs none of its samples at several sizes")
    outcomes = operators.classify(op, sample)
    assert [why for outcome, why in outcomes if outcome == operators.WRONG] == []
