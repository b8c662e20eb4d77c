"""The experiment of the Fold paper (Looks et al. 2017): TreeLSTM inference on random binary trees.

Manual batching makes one call per node, so all its trees have one shape. treefold gets as many
trees, each with a shape of its own, as weaves; merging and scheduling count in its time. No word
occurs twice in a batch, so no call repeats another. One tree at a time is timed on a single tree
of each batch. Nothing is timed until all agree on the roots' states.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import harness
import torch
from harness import Batch, Contender, Times
from sst import positive
from sst_model import Join, State
from torch import Tensor, nn

import treefold as td

Shape: TypeAlias = "int | tuple[Shape, Shape]"  # a leaf is its position in the sentence

LOOP, MANUAL = "one at a time", "manual"
CHECKED = 3  # trees; few, as the loop is slow


class Example(NamedTuple):
    words: list[int]
    shape: Shape
    shared_shape: Shape  # what manual batching uses instead


class Method(NamedTuple):
    roots: Callable[[Batch], State]
    prepare: Callable[[Example], Any] = lambda example: example


class Leaf(nn.Module):
    """A lookup, so that all the matrix products are in the joins."""

    def __init__(self, words: int, state: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, state)

    def forward(self, word: Tensor) -> State:
        c = self.embed(word)
        return c.tanh(), c


class Encoder(nn.Module):
    """The same recursion serves all: `words` has an int, or a batch of them, for each leaf."""

    def __init__(self, leaf: nn.Module, join: nn.Module) -> None:
        super().__init__()
        self.leaf, self.join = leaf, join

    def forward(self, example: Example) -> State:
        return self.encode(example.shape, example.words)

    def encode(self, shape: Shape, words: Sequence[int] | Tensor) -> State:
        if isinstance(shape, int):
            return self.leaf(words[shape])
        return self.join(*self.encode(shape[0], words), *self.encode(shape[1], words))


def random_shape(rng: random.Random, start: int, end: int) -> Shape:
    if end - start == 1:
        return start
    split = rng.randrange(start + 1, end)
    return random_shape(rng, start, split), random_shape(rng, split, end)


def random_batch(rng: random.Random, size: int, leaves: int) -> list[Example]:
    words, shared = rng.sample(range(size * leaves), size * leaves), random_shape(rng, 0, leaves)
    return [Example(words[i::size], random_shape(rng, 0, leaves), shared) for i in range(size)]


def methods(words: int, state: int, *, fuse: bool) -> dict[str, Method]:
    leaf, join = Leaf(words, state), Join(state)
    plain = Encoder(leaf, join)

    def loop(batch: Batch) -> State:
        roots = [plain.encode(x.shape, torch.tensor(x.words)[:, None]) for x in batch]
        h, c = map(torch.cat, zip(*roots, strict=True))
        return h, c

    def manual(batch: Batch) -> State:
        shapes, sentences = zip(*batch, strict=True)
        return plain.encode(shapes[0], torch.stack(sentences, dim=1))

    def treefold(*, fuse: bool) -> Method:
        model = td.autobatch(Encoder(td.batched(leaf), td.batched(join)), fuse=fuse)
        return Method(model, model.weave)

    return {
        LOOP: Method(loop),
        MANUAL: Method(manual, lambda x: (x.shared_shape, torch.tensor(x.words))),
        "treefold": treefold(fuse=False),
    } | ({"treefold-fused": treefold(fuse=True)} if fuse else {})


@torch.no_grad()
def check_agreement(methods: Mapping[str, Method], batch: list[Example]) -> float:
    """Compare the loop with manual batching on one shape, and treefold with the loop on many."""

    def run(name: str, examples: list[Example]) -> Tensor:
        return torch.cat(methods[name].roots([*map(methods[name].prepare, examples)]), dim=1)

    alike = [x._replace(shape=x.shared_shape) for x in batch]
    dynamic = [name for name in methods if name not in (LOOP, MANUAL)]
    worst = 0.0
    for reference, examples, names in [(MANUAL, alike, [LOOP]), (LOOP, batch, dynamic)]:
        want = run(reference, examples)
        for name in names:
            error = float((run(name, examples) - want).abs().max() / want.abs().max())
            if not error <= 1e-4:  # NaN fails too
                raise harness.Disagreement(f"{name} and {reference} disagree by {error:.1e}")
            worst = max(worst, error)
    return worst


def times_per_tree(
    methods: Mapping[str, Method], batches: Sequence[Batch], clock: Callable[[], float]
) -> Times:
    """The first batch warms up."""
    trees = {name: 1 if name == LOOP else len(batches[0]) for name in methods}

    def contender(name: str) -> Contender:
        def step(batch: Batch) -> float:
            methods[name].roots(batch[: trees[name]])
            return 0.0

        return Contender(step, prepare=methods[name].prepare)

    with torch.no_grad():
        times = harness.take_turns({name: contender(name) for name in methods}, batches, 1, clock)
    return {name: [seconds / trees[name] for seconds in times[name]] for name in methods}


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--batch-sizes", nargs="+", type=positive, default=[1, 8, 32], help="(default: 1 8 32)")
    add("--state", type=positive, default=1024, help=default)
    add("--leaves", type=positive, default=128, help=default)
    add("--steps", type=positive, default=3, help=f"timed at each batch size {default}")
    add("--threads", type=positive, default=1, help=default)
    add("--no-fuse", action="store_true", help="leave out treefold-fused, and so compile nothing")
    add("--check-only", action="store_true", help="check agreement and measure nothing")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    rng = random.Random(0)
    # One thread's own time leaves out whatever else the machine is running.
    clock = time.thread_time if options.threads == 1 else time.perf_counter
    print(
        f"State {options.state}, {options.leaves} leaves, torch {torch.__version__}, "
        f"{options.threads} thread(s), timed by time.{clock.__name__}"
    )
    words = max(CHECKED, *options.batch_sizes) * options.leaves
    found = methods(words, options.state, fuse=not options.no_fuse)
    error = check_agreement(found, random_batch(rng, CHECKED, options.leaves))
    print(f"Root states match to {error:.0e}: {', '.join(found)}", flush=True)
    if options.check_only:
        return
    for size in options.batch_sizes:
        batches = [random_batch(rng, size, options.leaves) for _ in range(1 + options.steps)]
        times = times_per_tree(found, batches, clock)
        rows = [[f"batch {size}", "ms per tree", f"time / {MANUAL}"]]
        for name, seconds in times.items():
            ms, relative = 1e3 * statistics.median(seconds), harness.ratio(times, name, MANUAL)
            rows.append([name, f"{ms:.2f}", f"{relative:.2f}"])
        print(f"\n{harness.table(rows)}", flush=True)


if __name__ == "__main__":
    main()
