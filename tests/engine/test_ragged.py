import pytest
import torch
import torch.nn.functional as F
from models import assert_same

import treefold as td

GROUPS = td.Ragged(torch.arange(5), torch.tensor([0, 2, 2, 5]))


def test_groups():
    assert (len(GROUPS), GROUPS.lengths.tolist()) == (3, [2, 0, 3])
    assert [x.tolist() for x in GROUPS] == [[0, 1], [], [2, 3, 4]]
    assert GROUPS[-1].tolist() == [2, 3, 4]
    with pytest.raises(IndexError, match="3 groups"):
        GROUPS[3]


def test_slices_and_nesting():
    assert GROUPS[1:].offsets.tolist() == [0, 0, 3]
    assert list(GROUPS[2:1]) == []
    nested = td.Ragged(GROUPS, torch.tensor([0, 1, 1, 3]))
    assert [[x.tolist() for x in inner] for inner in nested] == [[[0, 1]], [], [[], [2, 3, 4]]]


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, [seed % 6], generator=generator)
    shape = [int(lengths.sum()), *[2, 3][: seed % 3]]
    values = torch.randn(shape, generator=generator, dtype=torch.float64) * [1, 500][seed % 2]
    return td.Ragged(values.requires_grad_(), F.pad(lengths.cumsum(0), (1, 0)))


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "logsumexp", "softmax"])
def test_each_group_is_reduced_as_torch_would(name, seed):
    groups = drawn(seed)

    def reduced(x):
        if name == "softmax":
            return x.softmax(0)
        if not len(x) and name != "logsumexp":
            return x.sum(0, keepdim=True)
        return getattr(x, {"max": "amax", "min": "amin"}.get(name, name))(0, keepdim=True)

    actual = getattr(groups, name)()
    expected = torch.cat([groups.values[:0], *map(reduced, groups if len(groups) else [])])
    assert_same(actual.values if name == "softmax" else actual, expected, [groups.values])


def test_the_first_of_equal_members_gets_the_gradient():
    values = torch.tensor([0.0, 0, -1, 2, 2], requires_grad=True)
    td.Ragged(values, torch.tensor([0, 3, 3, 5])).max().sum().backward()
    assert values.grad.tolist() == [1, 0, 0, 1, 0]


def test_low_precision_sums_do_not_stall():
    ones = td.Ragged(torch.ones(1024, dtype=torch.bfloat16), torch.tensor([0, 1024]))
    assert ones.sum().item() == 1024


def test_padding_and_back(seed):
    groups = drawn(seed)
    padded, mask = groups.to_padded(7)
    assert mask.sum(1).tolist() == groups.lengths.tolist() and (padded[~mask] == 7).all()
    again = td.Ragged.from_padded(padded, groups.lengths)
    assert again.offsets.tolist() == groups.offsets.tolist()
    assert_same(again.values, groups.values * 1, [groups.values])


def test_conversions():
    assert GROUPS.expand(torch.tensor([7, 8, 9])).tolist() == [7, 7, 9, 9, 9]
    floats = GROUPS.to(torch.float64)
    assert (floats.values.dtype, floats.offsets.dtype) == (torch.float64, torch.int64)
    assert [x.tolist() for x in floats.to_nested().unbind()] == [[0, 1], [], [2, 3, 4]]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: GROUPS.expand(torch.ones(5)), "each of 3 groups"),
        (lambda: GROUPS.with_values(torch.ones(3)), "each of 5 members"),
        (lambda: td.Ragged.from_padded(torch.ones(2, 3), [1, 4]), "from 0 to 3"),
        (lambda: td.Ragged.from_padded(torch.ones(2, 3), [1]), "length for each group"),
    ],
)
def test_wrong_sizes_are_refused(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()
