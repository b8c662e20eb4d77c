"""Measure what a DataLoader's worker takes off the main process, and how even the ranks' work is.

The first table is the main process's CPU time in a training step of the binary TreeLSTM, with
all its threads. Receiving is the loader's `next`, which unpickles the batch. Preparing is all
that `model(batch)` does before the executor starts on the steps: without a worker, recording
and scheduling; with one, unpickling the plan and finding its operations.

The second is the heaviest rank's calls over the mean of the ranks, in each step of an epoch on
the functions of Python's standard library.
"""

import argparse
import statistics
import time
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import sst
import syntax_data
import torch
import workload_child_sum
from sst_data import SST_WORDS, Tree, random_trees, read_trees
from sst_model import Cells
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import treefold as td
from treefold._run.executor import Executor

WARM_UP = 3


def time_steps(
    trees: list[Tree], words: int, batch_size: int, steps: int, workers: int
) -> list[str]:
    """A row of the first table: means over the steps."""
    torch.manual_seed(0)
    cells = Cells(words, sst.EMBEDDING, sst.HIDDEN)
    model = td.autobatch(sst.Encoder(cells))
    loader = DataLoader(
        trees,
        batch_size,
        shuffle=True,
        drop_last=True,
        collate_fn=model.collate if workers else list,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    cpu, execute, marks, walls = time.process_time, Executor.execute, [], []

    def marked(*args: Any, **kwargs: Any) -> Any:
        marks[-1].append(cpu())
        return execute(*args, **kwargs)

    batches = chain.from_iterable(repeat(loader))
    for _ in range(WARM_UP + steps):
        cells.zero_grad()
        with mock.patch.object(Executor, "execute", marked):
            began = time.perf_counter()
            marks.append([cpu()])
            batch = next(batches)
            marks[-1].append(cpu())
            states, labels = model(batch)
            cells.loss(states.values, labels.values).backward()
            marks[-1].append(cpu())
            walls.append(time.perf_counter() - began)
    parts = 1e3 * torch.tensor(marks[WARM_UP:], dtype=torch.float64).diff().mean(dim=0)
    receive, prepare, _ = parts.tolist()
    wall, step = 1e3 * statistics.mean(walls[WARM_UP:]), parts.sum().item()
    times = (f"{ms:.2f}" for ms in (receive, prepare, step, wall))
    return [f"{workers} worker(s)", *times, f"{(receive + prepare) / step:.1%}"]


def imbalance(sizes: list[int], samplers: Sequence[Iterable[list[int]]]) -> list[str]:
    """A row of the second table, from a batch sampler for each rank."""
    steps = [[sum(sizes[i] for i in x) for x in step] for step in zip(*samplers, strict=True)]
    excess = [max(calls) / statistics.mean(calls) - 1 for calls in steps]
    return [f"{statistics.mean(excess):+.1%}", f"{max(excess):+.1%}", str(len(steps))]


def balance_table(ranks: int, batch_sizes: Sequence[int]) -> str:
    trees, words = syntax_data.read_functions(syntax_data.library_files())
    model = td.autobatch(workload_child_sum.Encoder(workload_child_sum.Weights(words, hidden=4)))
    sizes = [len(model.weave(tree)) for tree in trees]
    rows = [[f"heaviest of {ranks} ranks, {len(sizes)} trees", "mean", "worst", "steps"]]
    for size in batch_sizes:
        plain = [
            BatchSampler(DistributedSampler(sizes, ranks, rank), size, drop_last=False)
            for rank in range(ranks)
        ]
        even = [td.BalancedSampler(sizes, size, num_replicas=ranks, rank=r) for r in range(ranks)]
        rows.append([f"DistributedSampler, batch {size}", *imbalance(sizes, plain)])
        rows.append([f"BalancedSampler, batch {size}", *imbalance(sizes, even)])
    return harness.table(rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, "default: %(default)s"
    add("--data", type=Path, metavar="DIR", help="holds SST's train.txt; default: random trees")
    add("--batch-size", type=int, default=256, help=default)
    add("--steps", type=int, default=25, help=default)
    add("--ranks", type=int, default=8, help=default)
    add("--rank-batch-sizes", type=int, nargs="+", default=[8, 32, 64], help=default)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    trees, words = (
        read_trees(args.data / "train.txt") if args.data else (random_trees(8544), SST_WORDS)
    )
    if min(args.steps, args.ranks, *args.rank_batch_sizes) < 1:
        parser.error("--steps, --ranks and --rank-batch-sizes must be at least 1")
    if not 1 <= args.batch_size <= len(trees):
        parser.error(f"--batch-size must be from 1 to {len(trees)}")
    header = [f"ms, batch {args.batch_size}", "receive", "prepare", "step", "wall", "share"]
    rows = [time_steps(trees, words, args.batch_size, args.steps, n) for n in (0, 1)]
    print(harness.table([header, *rows]), end="\n\n", flush=True)
    print(balance_table(args.ranks, args.rank_batch_sizes))


if __name__ == "__main__":
    main()
