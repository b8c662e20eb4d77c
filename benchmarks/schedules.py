"""Count the steps of models with several operations: treefold's, depth order's and a lower bound.

Depth order takes a step for each operation at each depth. The bound is the sum, over operations,
of the most calls of that operation on one path; it may be that no schedule reaches it.
"""

import argparse
import random
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import harness
import torch
from sst import positive
from torch import Tensor, nn

import treefold as td


class Call(NamedTuple):
    op: str
    inputs: tuple[int, ...] = ()  # the positions of earlier calls


Program = list[Call]  # one example; every call leads to the last, which gives the result


def tree(rng: random.Random, size: int) -> Program:
    """An expression with `size` leaves, two binary operations and a unary one."""
    calls: Program = []

    def grow(leaves: int) -> int:
        if rng.random() < 0.2:
            calls.append(Call("negate", (grow(leaves),)))
        elif leaves == 1:
            calls.append(Call("leaf"))
        else:
            left = rng.randrange(1, leaves)
            calls.append(Call(rng.choice(["add", "multiply"]), (grow(left), grow(leaves - left))))
        return len(calls) - 1

    grow(size)
    return calls


def lattice(rng: random.Random, size: int) -> Program:
    """A chain of `size` characters, with shortcuts for words of two to four of them."""
    calls, states = [Call("start")], [0]
    for _ in range(size):
        calls.append(Call("character", (states[-1],)))
        if len(states) > 1 and rng.random() < 0.4:
            calls.append(Call("word", (rng.choice(states[-4:-1]),)))
            calls.append(Call("merge", (len(calls) - 2, len(calls) - 1)))
        states.append(len(calls) - 1)
    return calls


def mixed_chain(rng: random.Random, size: int) -> Program:
    """A chain of `size` cells, each one of three at random."""
    return [Call("start"), *(Call(rng.choice("abc"), (i,)) for i in range(size))]


def phased_chain(rng: random.Random, size: int) -> Program:
    """An encoder, a bridge and a decoder, with `size` cells in all."""
    split = rng.randint(0, size)
    ops = ["encode"] * split + ["bridge"] + ["decode"] * (size - split)
    return [Call("start"), *(Call(op, (i,)) for i, op in enumerate(ops))]


FAMILIES: dict[str, Callable[[random.Random, int], Program]] = {
    "trees": tree,
    "lattices": lattice,
    "mixed chains": mixed_chain,
    "phased chains": phased_chain,
}


class Cell(nn.Module):
    """Any operation. Each call has an input of its own, so that none repeats another."""

    def forward(self, x: Tensor, *states: Tensor) -> Tensor:
        return sum(states, x).tanh()


def treefold_steps(programs: Sequence[Program]) -> int:
    cells = {op: td.batched(Cell()) for op in sorted({c.op for p in programs for c in p})}

    def run(program: Program) -> Tensor:
        values: list[Tensor] = []
        for op, inputs in program:
            values.append(cells[op](torch.randn(2), *(values[i] for i in inputs)))
        return values[-1]

    return len(td.explain(td.autobatch(run), list(programs)).steps)


def depth_order_steps(programs: Sequence[Program]) -> int:
    steps: set[tuple[int, str]] = set()
    for program in programs:
        depths: list[int] = []
        for op, inputs in program:
            depths.append(1 + max((depths[i] for i in inputs), default=0))
            steps.add((depths[-1], op))
    return len(steps)


def lower_bound(programs: Sequence[Program]) -> int:
    most: Counter[str] = Counter()
    for program in programs:
        paths: list[Counter[str]] = []  # for each call, the most of each operation on a path to it
        for op, inputs in program:
            counts: Counter[str] = Counter()
            for i in inputs:
                counts |= paths[i]
            counts[op] += 1
            paths.append(counts)
            most |= counts
    return most.total()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--batch-size", type=positive, default=64, help="(default: 64)")
    add("--size", type=positive, default=40, help="the most leaves or links (default: 40)")
    options = parser.parse_args(argv)
    smallest = max(options.size // 4, 1)
    print(
        f"Steps for {options.batch_size} examples of {smallest} to {options.size} leaves or links\n"
    )
    rows = [["", "calls", "depth order", "treefold", "lower bound", "treefold / bound"]]
    for name, draw in FAMILIES.items():
        rng = random.Random(0)
        batch = [draw(rng, rng.randint(smallest, options.size)) for _ in range(options.batch_size)]
        steps, bound = treefold_steps(batch), lower_bound(batch)
        counts = sum(map(len, batch)), depth_order_steps(batch), steps, bound
        rows.append([name, *map(str, counts), f"{steps / bound:.2f}"])
    print(harness.table(rows))


if __name__ == "__main__":
    main()
