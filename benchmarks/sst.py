"""Time one training step of a binary TreeLSTM with treefold and with the alternatives.

A step is forward and backward, with a loss at every node. The table has speeds over hand
batching's, and peak memory over its. Recording, merging and scheduling count in the time. Only work
on a single tree is cached: hand batching's index arrays and treefold's weaves. Nothing is timed
until all agree on the loss and on every gradient. With --inference, a step is the forward pass
alone, loss included, under no_grad.
"""

import argparse
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import harness
import sst_baselines
import torch
from harness import Batch, Contender, positive
from sst_data import SST_WORDS, Tree, random_trees, read_trees
from sst_model import Cells, State
from torch import Tensor, nn

import treefold as td

EMBEDDING, HIDDEN = 300, 150


class Encoder(nn.Module):
    """One tree to the state and the label of each of its nodes, like the plain loop."""

    def __init__(self, cells: Cells, mark: Callable[[nn.Module], Any] = td.batched) -> None:
        super().__init__()
        self.leaf, self.join = mark(cells.leaf), mark(cells.join)

    def forward(self, tree: Tree) -> tuple[list[Tensor], list[int]]:
        states: list[Tensor] = []
        labels: list[int] = []
        self.encode(tree, states, labels)
        return states, labels

    def encode(self, tree: Tree, states: list[Tensor], labels: list[int]) -> State:
        if len(tree) == 2:
            h, c = self.leaf(tree[1])
        else:
            left = self.encode(tree[1], states, labels)
            right = self.encode(tree[2], states, labels)
            h, c = self.join(*left, *right)
        states.append(h)
        labels.append(tree[0])
        return h, c


class Unmarked(Encoder):
    """The same with nothing marked, and with its cells written in line."""

    def __init__(self, cells: Cells) -> None:
        super().__init__(cells, lambda cell: cell)

    def encode(self, tree: Tree, states: list[Tensor], labels: list[int]) -> State:
        if len(tree) == 2:
            word = torch.tensor(tree[1])
            i, o, u = self.leaf.gates(self.leaf.embed(word)).chunk(3, -1)
            c = i.sigmoid() * u.tanh()
            h = o.sigmoid() * c.tanh()
        else:
            left_h, left_c = self.encode(tree[1], states, labels)
            right_h, right_c = self.encode(tree[2], states, labels)
            i, left_f, right_f, o, u = self.join.gates(torch.cat([left_h, right_h])).chunk(5, -1)
            c = i.sigmoid() * u.tanh() + left_f.sigmoid() * left_c + right_f.sigmoid() * right_c
            h = o.sigmoid() * c.tanh()
        states.append(h)
        labels.append(tree[0])
        return h, c


def treefold(
    cells: Cells, *, woven: bool, fuse: bool | None = None, encoder: type[Encoder] = Encoder
) -> Contender:
    model = td.autobatch(encoder(cells), fuse=fuse)
    device = cells.classify.weight.device if encoder is Unmarked else harness.HOST

    def loss(batch: Batch) -> Tensor:
        with harness.on_device(device):
            states, labels = model(batch)
        return cells.loss(states.values, labels.values)

    return harness.torch_contender(cells, loss, prepare=model.weave if woven else lambda x: x)


def blocks(cells: Cells, *, woven: bool) -> Contender:
    subtree = td.ForwardDeclaration(td.PyObjectType(), (cells.hidden, cells.hidden))
    leaf = td.GetItem(1) >> td.Scalar("int64") >> cells.leaf
    join = [(1, subtree()), (2, subtree())] >> td.Function(lambda a, b: cells.join(*a, *b))
    state = td.OneOf(len, {2: leaf, 3: join})
    noted = td.AllOf(td.Identity(), td.GetItem(0) >> td.Metric("state")) >> td.GetItem(0)
    label = td.GetItem(0) >> td.Scalar("int64") >> td.Metric("label")
    subtree.resolve_to(tree := td.AllOf(state >> noted, label) >> td.GetItem(0))
    model = td.Compiler.create(tree >> td.Void())

    def loss(batch: Batch) -> Tensor:
        _, metrics = model(batch)
        return cells.loss(metrics["state"], metrics["label"])

    return harness.torch_contender(cells, loss, prepare=model.weave if woven else lambda x: x)


