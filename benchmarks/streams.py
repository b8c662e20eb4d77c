"""Compare `model.stream` with lists of as many examples, or watch the memory of a long stream."""

import argparse
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import harness
import sst_data
import torch
from scale import peak_mib
from sst import EMBEDDING, HIDDEN, positive
from sst_model import Cells
from torch import Tensor, nn

import treefold as td

SIZE = 64


def tree_model(words: int) -> Callable[[Any], Tensor]:
    cells = Cells(words, EMBEDDING, HIDDEN)
    leaf, join, classify = map(td.batched, (cells.leaf, cells.join, cells.classify))

    def encode(tree: Any) -> Any:
        return leaf(tree[1]) if len(tree) == 2 else join(*encode(tree[1]), *encode(tree[2]))

    return lambda tree: classify(encode(tree)[0])


class Decoder(nn.Module):
    """A greedy GRU decoder. It is not trained to stop, so an example is its length."""

    def __init__(self, words: int = 2000, width: int = 256) -> None:
        super().__init__()
        self.embed, self.cell = nn.Embedding(words, width), nn.GRUCell(width, width)
        self.choose = nn.Linear(width, words)

    @td.batched
    def step(self, word: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = self.cell(self.embed(word), h)
        return self.choose(h).argmax(1), h

    def forward(self, length: int) -> Tensor:
        word, h = length, torch.zeros(self.cell.hidden_size)
        for _ in range(length):
            chosen, h = self.step(word, h)
            word = chosen.item()
        return h


def compare(name: str, model: Any, turns: list[list[Any]]) -> None:
    ways = {
        "lists": lambda xs: [y for i in range(0, len(xs), SIZE) for y in model(xs[i : i + SIZE])],
        "stream": lambda xs: list(model.stream(xs, max_examples=SIZE)),
    }
    torch.testing.assert_close(*[run(turns[0][:SIZE]) for run in ways.values()])
    contenders = {name: harness.Contender(run) for name, run in ways.items()}
    times = harness.take_turns(contenders, turns, 1, time.thread_time)
    print(f"\n{name}, {len(turns[0])} examples a step\n{harness.time_table(times, 'lists')}")


def watch_memory(count: int) -> None:
    """Each example has three sizes that none had together before, and reads up to three values."""
    layer = td.batched(nn.Linear(4, 4))
    pool = td.traced(lambda sets: sum(x.tanh().mean(0) for x in sets))

    def example(sets: tuple[Tensor, ...]) -> Tensor:
        h = pool(sets)
        for _ in range(len(sets[0]) % 4):
            if (h := layer(h)).sum() > 99:
                break
        return h

    def examples() -> Iterator[tuple[Tensor, ...]]:
        for index in range(count):
            yield tuple(torch.ones(2 + index // 100**place % 100, 4) for place in range(3))

    for done, _ in enumerate(td.autobatch(example).stream(examples()), 1):
        if done % max(count // 10, 1) == 0:
            print(f"{done:>10,} examples: peak {peak_mib():.0f} MiB", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--data", type=Path, help="the folder with the treebank's train.txt (default: random trees)"
    )
    add("--examples", type=positive, default=1024, help="in each of eight turns (default: 1024)")
    add("--memory", type=positive, metavar="EXAMPLES", help="stream this many instead")
    options, rng = parser.parse_args(argv), random.Random(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if options.memory:
        return watch_memory(options.memory)
    if options.data:
        trees, words = sst_data.read_trees(options.data / "train.txt")
    else:
        trees, words = sst_data.random_trees(options.examples), sst_data.SST_WORDS
    turns = [rng.choices(trees, k=options.examples) for _ in range(8)]
    compare("TreeLSTM", td.autobatch(tree_model(words)), turns)
    turns = [[min(1 + int(rng.lognormvariate(2, 1)), 200) for _ in turn] for turn in turns]
    compare("Decoder with log-normal lengths of 1 to 200", td.autobatch(Decoder()), turns)


if __name__ == "__main__":
    main()
