"""Time treefold beside what a user would pick instead, by default on one thread.

    python benchmarks/peers.py embed --data DIR [--train] [--compile]
    python benchmarks/peers.py generate --data DIR [--model NAME] [--new 12] [--long]
    python benchmarks/peers.py graphs [--train] [--compile] [--conv gcn|gin|gat|gps]

The row "treefold" is `td.autobatch(f)` with nothing marked. Every turn has fresh inputs, and the
first warms up. The last column compares a row's results with the first row's. A floor is only the
products with the weights, on the real tokens or nodes.

A peer that is not installed, or that fails, is named and left out.
"""

import argparse
import os
import random
import re
from collections.abc import Sequence
from pathlib import Path

# The libraries read these as they load.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import peers_embed
import peers_generate
import peers_graphs
import torch
from harness import positive
from peers_race import chunks, race

SIZES = {"embed": 128, "generate": 32, "graphs": 128}


def read_sentences(path: Path) -> list[str]:
    """Give the text of each tree in a file of the treebank, in a seeded random order."""
    lines = path.read_text("utf-8-sig").splitlines()
    sentences = [" ".join(re.findall(r"\(\d ([^()]+)\)", line)) for line in lines]
    random.Random(0).shuffle(sentences)
    return sentences


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("task", choices=SIZES)
    add("--data", type=Path, metavar="DIR", help="the folder with the treebank's dev.txt")
    add("--train", action="store_true", help="run forward and backward, without dropout")
    add("--compile", action="store_true", help="add torch.compile, which is slow the first time")
    add("--only", default="", metavar="PATTERN", help="the rows to keep beside treefold's")
    add("--turns", type=positive, default=3, help="timed after the first (default: 3)")
    add("--size", type=positive, help="inputs in a turn (default: 32 to generate, or else 128)")
    add("--model", default="distilbert/distilgpt2", help="to generate (default: %(default)s)")
    add("--new", type=positive, default=16, help="the most new tokens (default: 16)")
    add("--long", action="store_true", help="generate on past the ends of sentences")
    add("--conv", default="gcn", choices=peers_graphs.CONVS, help="for graphs (default: gcn)")
    add("--threads", type=positive, default=1, help="for each contender (default: 1)")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser()
    options = parser.parse_args(argv)
    size = options.size or SIZES[options.task]
    count = size * (options.turns + 1)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    random.seed(0)
    if options.task == "graphs":
        rows = peers_graphs.rows(options.conv, options.train, options.compile)
        turns = chunks([peers_graphs.draw_graph() for _ in range(count)], size)
        with torch.set_grad_enabled(options.train):
            print(race(rows, turns, options.only))
        return
    if options.data is None:
        parser.error(f"{options.task} needs --data")
    sentences = read_sentences(options.data / "dev.txt")[:count]
    if len(sentences) < count:
        parser.error(f"these turns need {count} sentences, but dev.txt has {len(sentences)}")
    if options.task == "embed":
        rows = peers_embed.rows(options.train, options.compile, options.only)
        with torch.set_grad_enabled(options.train):
            print(race(rows, chunks(sentences, size), options.only))
    else:
        task = peers_generate.Generation(options.model, options.new, options.long)
        rows, turns = task.rows(options.only), chunks(task.prompts(sentences), size)
        with torch.no_grad():
            print(race(rows, turns, options.only))
        print(task.summary())


if __name__ == "__main__":
    main()
