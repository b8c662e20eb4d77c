"""Random programs give what one call at a time gives. `--seeds 3000` makes a long run."""

import pickle
from collections import Counter

import pytest
import torch
from free_programs import FREE_RULES, WEAVABLE_RULES
from programs import Loop, Machine, Pair, draw, expected_steps, flat
from torch.testing import assert_close

import treefold as td
from treefold._tuning import thresholds


def unstacked(result):
    pairs = zip(*result["pairs"], strict=True) if isinstance(result["pairs"], Pair) else None
    return [
        {
            "root": root,
            "pairs": list(map(Pair, *next(pairs))) if pairs else list(result["pairs"][i]),
            "lists": [list(inner) for inner in result["lists"][i]],
        }
        for i, root in enumerate(result["root"])
    ]


def gradients(results, machine):
    # Unequal weights expose a gradient sent to the wrong row; a plain sum can hide it.
    generator = torch.Generator().manual_seed(0)
    loss = sum(
        (x * torch.randn(x.shape, generator=generator).to(x.device)).sum() for x in flat(results)
    )
    if loss.requires_grad:
        loss.backward()
    return {name: weight.grad for name, weight in machine.weights().items()}


def assert_equals_loop(actual, machine, program, seed):
    oracle = Machine(Loop, seed)
    expected = [oracle(example) for example in program.examples]
    tolerance = 1e-4 if program.features & {"lower", "lift"} else 1e-9
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)

    found, wanted = gradients(actual, machine), gradients(expected, oracle)
    for name, gradient in wanted.items():
        if gradient is not None and found[name] is not None and found[name].is_cpu:
            assert found[name].layout == gradient.layout
    found, wanted = (
        {name: x if x is None else x.to_dense() for name, x in side.items()}
        for side in (found, wanted)
    )
    assert_close(found, wanted, rtol=tolerance, atol=tolerance, check_device=False)


@pytest.mark.parametrize("source", ["raw", "weaves", "pickled", "saved", "collated"])
def test_batching_changes_neither_values_nor_gradients(
    seed, source, options, tmp_path, monkeypatch
):
    program, machine = (
        draw(seed, weavable=source != "raw" and (source != "collated" or seed % 4 > 0)),
        Machine(td, seed),
    )
    stack, max_rows = seed % 3 > 0, [None, None, None, 1, 3][seed % 5]
    model = td.autobatch(machine, stack=stack, max_rows=max_rows, **options)
    batch = program.examples
    if source == "weaves":
        batch = [model.weave(example) for example in batch]
    if source == "pickled":
        other = td.autobatch(Machine(td, seed + 1))
        batch = [pickle.loads(pickle.dumps(other.weave(example))) for example in batch]
    if source == "saved":
        td.save_weaves(map(model.weave, batch), tmp_path / "weaves")
        batch = td.load_weaves(tmp_path / "weaves")
    if source == "collated":
        batch = model.collate(batch)

    result = model(batch)
    assert_equals_loop(unstacked(result) if stack else result, machine, program, seed)
    monkeypatch.setattr(thresholds, "parts_data", False)
    steps = Counter((step.op, step.rows) for step in td.explain(model, batch).steps)
    renamed = Counter({("embed" if op == "table" else op, n): k for (op, n), k in steps.items()})
    by_depth = expected_steps(program.examples, max_rows)
    assert calls_in(renamed) == calls_in(by_depth)
    if max_rows:
        assert all(rows <= max_rows for _, rows in renamed)
    else:
        assert renamed == by_depth or renamed.total() < by_depth.total()


def calls_in(steps):
    return Counter(op for op, rows in steps.elements() for _ in range(rows))


@pytest.mark.parametrize("variant", range(3))
def test_nor_with_lists_torch_calls_branches_loops_and_forks(seed, variant, options):
    seed = 3 * seed + variant
    program, machine = draw(seed, more_rules=FREE_RULES), Machine(td, seed)
    limits = {"max_rows": [None, None, None, 1, 3][seed % 5], "max_examples": seed % 4 or None}
    result = td.autobatch(machine, stack=variant > 0, **limits, **options)(program.examples)
    assert_equals_loop(unstacked(result) if variant else result, machine, program, seed)


def test_nor_in_weaves_of_lists_and_torch_calls(seed, options, tmp_path):
    program, machine = draw(seed, True, WEAVABLE_RULES), Machine(td, seed)
    other = td.autobatch(Machine(td, seed + 2))  # other weights, but as sparse
    weaves = pickle.loads(pickle.dumps([other.weave(example) for example in program.examples]))
    td.save_weaves(weaves, tmp_path / "weaves")
    weaves = td.load_weaves(tmp_path / "weaves") if seed % 2 else weaves
    assert_equals_loop(unstacked(td.autobatch(machine, **options)(weaves)), machine, program, seed)


def test_dropping_unused_values_at_every_pause_changes_nothing(seed, monkeypatch):
    monkeypatch.setattr(thresholds, "garbage_bytes", -(2**40))
    program, machine = draw(seed, more_rules=FREE_RULES), Machine(td, seed)
    with torch.no_grad():
        actual = td.autobatch(machine, stack=False)(program.examples)
        expected = list(map(Machine(Loop, seed), program.examples))
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_recycling_rows_without_gradients_changes_nothing(seed, options):
    program, machine = draw(seed, True, WEAVABLE_RULES), Machine(td, seed)
    model = td.autobatch(machine, stack=False, **options)
    with torch.no_grad():
        expected = list(map(Machine(Loop, seed), program.examples))
        for batch in (program.examples, list(map(model.weave, program.examples))):
            assert_close(model(batch), expected, rtol=1e-4, atol=1e-4)


def test_a_model_outside_autobatch_is_its_own_reference(seed):
    program, machine = draw(seed, more_rules=FREE_RULES), Machine(td, seed)
    torch.set_default_dtype(torch.float64)  # a function alone has no model to take a dtype from
    try:
        actual = [machine(example) for example in program.examples]
    finally:
        torch.set_default_dtype(torch.float32)
    assert_equals_loop(actual, machine, program, seed)
