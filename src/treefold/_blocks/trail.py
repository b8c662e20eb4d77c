"""Say where in an example, and where in the model, an error arose.

Each block that an exception passes adds to its trail, so an example that is fine pays nothing.
"""

import json
from typing import Any

from treefold._blocks.inference import IOBase

_MAX_SHOWN = 16


class _Trail:
    def __init__(self, culprit: IOBase) -> None:
        self.culprit = culprit
        self.path: list[str] = []
        self.blocks: list[str] = []


def _trail(error: Exception, culprit: IOBase) -> _Trail:
    trail: _Trail = vars(error).get("_trail") or vars(error).setdefault("_trail", _Trail(culprit))
    return trail


def subscript(key: Any) -> str:
    return f"[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key):.40}]"


def blame(error: Exception, culprit: IOBase, through: str = "", path: str = "") -> None:
    """Note that the error came out of a block that was reached in this way."""
    trail = _trail(error, culprit)
    trail.path += [path] * bool(path)
    trail.blocks += [through] * bool(through)


def add_notes(error: Exception, root: IOBase) -> None:
    """Turn the trail into notes, which come before any advice."""
    trail = _trail(error, root)
    del vars(error)["_trail"]
    culprit = trail.culprit
    named = [root.name] if root.name and root is not culprit else []
    blocks = [*named, *_shortened(trail.blocks), culprit._title()]
    error.__notes__ = [
        f"  path:      example{''.join(_shortened(trail.path))}",
        f"  block:     {' > '.join(blocks)}, made at {culprit._made_at}",
        *getattr(error, "__notes__", ()),
    ]


def _shortened(inside_out: list[str]) -> list[str]:
    parts = inside_out[::-1]
    if (hidden := len(parts) - _MAX_SHOWN) > 1:
        parts[_MAX_SHOWN // 2 : -_MAX_SHOWN // 2] = [f"(...{hidden:,} more...)"]
    return parts
