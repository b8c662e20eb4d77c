"""Predict how often each gate of a random logic circuit is on, when its inputs are coin flips.

The task is after DeepGate (Li et al., 2022). A circuit is a DAG: a gate reads any number of earlier
signals, and many gates may read the same one. Such sharing correlates signals, so the textbook
estimate, which multiplies probabilities, goes wrong. The model has to learn the correlations.
"""

import math
import operator
import random
import time
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from common import fit, in_batches, start
from torch import Tensor, nn

import treefold as td

BATCH_SIZE = 32
INPUTS, GATES = 5, 20
CASES = 2**INPUTS


class Gate(NamedTuple):
    """The AND of some signals, each negated or not. With negation that can express any logic."""

    sources: list[int]  # the circuit's inputs are signals 0 to INPUTS - 1, and its gates follow
    negated: list[bool]


Circuit = list[Gate]


def generate(rng: random.Random) -> Circuit:
    circuit = []
    for signals in range(INPUTS, INPUTS + GATES):
        sources = rng.sample(range(signals), rng.choice([1, 2, 2, 2, 3, 3, 4]))
        # An AND is mostly off. Unless gates are mostly read negated, deep ones are never on.
        negated = [rng.random() < (0.5 if source < INPUTS else 0.8) for source in sources]
        circuit.append(Gate(sources, negated))
    return circuit


def simulate(circuit: Circuit) -> list[float]:
    """Each gate's true probability. A signal is its truth table, with one bit for each case."""
    tables = [sum((case >> i & 1) << case for case in range(CASES)) for i in range(INPUTS)]
    for gate in circuit:
        wires = (~tables[i] if negated else tables[i] for i, negated in zip(*gate, strict=True))
        tables.append(reduce(operator.and_, wires, 2**CASES - 1))
    return [table.bit_count() / CASES for table in tables[INPUTS:]]


def assume_independence(circuit: Circuit) -> list[float]:
    """The textbook estimate, which is exact only if no signal reaches a gate by two paths."""
    p = [0.5] * INPUTS
    for gate in circuit:
        p.append(math.prod(1 - p[i] if negated else p[i] for i, negated in zip(*gate, strict=True)))
    return p[INPUTS:]


class Predictor(nn.Module):
    """Gives each signal a vector, in which there is room for what it has in common with others."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embed = td.batched(nn.Embedding(INPUTS, width))
        self.negate = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    @td.batched
    def gate(self, signals: td.Ragged, negated: td.Ragged) -> Tensor:
        """The lists of all the gates in a step arrive end to end, whatever their lengths."""
        wires = torch.where(negated.values[:, None], self.negate(signals.values), signals.values)
        return signals.with_values(wires).min()

    @td.batched
    def probability(self, signal: Tensor) -> Tensor:
        return self.head(signal).squeeze(1).sigmoid()

    def forward(self, circuit: Circuit) -> list[Tensor]:
        """Each gate's probability. A gate is computed once, however many others read it."""
        signals = [self.embed(i) for i in range(INPUTS)]
        for sources, negated in circuit:
            signals.append(self.gate([signals[i] for i in sources], negated))
        return [self.probability(signal) for signal in signals[INPUTS:]]


def main(argv: Sequence[str] | None = None) -> None:
    args = start(
        __doc__, argv, train=(16_000, "circuits to train on"), held_out=(500, "circuits to test on")
    )
    began = time.perf_counter()
    rng = random.Random(args.seed)
    training = [generate(rng) for _ in range(args.train)]
    held_out = [generate(rng) for _ in range(args.held_out)]  # too many exist for one to recur
    truth = torch.tensor([*map(simulate, held_out)])

    def error(estimate: Tensor) -> str:
        return f"mean error {(estimate - truth).abs().mean():.4f}"

    print(f"{len(training):,} circuits to train on, {len(held_out):,} others held out")
    print(f"best constant guess ({truth.median():.2f}): {error(truth.median())}")
    textbook = torch.tensor([*map(assume_independence, held_out)])
    print(f"assuming independence: {error(textbook)}", flush=True)

    model = td.autobatch(Predictor())  # gives a td.Ragged, with one group per circuit

    def loss(batch: list[Circuit]) -> Tensor:
        target = torch.tensor([p for circuit in batch for p in simulate(circuit)])
        return F.binary_cross_entropy(model(batch).values, target)

    batches = in_batches(training, BATCH_SIZE)
    for step in fit(model, loss, batches, len(batches), rate=0.005, report_every=100):
        with torch.no_grad():
            estimate = model(held_out).values.view_as(truth)
        seconds = time.perf_counter() - began
        print(f"step {step}: held-out {error(estimate)} at {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
