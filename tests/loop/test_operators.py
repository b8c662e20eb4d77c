"""A quick sample of `opinfo.py` and `operators.py`, which run torch's own operator samples."""

import itertools
import warnings

import pytest
import torch

pytest.importorskip("expecttest")

import operators
import opinfo

USABLE = [place for place, op in enumerate(opinfo.op_db) if operators.is_repeatable(op)]
# These write to their arguments' shapes, or crash torch at sizes that do not fit.
UNFIT = ("resize", "max_pool3d", "embedding_bag", "ctc_loss", "segment_reduce", "_norm", "addmv")


def name(place):
    return opinfo.op_db[place].full_name


@pytest.mark.parametrize("place", USABLE[::12], ids=name)
def test_an_operator_gives_the_loops_values_and_gradients(place):
    op = opinfo.op_db[place]
    with warnings.catch_warnings(action="ignore"):
        for sample in itertools.islice(op.sample_inputs("cpu", torch.float64), 2):
            outcome, why = opinfo.classify(op, sample)
            assert outcome not in (opinfo.WRONG, opinfo.RAISES), why


@pytest.mark.parametrize(
    "place", [x for x in USABLE[5::25] if not any(y in name(x) for y in UNFIT)], ids=name
)
def test_so_it_does_at_mixed_sizes(place):
    assert [
        why for outcome, why in operators.outcomes(place, 1) if outcome == operators.WRONG
    ] == []
