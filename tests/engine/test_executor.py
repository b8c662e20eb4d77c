"""The engine alone: tapes in, tensors out."""

import pickle
import random

import torch
from models import assert_same
from torch.testing import assert_close

from treefold._ir.outcome import Outcome
from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Kind, Signature
from treefold._ir.tape import Tape
from treefold._plan.layout import Layout
from treefold._plan.plan import Output
from treefold._plan.planner import make_plan
from treefold._ragged.arrays import ints
from treefold._run.executor import Executor
from treefold._torch.mode import TRAINING, Mode
from treefold._tuning import thresholds

ROW = RowType((2,), torch.float64)


class Function(Kind):
    name, mode = "function", TRAINING

    def __init__(self, function):
        self.function, self.rows = function, []

    def run(self, signature, batch):
        self.rows.append(batch.rows)
        return [self.function(*batch.tensors)]


def signature_of(function, arity):
    return Signature(Function(function), (Slot(ROW),) * arity, Outcome(Slot(ROW)))


class Rig:
    """Records calls on top of some inputs, and runs those made since the last run."""

    def __init__(self, inputs):
        self.executor, self.tape = Executor(1, inputs.device), Tape()
        self.tape.values = len(inputs)
        self.executor.load(ints(range(len(inputs))), inputs)

    def call(self, signature, *operands):
        signatures = self.tape.signatures
        if signature not in signatures:
            signatures.append(signature)
        return self.tape.add_call(signatures.index(signature), 0, list(operands), [], 1)

    def run(self, outputs):
        tape, self.tape = self.tape, Tape()
        self.tape.values = tape.values
        return self.executor.run(tape.signatures, tape.calls(), [Output(ROW, ints(outputs))])[0]


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_an_operation_in_no_cycle_runs_once():
    before, cell, between, later = (signature_of(torch.sin, 1) for _ in range(4))
    rig, outputs = Rig(leaf(3, 2)), []
    for x, depth in enumerate([1, 3, 2]):
        x = rig.call(before, x)
        for _ in range(depth):
            x = rig.call(cell, x)
        outputs.append(rig.call(later, rig.call(later, rig.call(between, x))))
    rig.run(outputs)
    assert (before.kind.rows, cell.kind.rows, between.kind.rows, later.kind.rows) == (
        [3],
        [3, 2, 1],
        [3],
        [3, 3],
    )


def test_execution_resumes_on_earlier_values(seed):
    rng, inputs, weight = random.Random(seed), leaf(3, 2), leaf(2, 2)
    functions = [
        signature_of(lambda x: (x @ weight).tanh(), 1),
        signature_of(lambda a, b: a * b.cos(), 2),
    ]
    rig, values, actual, expected = Rig(inputs), list(inputs), [], []
    for _ in range(rng.randint(2, 5)):
        for _ in range(rng.choice([0, 1, 4, 12])):
            signature = rng.choice(functions)
            operands = rng.choices(range(len(values))[-6:], k=len(signature.arguments))
            rig.call(signature, *operands)
            values.append(signature.kind.function(*(values[i] for i in operands)))
        outputs = rng.choices(range(len(values)), k=rng.randint(1, 3))
        actual.append(rig.run(outputs))
        expected += [values[i] for i in outputs]
        if rng.random() < 0.3:  # a backward pass between rounds leaves nothing behind
            torch.autograd.grad(actual[-1].sum(), inputs, retain_graph=True)
    assert_close(rig.executor.read(Output(ROW, ints(range(len(values))))), torch.stack(values))
    actual, expected = (x + 0 * weight.sum() for x in (torch.cat(actual), torch.stack(expected)))
    assert_same(actual, expected, [inputs, weight])


def test_a_chain_may_be_tens_of_thousands_deep():
    depth, inputs = 20_000, leaf(2, 2)
    rig, add = Rig(inputs), signature_of(torch.add, 2)
    chain = [0]
    for _ in range(depth):
        chain.append(rig.call(add, chain[-1], 1))
    result = rig.run(chain)[-1]
    assert_close(result, inputs[0] + depth * inputs[1])
    result.sum().backward()
    assert inputs.grad.tolist() == [[1, 1], [depth, depth]]


def test_a_plan_is_left_as_it_was_and_runs_again(monkeypatch):
    monkeypatch.setattr(thresholds, "recycled_numbers", 0)
    inputs, tape, layout = leaf(3, 2), Tape(), Layout()
    add = signature_of(torch.add, 2)
    add.mode, tape.values = Mode(grad=False), 3
    for _ in range(5):
        tape.add_call(0, 0, [tape.values - 1, tape.values - 3], [], 1)
    layout.add_constants(ROW, ints(range(3)))
    plan = make_plan(layout, [add], tape.calls(), [Output(ROW, ints([7]))])
    before = pickle.dumps(plan)
    for last in (True, False, True):
        (executor := Executor(1, inputs.device)).load(ints(range(3)), inputs)
        with torch.no_grad():
            (result,) = executor.execute(plan, [add], last=last)
        assert_close(result[0], 3 * inputs[0] + 2 * inputs[1] + 4 * inputs[2])
    assert pickle.dumps(plan) == before
