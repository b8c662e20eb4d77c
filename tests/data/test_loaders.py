import copy
import multiprocessing
import pickle
import random
import re
from fractions import Fraction

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import treefold as td

TREES = [(1, (2, 3)), 4, ((0, 1), (2, 2)), (3, 3), 0]


def plain(reads=False):
    embed, join = (
        td.batched(nn.Embedding(5, 2)),
        td.batched(lambda a, b: (a * b).tanh(), name="join"),
    )

    def encode(tree):
        h = embed(tree) if isinstance(tree, int) else join(*map(encode, tree))
        return -h if reads and h[0] > 0 else h

    return td.autobatch(encode)


def blocks():
    subtree = td.ForwardDeclaration()
    join = (subtree(), subtree()) >> td.Concat() >> td.FC(2)
    cases = {True: td.Scalar("int32") >> td.Embedding(5, 2), False: join}
    subtree.resolve_to(tree := td.OneOf(lambda x: isinstance(x, int), cases))
    return td.Compiler.create(tree)


@pytest.mark.parametrize("start", multiprocessing.get_all_start_methods())
@pytest.mark.parametrize("make", [plain, blocks])
def test_workers_prepare_what_the_model_then_runs_on_todays_weights(make, start):
    model = make()
    loader = DataLoader(
        TREES,
        2,
        collate_fn=model.collate,
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context=start,
    )
    for _ in range(2):
        schedules = list(loader)
        assert all(x._planned for x in schedules) and [*map(len, schedules)] == [2, 2, 1]
        assert_close(torch.cat([model(x.pin_memory()) for x in schedules]), model(TREES))
        for weight in model.parameters():
            nn.init.normal_(weight)


def test_what_cannot_be_recorded_ahead_is_left_to_the_main_process():
    model = plain(reads=True)
    good, bad = DataLoader([*TREES, 0, (1, "x")], 5, collate_fn=model.collate, num_workers=1)
    assert_close(model(good), model(TREES))
    with pytest.raises(Exception) as caught:
        model(bad)
    assert caught.value.example_index == 1


def test_a_schedule_runs_again_and_in_other_circumstances():
    model = blocks()
    schedule, expected = (
        pickle.loads(pickle.dumps(model.collate(map(model.weave, TREES)))),
        model(TREES),
    )
    assert_close([model(schedule), model(schedule)], [expected] * 2)
    assert td.explain(model, schedule).examples == len(TREES)
    assert_close(model.double()(schedule), model(TREES))


@pytest.mark.parametrize("count", [3, 64, 65, 1000])
def test_ranks_get_all_examples_in_as_many_batches_of_like_cost(count):
    rng = random.Random(0)
    sizes = [rng.randrange(20, 200) for _ in range(count)]
    samplers = [td.BalancedSampler(sizes, 8, num_replicas=4, rank=rank) for rank in range(4)]
    steps = list(zip(*samplers, strict=True))
    seen = [index for step in steps for batch in step for index in batch]
    assert (
        set(seen) == set(range(count))
        and len(seen) == max(count, 4)
        and len(steps) == len(samplers[0])
    )
    for step in steps:
        costs = [sum(sizes[i] for i in batch) for batch in step]
        assert all(0 < len(batch) <= 8 for batch in step)
        assert count < 1000 or max(costs) < 1.05 * sum(costs) / 4
    samplers[0].set_epoch(1)
    assert count < 1000 or next(iter(samplers[0])) != steps[0][0]


def test_stored_weaves_run_on_a_copy_and_bad_files_are_refused_by_name(tmp_path):
    model, twin, path = blocks(), blocks(), tmp_path / "trees.safetensors"
    td.save_weaves(map(model.weave, TREES), path)
    assert_close(twin(td.load_weaves(path)), twin(TREES))
    with pytest.raises(ValueError, match=r"(?s)another model.*trees.safetensors"):
        plain()(td.load_weaves(path))
    data = path.read_bytes()
    assert b'"version":"3"' in data
    with pytest.raises(TypeError, match="cannot be saved"):
        td.save_weaves([td.autobatch(lambda x: object()).weave(1)], path)
    assert path.read_bytes() == data
    for broken, complaint in [
        (data[:-3], "damaged"),
        (data[:-3] + b"???", "checksum"),
        (re.sub(b'"version":"."', b'"version":"9"', data), "version 9"),
    ]:
        path.write_bytes(broken)
        with pytest.raises(ValueError, match=f"trees.safetensors .*{complaint}"):
            td.load_weaves(path)


def test_complex_constants_are_stored(tmp_path):
    model = td.autobatch(lambda x: torch.conj_physical(td.ragged([x, x])).sum())
    numbers = torch.tensor([1 + 2j, 3j], dtype=torch.complex128)
    td.save_weaves(map(model.weave, numbers), tmp_path / "weaves")
    assert torch.equal(model(td.load_weaves(tmp_path / "weaves")), 2 * numbers.conj())


def test_plain_torch_calls_are_planned_ahead_too():
    embed = td.batched(nn.Embedding(5, 2))
    model = td.autobatch(lambda word: embed(word).tanh() * 2)
    schedule = model.collate([1, 2])
    assert schedule._planned
    assert_close(model(schedule), model([1, 2]))


def test_a_schedule_from_other_source_code_is_planned_anew(monkeypatch):
    model = td.autobatch(td.batched(lambda x: 2 * x))
    schedule = model.collate([3, 4])
    schedule._planned = b"of another engine"
    stored = pickle.dumps(schedule)
    assert pickle.loads(stored)._planned == schedule._planned
    monkeypatch.setattr("treefold._model.collation._source_checksum", lambda: 0)
    assert model(pickle.loads(stored)).tolist() == [6, 8]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.table = 2.0, [1.0, 3.0]
        self.look_up = td.batched(lambda x, table: x * table[1])

    def forward(self, x):
        return self.look_up(x * self.scale, td.shared(self.table))


def test_pickled_weaves_share_what_they_shared():
    model = td.autobatch(Scaled())
    first, second = pickle.loads(pickle.dumps([model.weave(1.0), model.weave(2.0)]))
    assert first._reads and first._reads is second._reads
    assert first._signatures == second._signatures
    assert model([first, second]).tolist() == [6, 12]


def test_a_pickled_result_keeps_its_objects_and_its_sharing():
    def example(x):
        nested = (x, Fraction(1, 3))
        for _ in range(50):
            nested = [nested, nested]
        return nested

    model = td.autobatch(example, stack=False)
    result = pickle.loads(pickle.dumps(model.weave(1)))._result
    for _ in range(50):
        assert result[0] is result[1]
        result = result[0]
    assert result == (1, Fraction(1, 3))


def test_a_weave_with_an_ambiguous_name_can_only_be_copied_shallowly():
    double, increment = td.batched(lambda x: 2 * x, name="f"), td.batched(lambda x: x + 1, name="f")
    model = td.autobatch(lambda x: increment(double(x)))
    weave = model.weave(3)
    assert model([copy.copy(weave)]).tolist() == [7]
    for copier in copy.deepcopy, pickle.dumps:
        with pytest.raises(pickle.PicklingError, match="exactly one operation"):
            copier(weave)
