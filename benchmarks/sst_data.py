"""Binary trees with a label at every node: the Stanford Sentiment Treebank's, or random ones."""

import random
import re
from pathlib import Path
from typing import Any, TypeAlias

Tree: TypeAlias = "tuple[int, int] | tuple[int, Tree, Tree]"  # (label, word), (label, left, right)

CLASSES = 5
SST_WORDS = 18_280


def read_trees(path: Path) -> tuple[list[Tree], int]:
    """The trees in a file of lines like `(3 (2 It) (4 works))`, and the number of words."""
    words: dict[str, int] = {}
    stack: list[list[Any]] = [[]]
    # Not \s, because a few of the treebank's words hold a no-break space.
    for token in re.findall(r"[()]|[^() \t\n]+", path.read_text(encoding="utf-8-sig")):
        if token == "(":
            stack.append([])
        elif token == ")":
            label, *children = stack.pop()
            if len(children) == 1:
                children = [words.setdefault(children[0], len(words))]
            stack[-1].append((int(label), *children))
        else:
            stack[-1].append(token)
    return stack[0], len(words)


def random_trees(count: int, words: int = SST_WORDS, mean_leaves: float = 19.5) -> list[Tree]:
    """Seeded trees, by default about as large and deep as the treebank's."""
    rng = random.Random(0)

    def grow(leaves: int) -> Tree:
        label = rng.randrange(CLASSES)
        if leaves == 1:
            return label, int(words ** rng.random()) - 1  # Zipf's law: a few words recur often
        left = 1 if rng.random() < 0.45 else rng.randrange(1, leaves)  # English branches right
        return label, grow(left), grow(leaves - left)

    return [grow(max(1, round(rng.gammavariate(4, mean_leaves / 4)))) for _ in range(count)]


def count_leaves(tree: Tree) -> int:
    return 1 if len(tree) == 2 else count_leaves(tree[1]) + count_leaves(tree[2])
