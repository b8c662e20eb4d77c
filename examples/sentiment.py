"""Train a TreeLSTM on the Stanford Sentiment Treebank, or classify a tree with it.

    python examples/sentiment.py --data trees
    python examples/sentiment.py --data trees --resume --epochs 6
    python examples/sentiment.py --classify "((a (lovely film)) .)"
    torchrun --nproc-per-node 2 examples/sentiment.py --data trees

Under torchrun each process takes batches of --batch-size, and the first evaluates and saves.

The treebank (Socher et al., 2013) is trainDevTestTrees_PTB.zip, from
https://nlp.stanford.edu/sentiment. It unpacks to the directory `trees`.
"""

import argparse
import copy
import os
import pickle
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from nltk import Tree
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from treebank import normalize, parse_typed, read_trees, read_vectors

import treefold as td

CLASSES = ("very negative", "negative", "neutral", "positive", "very positive")
NEUTRAL = 2
UNKNOWN = 0
SPLITS = ("train", "dev", "test")


class Sentiment(nn.Module):
    """The model, written for one tree."""

    def __init__(self, vocabulary: list[str], embedding: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.index = {word: row for row, word in enumerate(vocabulary, start=UNKNOWN + 1)}
        table = nn.Embedding(len(vocabulary) + 1, embedding, sparse=True)
        nn.init.normal_(table.weight, std=0.05)
        nn.init.zeros_(table.weight[UNKNOWN])
        # Dropout is inside the operations, so a weave draws new masks each time it runs.
        self.embed = td.batched(nn.Sequential(table, nn.Dropout(dropout)))
        self.cell = td.batched(td.nn.BinaryTreeLSTM(embedding, hidden))
        self.score = td.batched(nn.Sequential(nn.Dropout(dropout), nn.Linear(hidden, len(CLASSES))))

    def forward(self, tree: Tree) -> tuple[list[Tensor], list[int]]:
        """The logits and the label of every node, with the root last."""
        logits, labels = [], []

        def encode(node: Tree) -> tuple[Tensor, Tensor]:
            if len(node) == 1:
                h, c = self.cell(self.embed(self.index.get(normalize(node[0]), UNKNOWN)))
            else:
                h, c = self.cell(encode(node[0]), encode(node[1]))
            logits.append(self.score(h))
            labels.append(node.label())
            return h, c

        encode(tree)
        return logits, labels

    @torch.no_grad()
    def load_vectors(self, vectors: dict[str, Tensor]) -> None:
        for word, vector in vectors.items():
            self.embed.module[0].weight[self.index[word]] = vector


class Accuracy(NamedTuple):
    five_class: float
    binary: float

    def __str__(self) -> str:
        return f"five-class {self.five_class:.1%}, binary {self.binary:.1%}"


def rank() -> int:
    """The number that torchrun gave this process, or 0."""
    return int(os.environ["RANK"]) if distributed.is_torchelastic_launched() else 0


def progress(items: Iterable[Any], name: str) -> tqdm:
    return tqdm(items, name, leave=False, disable=True if rank() else None)


def draw_batches(weaves: list[td.Weave], batch_size: int, seed: int, epoch: int) -> list[list[int]]:
    """This process's batches for an epoch, in random order."""
    if not distributed.is_initialized():
        return [batch.tolist() for batch in torch.randperm(len(weaves)).split(batch_size)]
    # Each rank draws its own dropout masks, and the same ones in a resumed run.
    torch.manual_seed(hash((seed, epoch, rank())))
    sampler = td.BalancedSampler(map(len, weaves), batch_size, seed=seed)
    sampler.set_epoch(epoch)
    return list(sampler)


def train_epoch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    weaves: list[td.Weave],
    batches: list[list[int]],
) -> float:
    """Take a step on each batch. Return the mean loss of a node, over all processes."""
    model.train()
    total, nodes = 0.0, 0
    for batch in (bar := progress(batches, "training")):
        logits, labels = model([weaves[i] for i in batch])  # each a td.Ragged, by tree
        loss = F.cross_entropy(logits.values, labels.values, reduction="sum")
        optimizer.zero_grad()
        (loss / len(batch)).backward()
        with torch.sparse.check_sparse_tensor_invariants(False):  # left unsaid, Adagrad warns
            optimizer.step()
        total, nodes = total + loss.item(), nodes + len(labels.values)
        bar.set_postfix(loss=total / nodes, refresh=False)
    if distributed.is_initialized():
        distributed.all_reduce(sums := torch.tensor([total, nodes], dtype=torch.float64))
        total, nodes = sums.tolist()
    return total / nodes


@torch.no_grad()
def evaluate(model: nn.Module, weaves: list[td.Weave]) -> Accuracy:
    """Accuracy at the root. The binary figure leaves out neutral sentences."""
    logits, labels = model.eval()(weaves)
    roots = logits.offsets[1:] - 1
    p, gold = logits.values[roots].softmax(dim=1), labels.values[roots]
    positive = p[:, NEUTRAL + 1 :].sum(dim=1) > p[:, :NEUTRAL].sum(dim=1)
    hits = p.argmax(dim=1) == gold, (positive == (gold > NEUTRAL))[gold != NEUTRAL]
    return Accuracy(*(hit.float().mean().item() for hit in hits))


