"""Time what one marked call costs the host, when it is recorded and when it is woven.

The model is that of sst.py, at width 8. Recording is a forward pass from raw trees less one from
their weaves, so it includes the model's own Python. All ways take turns on the same batches.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import harness
import sst
import torch
from sst_data import SST_WORDS, count_leaves, random_trees, read_trees
from sst_model import Cells

import treefold as td


def seconds(run: Callable[..., object], *arguments: object) -> float:
    start = time.thread_time()
    run(*arguments)
    return time.thread_time() - start


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="as for sst.py")
    parser.add_argument("--batch-size", type=sst.positive, default=256, help="(default: 256)")
    parser.add_argument("--steps", type=sst.positive, default=15, help="(default: 15)")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    trees, words = random_trees(2000), SST_WORDS
    if options.data:
        trees, words = read_trees(options.data / "train.txt")
    model, rng = td.autobatch(sst.Encoder(Cells(words, 16, 8))), random.Random(0)

    turns = []
    for _ in range(options.steps + 1):
        batch = rng.choices(trees, k=options.batch_size)
        calls, weaves = sum(2 * count_leaves(tree) - 1 for tree in batch), []
        weaving = seconds(weaves.extend, map(model.weave, batch))
        recording = seconds(model, batch) - seconds(model, weaves)
        collating = seconds(model.collate, batch) - seconds(model.collate, weaves)
        turns.append([1e6 * x / calls for x in (recording, collating, weaving)])
    rows = [["", "µs a call", "/ recording"]]
    for i, name in enumerate(["recording a batch", "weaving a batch", "weaving tree by tree"]):
        cost = statistics.median(turn[i] for turn in turns[1:])
        ratio = statistics.median(turn[i] / turn[0] for turn in turns[1:])
        rows.append([name, f"{cost:.1f}", f"{ratio:.2f}"])
    print(harness.table(rows))


if __name__ == "__main__":
    main()
