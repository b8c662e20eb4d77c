import pickle

import pytest
import torch
from models import assert_like_loop, assert_same, loop, steps
from torch import nn
from torch.testing import assert_close

import treefold as td

LISTS = [[3, 1, 4], [], [1], [5, 2, 6, 5]]


def test_a_list_arrives_as_a_ragged_in_order():
    seen = []
    total = td.batched(lambda xs: (seen.append(xs), xs.sum())[1], mixes_rows=True)
    assert td.autobatch(total)(LISTS).tolist() == [8, 0, 1, 18]
    assert [group.tolist() for group in seen[-1]] == LISTS


def test_a_list_of_containers_arrives_as_a_container_of_raggeds():
    dot = td.batched(lambda xs: xs[0].with_values(xs[0].values * xs[1]["y"].values).sum())
    batch = [[(1, {"y": 2}), (3, {"y": 4})], [], [(5, {"y": 6})]]
    assert td.autobatch(dot)(batch).tolist() == [14, 0, 30]


def test_lists_of_lists_nest():
    best = td.batched(lambda xs: xs.with_values(xs.values.sum()).max())
    assert td.autobatch(best)([LISTS, [[7], []], []]).tolist() == [18, 7, 0]


def test_an_empty_list_of_unknown_type_points_to_ragged():
    with pytest.raises(TypeError, match=r"td\.ragged") as caught:
        td.autobatch(td.batched(lambda xs: xs.sum()))([[], [1]])
    assert caught.value.example_index == 0


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([torch.ones(2), torch.ones(3)], r"one type, not float32\[2\] and float32\[3\]"),
        ([1, "two"], "must hold tensors or numbers"),
        ([(1, 2), (3,)], "differ in form"),
    ],
)
def test_unlike_members_are_refused(items, message):
    with pytest.raises(TypeError, match=message) as caught:
        td.autobatch(td.batched(lambda xs: xs.sum()))([[1], items])
    assert caught.value.example_index == 1


class Reader(nn.Module):
    """Each word attends over its sentence."""

    def __init__(self):
        super().__init__()
        self.embed, self.key = td.batched(nn.Embedding(9, 4)), nn.Linear(4, 4)

    @td.batched
    def weigh(self, query, memory):
        scores = (self.key(memory.values) * memory.expand(query)).sum(-1, keepdim=True)
        weights = memory.with_values(scores).softmax()
        return weights.with_values(weights.values * memory.values), weights

    @td.batched
    def pool(self, members):
        return members.sum()

    def forward(self, words):
        total = start = self.embed(0)
        memory = td.ragged([self.embed(word) for word in words], like=start)
        assert memory.shape == (len(words), 4)
        for word in words:
            weighted, weights = self.weigh(self.embed(word), memory)
            total = total + self.pool(weighted) + weights[-1] * memory[0]
        return total + memory.sum(0)


def test_a_memory_serves_many_calls_and_an_operation_can_return_a_ragged():
    assert_like_loop(module := Reader(), LISTS)
    assert [rows for op, rows in steps(td.autobatch(module), LISTS) if op == "weigh"] == [8]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weaves_hold_lists(dtype):
    weaves = pickle.loads(pickle.dumps([td.autobatch(Reader()).weave(x) for x in LISTS]))
    module = Reader().to(dtype)
    assert_same(td.autobatch(module)(weaves), loop(module, LISTS), module.parameters())


@pytest.mark.parametrize("stack", [True, False])
def test_groups_go_in_and_come_out_with_their_gradients(stack):
    values = torch.randn(8, 2, requires_grad=True)
    groups = td.Ragged(values * 2, torch.tensor([0, 3, 3, 4, 8]))
    centre = td.batched(lambda xs: xs.with_values(xs.values - xs.expand(xs.mean())))
    result = td.autobatch(centre, stack=stack)(groups)
    assert [len(group) for group in result] == [3, 0, 1, 4]
    expected = torch.cat([x - x.mean(0) if len(x) else x for x in (values * 2).split([3, 0, 1, 4])])
    assert_same(torch.cat(list(result)), expected, [values])
    td.check(td.autobatch(centre, stack=stack), td.Ragged(values, groups.offsets))


def test_the_rows_of_a_weight_stay_live_in_a_weave():
    table, total = nn.Embedding(3, 2), td.batched(lambda xs: xs.sum())
    model = td.autobatch(lambda k: total(td.ragged(table.weight)) * k)
    weave = model.weave(2)
    nn.init.ones_(table.weight)
    assert_close(model([weave]), torch.full((1, 2), 6.0))


def test_a_result_with_other_groups_is_refused():
    regroup = td.batched(lambda xs: td.Ragged(xs.values[:0], xs.offsets * 0))
    with pytest.raises(ValueError, match="groups of one that it was given"):
        td.autobatch(regroup)(LISTS)


def test_a_failure_among_members_names_its_example():
    embed = nn.Embedding(6, 2)
    bag = td.batched(lambda ids: ids.with_values(embed(ids.values)).sum())
    with pytest.raises(IndexError) as caught:
        td.autobatch(bag)(LISTS)
    assert caught.value.example_index == 3