def train(args: argparse.Namespace, trees: dict[str, list[Tree]], state: dict[str, Any]) -> None:
    """Train up to `args.epochs`, from a new or a saved state, and test the best epoch."""
    torch.manual_seed(args.seed)
    model = td.autobatch(Sentiment(**state["config"]), fuse=args.fuse)
    model.module.load_vectors(state.pop("vectors", {}))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=args.learning_rate)
    # A weave is one tree's calls, recorded once: the epochs do not run the recursion again.
    weaves = {
        split: [model.weave(tree) for tree in progress(trees[split], split)]
        for split in (["train"] if rank() else SPLITS)
    }
    if state["epoch"]:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["random"])
    seed = state.setdefault("seed", args.seed)
    trained: nn.Module = model
    if distributed.is_initialized():
        # A batch of single words leaves the weights that join children unused.
        single_words = any(len(tree) == 1 for tree in trees["train"])
        trained = DistributedDataParallel(model, find_unused_parameters=single_words)

    for epoch in range(state["epoch"] + 1, args.epochs + 1):
        batches = draw_batches(weaves["train"], state["batch_size"], seed, epoch)
        loss = train_epoch(trained, optimizer, weaves["train"], batches)
        if rank():
            continue
        dev = evaluate(model, weaves["dev"])
        print(f"epoch {epoch}: loss {loss:.3f}, dev {dev}", flush=True)
        if epoch == 1 or dev.five_class > state["best"]["accuracy"]:
            weights = copy.deepcopy(model.state_dict())
            state["best"] = {"epoch": epoch, "accuracy": dev.five_class, "model": weights}
        state["epoch"], state["random"] = epoch, torch.get_rng_state()
        state["model"], state["optimizer"] = model.state_dict(), optimizer.state_dict()
        save(state, args.checkpoint)

    if not rank():
        model.load_state_dict(state["best"]["model"])
        test = evaluate(model, weaves["test"])
        print(f"epoch {state['best']['epoch']} is best on dev: test {test}")


@torch.no_grad()
def classify(tree: Tree, state: dict[str, Any]) -> None:
    model = Sentiment(**state["config"]).eval()
    model.load_state_dict(state["best"]["model"])
    logits, _ = model(tree)  # without td.autobatch it is an ordinary model of one tree
    p = logits[-1].softmax(dim=0)
    print(f"{' '.join(tree.leaves())}: {CLASSES[p.argmax()]}")
    for name, probability in zip(CLASSES, p.tolist(), strict=True):
        print(f"  {probability:6.1%}  {name}")
    if unknown := [word for word in tree.leaves() if normalize(word) not in model.index]:
        print("unknown words:", *unknown)


def new_state(args: argparse.Namespace, trees: dict[str, list[Tree]]) -> dict[str, Any]:
    """The state before the first epoch. A word is known if it is trained or has a vector."""

    def words(*splits: str) -> set[str]:
        return {normalize(w) for split in splits for tree in trees[split] for w in tree.leaves()}

    vectors = read_vectors(args.vectors, words(*SPLITS)) if args.vectors else {}
    config = {
        "vocabulary": sorted(words("train") | vectors.keys()),
        "embedding": len(next(iter(vectors.values()))) if vectors else args.embedding,
        "hidden": args.hidden,
        "dropout": args.dropout,
    }
    return {"config": config, "batch_size": args.batch_size, "epoch": 0, "vectors": vectors}


def save(state: dict[str, Any], path: Path) -> None:
    """Write beside the checkpoint and rename, so that an interruption leaves the old one whole."""
    partial = path.with_name(f"{path.name}.partial")
    torch.save(state, partial)
    partial.replace(path)


def load(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise ValueError(f"there is no checkpoint at {path}; train one with --data DIR")
    try:
        state = torch.load(path, weights_only=True)
    except (pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError) as error:
        raise ValueError(f"{path} cannot be read as a checkpoint") from error
    if not isinstance(state, dict) or not {"config", "best"} <= state.keys():
        raise ValueError(f"{path} is not a checkpoint of this program")
    return state


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    task = parser.add_mutually_exclusive_group(required=True).add_argument
    task("--data", type=Path, metavar="DIR", help="holds train.txt, dev.txt and test.txt")
    task("--classify", metavar="TREE", help="a binary tree, with labels on all nodes or on none")
    add, default = parser.add_argument, "default: %(default)s"
    add("--checkpoint", type=Path, default="sentiment.pt", help=f"replaced each epoch; {default}")
    add("--resume", action="store_true", help="go on from the checkpoint")
    add("--epochs", type=count, default=4, help=f"in all, counting resumed ones; {default}")
    add("--threads", type=count, default=1, help=default)
    add("--fuse", action="store_true", help="compile the cells, which needs a C++ compiler")
    add = parser.add_argument_group("a new model (a resumed one keeps its own)").add_argument
    add("--vectors", type=Path, metavar="FILE", help="in GloVe's text format; default: random")
    add("--embedding", type=count, default=300, help=f"width of random vectors; {default}")
    add("--hidden", type=count, default=150, help=default)
    add("--dropout", type=float, default=0.5, help=default)
    add("--batch-size", type=count, default=25, help=default)
    add("--learning-rate", type=float, default=0.05, help=default)
    add("--seed", type=int, default=0, help=default)
    args = parser.parse_args(argv)
    if not 0 <= args.dropout < 1 or not args.learning_rate > 0:
        parser.error("--dropout must be at least 0 and below 1, and --learning-rate above 0")
    if args.data and not args.resume and args.checkpoint.exists():
        parser.error(f"{args.checkpoint} exists; give --resume, or another --checkpoint")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    torch.set_num_threads(args.threads)
    try:
        if args.classify is not None:
            return None if rank() else classify(parse_typed(args.classify), load(args.checkpoint))
        trees = {split: read_trees(args.data / f"{split}.txt") for split in SPLITS}
        state = load(args.checkpoint) if args.resume else new_state(args, trees)
        args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if not distributed.is_torchelastic_launched():
        return train(args, trees, state)
    distributed.init_process_group("gloo")
    try:
        train(args, trees, state)
        distributed.barrier()
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
