"""Random programs on examples of different sizes agree with a loop, in values and gradients."""

import pickle
import random
from itertools import count

import torch
from models import assert_same
from sized_programs import Program, examples

import treefold as td
from treefold._tuning import thresholds

WAYS = ["none", "parts", "whole"]
# In a few programs, the last bit of the weights moves the loop's own gradients by a part in 10**7.
TOLERANCE = {"rtol": 1e-5, "atol": 1e-7}


def build(seed, **options):
    way = WAYS[seed % 3]
    program = Program(seed, way, **options)
    return program, td.traced(program) if way == "whole" else program


def flat(totals, rows):
    return torch.cat([totals, rows.values.flatten(), rows.lengths])


def in_a_loop(program, batch):
    totals, rows = zip(*map(program, batch), strict=True)
    lengths = torch.tensor(list(map(len, rows)))
    return torch.cat([torch.stack(totals), torch.cat(rows).flatten(), lengths])


def test_sizes_change_neither_values_nor_gradients(seed, options):
    rng, (program, function) = random.Random(seed), build(seed)
    model = td.autobatch(function, max_rows=rng.choice([None, None, None, 3]), **options)
    for grad in (True, True, False):
        batch = examples(rng)
        with torch.set_grad_enabled(grad):
            actual, expected = flat(*model(batch)), in_a_loop(program, batch)
        if grad:
            assert_same(actual, expected, program.parameters(), **TOLERANCE)
        torch.testing.assert_close(actual, expected)


def test_nor_in_weaves_and_schedules(seed, options, tmp_path):
    rng, (program, function) = random.Random(seed), build(seed, for_weaves=True)
    model, batch = td.autobatch(function, **options), examples(rng)
    if seed % 2:
        td.save_weaves(map(model.weave, batch), tmp_path / "weaves")
        prepared = td.load_weaves(tmp_path / "weaves")
    else:
        prepared = pickle.loads(pickle.dumps(model.collate(batch)))
    actual = td.autobatch(function, **options)(prepared)  # which has no traces yet
    assert_same(flat(*actual), in_a_loop(program, batch), program.parameters(), **TOLERANCE)


def test_nor_in_a_stream(seed, options, monkeypatch):
    def repeated(example):
        for _ in range(1 + next(turns) % 3):
            (result := function(example))[0].tolist()
        return result

    monkeypatch.setattr(thresholds, "garbage_bytes", 0)
    (program, function), batch, turns = build(seed), examples(random.Random(seed)), count()
    found = td.autobatch(repeated, **options).stream(batch, max_examples=3)
    torch.testing.assert_close(list(found), list(map(program, batch)))