CONTENDERS: dict[str, Callable[[Cells], Contender]] = {
    "loop": sst_baselines.loop,
    "dynet": sst_baselines.dynet,
    "torchfold": sst_baselines.torchfold,
    "hand": sst_baselines.hand,
    "wrapped": lambda cells: treefold(cells, woven=False, encoder=Unmarked),
    "marked": lambda cells: treefold(cells, woven=False),
    "weaves": lambda cells: treefold(cells, woven=True),
    "wrapped-unfused": lambda cells: treefold(cells, woven=False, fuse=False, encoder=Unmarked),
    "blocks": lambda cells: blocks(cells, woven=False),
    "blocks-weaves": lambda cells: blocks(cells, woven=True),
    "floor": sst_baselines.floor,
}
CPU_ONLY, OURS = {"dynet", "wrapped-unfused"}, ("wrapped", "marked", "weaves", "blocks")


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="the folder with train.txt from https://nlp.stanford.edu/sentiment/"
        "trainDevTestTrees_PTB.zip (default: random trees of similar sizes)",
    )
    add(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=list(CONTENDERS),
        metavar="NAME",
        help=f"any of {', '.join(CONTENDERS)} (default: all); hand, the reference, always runs",
    )
    add("--batch-sizes", nargs="+", type=positive, default=[25, 256], help="(default: 25 256)")
    add("--trees", type=positive, default=4000, help="timed at each batch size (default: 4000)")
    add("--hidden", type=positive, default=HIDDEN, help="the embedding is twice as wide (150)")
    harness.add_machine_options(parser)
    add("--inference", action="store_true", help="time only the forward pass; leaves out DyNet")
    add("--check-only", action="store_true", help="check agreement and measure nothing")
    options = parser.parse_args(argv)
    if options.data and not (options.data / "train.txt").is_file():
        parser.error(f"there is no train.txt in {options.data}")
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("this torch sees no CUDA device")
    return options


def measure(
    contenders: Mapping[str, Contender], batches: Sequence[Batch], device: torch.device
) -> dict[str, list[str]]:
    """Return each contender's cells in the table, for one size of batch."""
    batches, others = batches[len(batches) // 4 :], batches[: len(batches) // 4]
    warm_up, clock = max(len(batches) // 5, 1), harness.clock(device)
    times = harness.take_turns(contenders, batches, warm_up, clock)
    ours = {name: x for name, x in contenders.items() if name.startswith(("hand", *OURS))}
    is_on_host = device.type == "cpu"
    without = harness.gains_without_onednn(ours, "hand", others, clock) if is_on_host else {}
    # On a device, the profiler's events would mix the host's memory with the device's.
    peaks = {name: harness.peak_memory(ours[name], batches[0]).total for name in without}
    cells = {name: [f"{harness.ratio(times, 'hand', name):.2f}x", "", ""] for name in contenders}
    for name, gain in without.items():
        cells[name][1:] = f"{gain:.2f}x", f"{peaks[name] / peaks['hand']:.2f}"
    cells["hand"][0] = f"{harness.milliseconds(times['hand'])} ms"
    return cells


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    if options.data:
        trees, words = read_trees(options.data / "train.txt")
        print(f"Stanford Sentiment Treebank: {len(trees)} trees, {words} words")
    else:
        trees, words = random_trees(max(2000, *options.batch_sizes)), SST_WORDS
        print("Seeded random trees of SST-like sizes, not the treebank; for that, pass --data DIR")
    if max(options.batch_sizes) > len(trees):
        raise SystemExit(f"there are only {len(trees)} trees; choose a smaller batch size")
    rng = random.Random(0)

    device, hidden = options.device, options.hidden
    print(
        f"Embedding {2 * hidden} (sparse), hidden {hidden}, torch {torch.__version__}, {device}, "
        f"{options.threads} thread(s), timed by {harness.clock(device).__name__}"
        + (", forward only under no_grad" if options.inference else "")
    )

    cells = Cells(words, 2 * hidden, hidden).to(device)
    contenders = {}
    for name, make in CONTENDERS.items():
        if name == "dynet" and name in options.contenders and options.inference:
            print("Skipped dynet: --inference is for the PyTorch contenders")
        elif name in CPU_ONLY and name in options.contenders and device.type != "cpu":
            print(f"Skipped {name}: it runs only on the CPU")
        elif name in ("hand", *options.contenders):
            try:
                contenders[name] = make(cells)
            except harness.MissingPeer as error:
                print(f"Skipped {name}: {error}")
    if options.inference:
        contenders = {name: harness.inference(each) for name, each in contenders.items()}
    checked = "Losses" if options.inference else "Loss and gradients"

    rows = {name: [name] for name in ("", *contenders)}
    for size in options.batch_sizes:
        count = max(options.trees // size, 1)
        batches = [rng.sample(trees, size) for _ in range(count * 5 // 3 + 3)]
        if errors := harness.check_agreement(contenders, "hand", batches[0]):
            worst, names = max(errors.values()), ", ".join(errors)
            print(f"{checked} match hand's to {worst:.0e}: {names}", flush=True)
        if not options.check_only:
            rows[""] += [f"Batch {size}", "Without oneDNN", "Memory"]
            for name, own in measure(contenders, batches, device).items():
                rows[name] += own
    if not options.check_only:
        print(f"\n{harness.table(list(rows.values()))}")


if __name__ == "__main__":
    main()
