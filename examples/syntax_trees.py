"""Guess the first word of a function's name, such as get or is, from its syntax tree.

The functions are those of Python's standard library. A child-sum TreeLSTM reads one from the
leaves up, where a node may have any number of children, and the root then attends over all nodes.
It is tested on files that it never saw.
"""

import ast
import random
import re
import sysconfig
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from common import in_batches, start
from torch import Tensor, nn

import treefold as td

BATCH_SIZE = 64
LARGEST = 100  # nodes in a function
VERBS = ["add", "check", "close", "decode", "encode", "find", "format", "get", "is", "parse"]
VERBS += ["read", "set", "write"]
LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


class Node(NamedTuple):
    word: str
    children: list["Node"]


class Function(NamedTuple):
    name: str
    tree: Node
    verb: int


def first_word(name: str) -> str:
    return re.match(r"_*([A-Za-z]?[a-z]*)", name)[1].lower()


def convert(node: ast.AST, hidden: str) -> Node:
    """Name each node by its identifier or type. A call to `hidden` would give the answer away."""
    name = next((getattr(node, key) for key in ("id", "attr", "arg") if hasattr(node, key)), None)
    word = first_word(name) if name and name != hidden else type(node).__name__
    children = (x for x in ast.iter_child_nodes(node) if not isinstance(x, ast.expr_context))
    return Node(word, [convert(child, hidden) for child in children])


def words_of(node: Node) -> list[str]:
    return [node.word, *(word for child in node.children for word in words_of(child))]


def read_functions(files: Sequence[Path]) -> Iterator[Function]:
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (verb := first_word(node.name)) in VERBS:
                tree = convert(node, hidden=node.name)
                if len(words_of(tree)) <= LARGEST:
                    yield Function(node.name, tree, VERBS.index(verb))


def library_files() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    return sorted(x for x in root.rglob("*.py") if LEFT_OUT.isdisjoint(x.relative_to(root).parts))


class Namer(nn.Module):
    def __init__(self, words: Sequence[str], width: int = 64) -> None:
        super().__init__()
        self.numbers = {word: number for number, word in enumerate(words, start=1)}  # 0: unknown
        self.embed = td.batched(nn.Sequential(nn.Embedding(len(words) + 1, width), nn.Dropout(0.3)))
        self.cell = td.batched(td.nn.ChildSumTreeLSTM(width, width))
        self.query = nn.Linear(width, width)
        self.classify = nn.Sequential(nn.Dropout(0.3), nn.Linear(2 * width, len(VERBS)))

    @td.batched
    def attend(self, root: Tensor, nodes: td.Ragged) -> Tensor:
        """Called with a list of one tree's states; `nodes` holds those of all trees, unpadded."""
        scores = (nodes.values * nodes.expand(self.query(root))).sum(dim=1, keepdim=True)
        weights = nodes.with_values(scores).softmax()
        summary = nodes.with_values(weights.values * nodes.values).sum()
        return self.classify(torch.cat([root, summary], dim=1))

    def forward(self, tree: Node) -> Tensor:
        """The logits of the verbs, for one function."""
        nodes: list[Tensor] = []

        def encode(node: Node) -> tuple[Tensor, Tensor]:
            x = self.embed(self.numbers.get(node.word, 0))
            h, c = self.cell(x, [encode(child) for child in node.children])
            nodes.append(h)
            return h, c

        root, _ = encode(tree)
        return self.attend(root, nodes)


@torch.no_grad()
def predict(model: nn.Module, functions: list[Function]) -> list[int]:
    return model.eval()([function.tree for function in functions]).argmax(dim=1).tolist()


def train(epochs: int, seed: int) -> nn.Module:
    """The batched model, after it has reported on each epoch."""
    began = time.perf_counter()
    rng, files = random.Random(seed), library_files()
    rng.shuffle(files)
    # Split by file, because the functions of one file often resemble each other.
    held_out = list(read_functions(files[: len(files) // 5]))
    training = list(read_functions(files[len(files) // 5 :]))
    if not (training and held_out):
        raise SystemExit("this Python was installed without the source of its standard library")
    guess, hits = Counter(function.verb for function in held_out).most_common(1)[0]
    print(f"{len(training):,} functions to train on, {len(held_out):,} held out from other files")
    print(f"best constant guess ({VERBS[guess]}): {hits / len(held_out):.1%}", flush=True)

    counts = Counter(word for function in training for word in words_of(function.tree))
    model = td.autobatch(Namer([word for word, count in counts.items() if count >= 5]))
    # Each tree's calls are recorded once, so that the epochs skip the recursion.
    examples = [(model.weave(function.tree), function.verb) for function in training]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for epoch in range(1, epochs + 1):
        model.train()
        rng.shuffle(examples)
        for batch in in_batches(examples, BATCH_SIZE):
            weaves, verbs = zip(*batch, strict=True)
            optimizer.zero_grad()
            F.cross_entropy(model(weaves), torch.tensor(verbs)).backward()
            optimizer.step()
        decay.step()
        results = list(zip(held_out, predict(model, held_out), strict=True))
        accuracy = sum(function.verb == verb for function, verb in results) / len(results)
        seconds = time.perf_counter() - began
        print(f"epoch {epoch}: held-out accuracy {accuracy:.1%} at {seconds:.0f} s", flush=True)

    for function, verb in rng.choices(results, k=3):
        print(f"{function.name}: the model says {VERBS[verb]}")
    return model


def main(argv: Sequence[str] | None = None) -> None:
    args = start(__doc__, argv, epochs=(15, "passes over the data"))
    train(args.epochs, args.seed)


if __name__ == "__main__":
    main()
