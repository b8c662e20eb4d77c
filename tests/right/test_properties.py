"""Random programs with shared state give the loop's results, gradients, state and arguments."""

import random

import pytest
import torch
from stateful_programs import Plain, draw
from torch.testing import assert_close

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def change_between_batches(world, seed):
    choice = random.Random(seed).randrange(6)
    if choice == 0:
        world.temperature /= 2
    elif choice == 1:
        world.counts[1] += 3
    elif choice == 2:
        world.scores[7] += 1
    elif choice == 3:
        world.enabled = not world.enabled


def outcome(world, batch, run, seed):
    found = []
    for number in range(3):
        world.zero_grad()
        results = run(examples := batch(number))
        if losses := [(x * i).sin().sum() for i, x in enumerate(results, 1) if x.requires_grad]:
            sum(losses).backward()
        gradients = {name: x.grad for name, x in world.named_parameters()}
        given = [
            (x.notes, [y * 1 for y in x.cache], x.total, x.environment.visits) for x in examples
        ]
        found.append((list(results), gradients, given, torch.tensor(world.log)))
        change_between_batches(world, 3 * seed + number)
    return found, world.state()


def test_shared_state_seeds_and_changed_arguments_give_what_a_loop_gives(seed, options):
    (kind, batch), way = (
        draw(seed),
        ["list", "list", "stacked", "stream", "collated"][seed // 5 % 5],
    )
    world, oracle = kind(td, seed), kind(Plain, seed)
    limit = [None, None, 3, 2][seed % 4]
    model = td.autobatch(world, stack=way == "stacked", max_examples=limit, **options)

    def run(examples):
        if way == "stream":
            return list(model.stream(examples, max_examples=limit or 64))
        return model(model.collate(examples) if way == "collated" else examples)

    with torch.set_grad_enabled(way != "stream" and seed % 7 > 0):
        expected = outcome(oracle, batch, lambda examples: list(map(oracle, examples)), seed)
        assert_close(outcome(world, batch, run, seed), expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("rare_seed", [21842, 22834])
def test_rare_programs(rare_seed):
    """One is taken back after an earlier one has ended. The other's hooks get hidden."""
    test_shared_state_seeds_and_changed_arguments_give_what_a_loop_gives(rare_seed, {})
