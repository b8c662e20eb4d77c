"""The zoo and the field give a loop's results on a device, in as many steps as on the host."""

import statistics
import sys

import against_loop
import field
import gpu
import harness
import pytest
import torch
import zoo
from against_loop import Mode, Program
from torch.testing import assert_close

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore")
HOST = torch.device("cpu")
NAMES = [*zoo.ZOO, *field.PROGRAMS]
BRANCHING = {*zoo.BRANCHING, "fire", "lbfgs", "own_ode", "sinkhorn", "hungarian", "forces"}
BRANCHING |= {"hf_constrained", "rnnt", "viterbi", "mcts", "episode", "tts"}
MORE_STEPS = {"hungarian", "hf_constrained"}
"""These copy to the host or check ids there, which takes steps of its own."""


def program_and_batch(name, size=3):
    pytest.importorskip(gpu.LIBRARIES.get(name, "torch"))
    if name in zoo.ZOO:
        model, examples = zoo.ZOO[name](size, 0)
        return Program(model, None, model, Mode.TRAINS), [(x,) for x in examples]
    program = field.build(name)
    return program, program.batches(size, 1)[0]


def assert_near(found, expected, tolerance):
    """Compare each tensor relative to the largest, since some gradients are only rounding."""
    for ours, loops in zip(found, expected, strict=True):
        floats = [x.abs().max() for x in loops if x is not None and x.is_floating_point()]
        assert_close(ours, loops, rtol=0, atol=tolerance * float(max(floats, default=0)))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_results_and_gradients(device, name, autocast, always_batched):
    if autocast and name in BRANCHING and "simdevice" not in sys.modules:
        pytest.skip("a real device rounds a batch otherwise, which may change a branch")
    program, batch = program_and_batch(name)
    program.weights.to(device)
    batch, ways = harness.moved(batch, device), program.ways()
    with device, torch.autocast(device.type, torch.bfloat16, autocast):
        try:
            found = against_loop.outcomes(program, [batch] * 2)
        except RuntimeError as error:  # the program itself mixes dtypes
            assert autocast and "dtype" in str(error)
            for way in ways.values():
                with pytest.raises(RuntimeError, match="dtype"):
                    program.step(way, batch)
            return
    for ours, loops in zip(found["treefold"], found["loop"], strict=True):
        assert_near(ours, loops, 0.1 if autocast else 1e-2)


@pytest.mark.parametrize("name", ["transformer", "stock_transformer", "cross_attention"])
def test_attention_in_half_precision(device, name):
    program, batch = program_and_batch(name, 8)
    program.weights.to(device, torch.bfloat16)
    batch = torch.utils._pytree.tree_map(
        lambda x: x.to(device, torch.bfloat16 if x.is_floating_point() else None), batch
    )
    with device:
        found = against_loop.outcomes(program, [batch])
    assert_near(found["treefold"][0], found["loop"][0], 0.1)


@pytest.mark.parametrize("name", sorted({*NAMES} - MORE_STEPS))
def test_the_steps_are_those_of_the_host(sim, device, name, always_batched):
    program, batch = program_and_batch(name)
    steps = []
    for place in HOST, device:
        program.weights.to(place)
        model = td.autobatch(program.run, stack=False, fuse=False)
        columns = [list(x) for x in zip(*harness.moved(batch, place), strict=True)]
        with harness.on_device(place), torch.set_grad_enabled(program.mode is not Mode.INFERS):
            model(*columns)
            steps.append(len(td.explain(model, *columns).steps))
    assert steps[1] <= steps[0]


def test_the_zoo_launches_about_as_many_kernels_as_hand_batching(sim, device):
    ratios = {}
    for name, make in zoo.ZOO.items():
        model, batch = make(16, 0)
        ways, batch, kernels = zoo.contenders(model.to(device)), harness.moved(batch, device), []
        for way, warm_up in ("wrapped", 2), ("by_hand", 0):
            with device:
                for _ in range(warm_up + 1):
                    with sim.counting() as counts:
                        ways[way].step(batch)
            kernels.append(counts.total_of("kernel"))
        ratios[name] = kernels[0] / kernels[1]
    assert statistics.geometric_mean(ratios.values()) <= 1.3, ratios


@pytest.mark.parametrize("name", ["greedy_decoder", "adaptive_ode", "mixture_of_experts"])
def test_waits_do_not_grow_with_the_examples(sim, device, name, always_batched):
    model, batch = zoo.ZOO[name](4, 0)
    batch, model, waits = harness.moved(batch, device), td.autobatch(model.to(device)), []
    with device, torch.no_grad():
        for copies in 2, 2, 2, 8, 8, 8:
            given = [torch.utils._pytree.tree_map(torch.clone, x) for x in batch * copies]
            with sim.counting() as counts:
                model(given)
            waits.append(counts.total_of("sync"))
    assert 0 < waits[5] == waits[2]
