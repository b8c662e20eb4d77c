import pytest
import torch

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
