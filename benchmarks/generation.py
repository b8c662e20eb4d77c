"""Time greedy generation with distilgpt2: a loop, a stream, and `generate` on padded batches.

The prompts are the starts of treebank sentences, and each stops at the end of its sentence. Nothing
is timed unless all three write the same tokens.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import harness
import torch
from nltk import Tree
from sst import positive

import treefold as td

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from generate import Writer

Tokens = list[list[int]]
LIMIT = 64


def padded(writer: Writer, prompts: Tokens, size: int) -> Tokens:
    written, tokenizer = [], writer.tokenizer
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    for start in range(0, len(prompts), size):
        batch = tokenizer.pad({"input_ids": prompts[start : start + size]}, return_tensors="pt")
        ids = writer.lm.generate(
            **batch,
            max_new_tokens=LIMIT,
            do_sample=False,
            eos_token_id=sorted(writer.stops),
            pad_token_id=tokenizer.eos_token_id,
        )
        for row in ids[:, batch.input_ids.shape[1] :].tolist():
            written.append(
                row[: next((i + 1 for i, x in enumerate(row) if x in writer.stops), None)]
            )
    return written


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder with the treebank's train.txt")
    add("--prompts", type=positive, default=64, help="(default: 64)")
    add("--in-progress", type=positive, default=32, help="(default: 32)")
    add("--turns", type=positive, default=3, help="(default: 3)")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    writer, rng, size = Writer().eval(), random.Random(0), options.in_progress
    model, lines = (
        td.autobatch(writer),
        (options.data / "train.txt").read_text("utf-8").splitlines(),
    )
    ways = {
        "loop": lambda prompts: [writer(x, LIMIT) for x in prompts],
        "generate": lambda prompts: padded(writer, prompts, size),
        "stream": lambda prompts: list(model.stream(prompts, max_examples=size, limit=LIMIT)),
    }
    rates: harness.Times = {name: [] for name in ways}
    for turn in range(options.turns + 1):  # the first warms up
        texts = [Tree.fromstring(x).leaves() for x in rng.sample(lines, options.prompts)]
        prompts = [writer.tokenizer.encode(" ".join(x[: len(x) // 2 + 1])) for x in texts]
        expected = None
        for name in rng.sample(list(ways), len(ways)):
            start, written = time.perf_counter(), ways[name](prompts if turn else prompts[:8])
            rates[name] += [sum(map(len, written)) / (time.perf_counter() - start)] * bool(turn)
            if written != (expected := expected or written):
                raise harness.Disagreement(f"{name} writes other tokens")
        lengths = list(map(len, expected))
        print(f"Tokens for a prompt: {min(lengths)} to {max(lengths)}, {sum(lengths)} in all")
    for name, found in rates.items():
        gain = harness.ratio(rates, "stream", name)
        print(
            f"{name:<10}{statistics.median(found):6.0f} tokens/s; the stream has {gain:.2f}x that"
        )


if __name__ == "__main__":
    main()
