"""The functions of Python's standard library, as trees with any number of children."""

import ast
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

SMALLEST, LARGEST = 20, 200  # nodes in a function


class Node(NamedTuple):
    word: int
    children: list["Node"]


def library_files() -> list[Path]:
    """The top-level modules, which unlike the packages do not hold tests or third-party code."""
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def read_functions(files: Iterable[Path]) -> tuple[list[Node], int]:
    """The functions of a middling size, and the number of words: identifiers and node types."""
    words: dict[str, int] = {}

    def convert(node: ast.AST) -> Node:
        word = node.id if isinstance(node, ast.Name) else type(node).__name__
        # Load and Store are flags rather than syntax, and would double the leaves.
        children = (x for x in ast.iter_child_nodes(node) if not isinstance(x, ast.expr_context))
        return Node(words.setdefault(word, len(words)), [*map(convert, children)])

    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    trees = [convert(node) for node in nodes if isinstance(node, ast.FunctionDef)]
    return [tree for tree in trees if SMALLEST <= count_nodes(tree) <= LARGEST], len(words)


def preorder(tree: Node) -> Iterator[Node]:
    yield tree
    for child in tree.children:
        yield from preorder(child)


def count_nodes(tree: Node) -> int:
    return 1 + sum(map(count_nodes, tree.children))
