"""Read sentiment trees and word vectors for `sentiment.py`.

A tree comes out as an `nltk.Tree` whose every node holds one word or two subtrees.
Bad input raises a `ValueError` that names the file and the line.
"""

import re
from collections.abc import Container, Iterator
from pathlib import Path

import torch
from nltk import Tree
from torch import Tensor

# NLTK's own pattern, like str.split, would break the tokens that hold a no-break space.
TOKEN = r"[^ \t\r\n()]+"
LABELS = ("0", "1", "2", "3", "4")


def normalize(token: str) -> str:
    """The spelling under which a word is looked up: lower case, without the treebank's escapes."""
    return token.lower().replace("\\", "").replace("-lrb-", "(").replace("-rrb-", ")")


def read_trees(path: Path) -> list[Tree]:
    """Read one tree per line, such as `(3 (2 not) (1 bad))`, with every node labelled 0 to 4."""
    trees = []
    for place, line in _lines(path):
        try:
            tree = _binary(Tree.fromstring(line, node_pattern=TOKEN, leaf_pattern=TOKEN))
            for node in tree.subtrees():
                if node.label() not in LABELS:
                    raise ValueError(f"expected a label from 0 to 4, but got {node.label()!r}")
                node.set_label(int(node.label()))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        trees.append(tree)
    if not trees:
        raise ValueError(f"{path} holds no trees")
    return trees


def parse_typed(text: str) -> Tree:
    """Parse a tree with a label after every opening bracket, or with none: `((not bad) film)`."""
    text = text if "(" in text else f"({text})"
    # Deciding node by node would take the 2 of `(only (2 stars))` for a label.
    labelled = all(re.match(r"\s*[0-4]\s", rest) for rest in text.split("(")[1:])
    label = TOKEN if labelled else "(?!)"  # which matches nothing
    return _binary(Tree.fromstring(text, node_pattern=label, leaf_pattern=TOKEN))


def read_vectors(path: Path, wanted: Container[str]) -> dict[str, Tensor]:
    """Read the wanted words from GloVe's text format: on each line a word, then its numbers."""
    vectors: dict[str, Tensor] = {}
    width = 0
    for place, line in _lines(path):
        if not width and re.fullmatch(r"\d+\s+\d+", line):
            continue  # word2vec and fastText begin with the table's shape
        token, *numbers = filter(None, line.replace("\t", " ").split(" "))
        width = width or len(numbers)
        if not numbers or len(numbers) != width:
            raise ValueError(
                f"{place}: expected a word and {width or 'its'} numbers, separated by spaces, "
                f"but {token[:40]!r} has {len(numbers)}"
            )
        word = normalize(token)
        if word in wanted and (word == token or word not in vectors):  # "the" wins over "The"
            try:
                vectors[word] = torch.tensor([float(number) for number in numbers])
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            if not vectors[word].isfinite().all():
                raise ValueError(f"{place}: the vector of {token!r} is not finite")
    if not vectors:
        raise ValueError(f"{path} has a vector for none of the words in the trees")
    return vectors


def _binary(tree: Tree | str) -> Tree:
    """Check that a tree is binary, and give each bare word a node of its own."""
    if isinstance(tree, str):
        return Tree("", [tree])
    if len(tree) == 1 and isinstance(tree[0], str):
        return tree
    if len(tree) != 2:
        raise ValueError(
            f"the tree must be binary, with one word or two parts in each pair of brackets, "
            f"but the one around {' '.join(tree.leaves())!r} has {len(tree)}"
        )
    return Tree(tree.label(), [_binary(child) for child in tree])


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after the name of its place."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    yield f"{path}, line {number}", line.strip(" \t\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
