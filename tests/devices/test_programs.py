"""Random programs give on a device what a loop gives on the CPU."""

import copy
import random

import pytest
import sized_programs
import torch
from free_programs import FREE_RULES, WEAVABLE_RULES
from models import gradients
from programs import Machine, draw, flat, mapped
from test_properties import assert_equals_loop, unstacked
from torch.testing import assert_close

import treefold as td


class Moving(Machine):
    """Each example moves its own tensors to the device."""

    def resolve(self, template, values):
        def move(x):
            return x.to(self.start.device) if isinstance(x, torch.Tensor) else x

        return mapped(move, super().resolve(template, values))


@pytest.fixture
def deterministic(seed):
    """This also fills new memory with NaN, and refuses kernels that are not repeatable."""
    torch.use_deterministic_algorithms(seed % 4 == 0)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("free", [False, True])
def test_raw_examples(device, seed, free, options, deterministic):
    program = draw(seed, more_rules=FREE_RULES if free else None)
    machine, stack = Moving(td, seed, device), seed % 3 > 0
    result = td.autobatch(machine, stack=stack, max_examples=seed % 5 or None)(program.examples)
    result = unstacked(result) if stack else result
    assert {x.device for x in flat(result)} == {device}
    assert_equals_loop(result, machine, program, seed)


@pytest.mark.parametrize("source", ["weaves", "host weaves", "schedule"])
def test_examples_that_are_recorded_ahead(device, seed, source, tmp_path):
    program, machine = draw(seed, True, WEAVABLE_RULES), Moving(td, seed, device)
    model = td.autobatch(machine)
    if source == "schedule":
        batch = model.collate(program.examples)
    else:
        weaver = model if source == "weaves" else td.autobatch(Moving(td, seed + 2))
        batch = list(map(weaver.weave, program.examples))
    if source != "schedule" and seed % 2:
        td.save_weaves(batch, tmp_path / "weaves")
        batch = td.load_weaves(tmp_path / "weaves")
    assert_equals_loop(unstacked(model(batch)), machine, program, seed)


def test_examples_of_different_sizes(device, seed, options, deterministic):
    way, rng = ["none", "parts", "whole"][seed % 3], random.Random(seed)
    on_host = sized_programs.Program(seed, way)
    program = copy.deepcopy(on_host).to(device)
    model = td.autobatch(td.traced(program) if way == "whole" else program)
    for _ in range(2):
        batch = sized_programs.examples(rng)
        totals, rows = zip(*map(on_host, batch), strict=True)
        expected = torch.cat([torch.stack(totals), torch.cat(rows).flatten()])
        with torch.device(device):
            totals, rows = model(mapped(lambda x: x.to(device), batch))
        actual = torch.cat([totals, rows.values.flatten()])
        assert_close(
            [actual, *gradients(actual, program.parameters())],
            [expected, *gradients(expected, on_host.parameters())],
            check_device=False,
        )


def test_streams_and_servers(device, seed):
    program, machine = draw(seed, more_rules=FREE_RULES), Moving(td, seed, device)
    model = td.autobatch(machine, stack=False)
    if seed % 2:
        found = list(model.stream(program.examples, max_examples=2))
    else:
        with model.serve(max_examples=2) as server:
            found = [x.result() for x in [*map(server.submit, program.examples)]]
    assert_close(found, model(program.examples), rtol=1e-4, atol=1e-4)
