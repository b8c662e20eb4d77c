"""Find which variables are *live* at each point of a lowered function: may yet be read.

A region gives only those, and an example that leaves a loop lets go of all others.
"""

import ast
from collections.abc import Iterator

from treefold._lockstep.syntax import Block, Define, If, Jump, Repeat, Statement, With

Names = frozenset[str]


def note_live(
    block: Block, live: Names, kept: Names, jumps: dict[type, Names] | None = None
) -> Names:
    """Tell each node what is live after it, and return what is live before the block.

    `live` is what is live after the block, and `jumps` has that for a `break` and a `continue`.
    Variables that are `kept` are always live, since a closure may read them at any time.
    """
    for node in reversed(block):
        match node:
            case Statement():
                node.live = live
                live = live.difference(node.stores).union(node.loads, kept)
            case Define():
                live = live - {node.name} | kept
            case If(test, body, orelse):
                live = note_live(body, live, kept, jumps) | note_live(orelse, live, kept, jumps)
                live |= {test}
            case With(manager, body):
                live = note_live(body, live, kept, jumps) | {manager}
            case Jump(kind, result):
                live = (jumps or {}).get(kind, kept | {result})
            case Repeat():
                live = _before_loop(node, live, kept, jumps)
    return live


def note_steady(block: Block) -> None:
    """Tell each statement in a loop which variables stay as they are while that runs."""
    written = {x.written for x in _statements(block)}
    for node in block:
        if type(node) is Repeat:
            inside = list(_statements([node]))
            changed = written.union(*[x.stores for x in inside])
            for x in inside:
                x.steady = Names(x.loads) - changed
        elif isinstance(node, If | With):
            note_steady([*node.body, *getattr(node, "orelse", ())])


def _statements(block: Block) -> Iterator[Statement]:
    for node in block:
        if type(node) is Statement:
            yield node
        for name in ("head", "body", "orelse"):
            yield from _statements(getattr(node, name, []))


def _before_loop(loop: Repeat, after: Names, kept: Names, jumps: dict[type, Names] | None) -> Names:
    ended = note_live(loop.orelse, after, kept, jumps)
    own = {loop.iterators} if loop.items else {loop.variable}
    loop.live, start, before = ended | after, Names(), None
    while start != before:
        before = start
        body = note_live(loop.body, start, kept, {ast.Break: after, ast.Continue: start})
        start = note_live(loop.head, (body - {loop.variable}).union(ended, own), kept)
    loop.live_at_start = start
    return start | {loop.items} if loop.items else start
