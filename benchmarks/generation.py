"""Time greedy generation with distilgpt2: a loop, a stream, and `generate` on padded batches.

The prompts are the starts of treebank sentences, and each stops at the end of its sentence. Nothing
is timed unless all three write the same tokens.

With `--memory`, measure instead the peak memory of an unedited model's own `generate`: on a padded
batch, and under `autobatch` as a list and as a stream. Each runs in a fresh process, on Linux.
"""

import argparse
import multiprocessing
import random
import re
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import torch
from harness import positive
from nltk import Tree
from transformers import AutoModelForCausalLM, AutoTokenizer

import treefold as td

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from generate import Writer

Tokens = list[list[int]]
LIMIT = 64
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Write a short poem about the sea.",
    "Explain in a few sentences why the sky is blue by day and red at sunset.",
    "Name three fruits.",
    "How does a binary search work, and when is it faster than a linear one?",
    "Give me one tip for sleeping well.",
]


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


def resident_mib(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def answer(way: str, name: str, limit: int) -> tuple[float, float, Tokens]:
    """Answer the questions in one way. Gives the peak MiB over the loaded model, the seconds taken
    and the tokens written.
    """
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    lm = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = [dict(tokenizer(text, return_tensors="pt")) for text in texts]
    batch = tokenizer(texts, return_tensors="pt", padding=True)

    def generate(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        ids = lm.generate(**inputs, max_new_tokens=limit, do_sample=False)
        return ids[:, inputs["input_ids"].shape[1] :]

    model = td.autobatch(generate, stack=False)
    ways = {
        "padded": lambda: generate(batch),
        "list": lambda: [x[0] for x in model(prompts)],
        "stream": lambda: [x[0] for x in model.stream(prompts)],
    }
    with torch.no_grad():
        for weight in lm.parameters():  # those that are mapped from a file are not resident yet
            weight.sum()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    loaded, start = resident_mib("VmRSS"), time.perf_counter()
    written = [[x for x in row.tolist() if x != tokenizer.pad_token_id] for row in ways[way]()]
    return resident_mib("VmHWM") - loaded, time.perf_counter() - start, written


def compare_memory(name: str, limit: int) -> None:
    found = {}
    for way in ("padded", "list", "stream"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak, seconds, written = found[way] = process.submit(answer, way, name, limit).result()
        if written != found["padded"][2]:
            raise harness.Disagreement(f"{way} writes other tokens")
        ratio = peak / found["padded"][0]
        print(f"{way:<8}{peak:6.0f} MiB over the model, {ratio:.2f}x padded, in {seconds:.1f} s")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--data", type=Path, help="the folder with the treebank's train.txt")
    task.add_argument("--memory", action="store_true", help="measure memory instead")
    add("--model", default=CHAT_MODEL, help="for --memory (default: %(default)s)")
    add("--tokens", type=positive, default=32, help="for --memory (default: 32)")
    add("--prompts", type=positive, default=64, help="(default: 64)")
    add("--in-progress", type=positive, default=32, help="(default: 32)")
    add("--turns", type=positive, default=3, help="(default: 3)")
    options = parser.parse_args(argv)
    if options.memory:
        return compare_memory(options.model, options.tokens)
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
