"""Tell from a lowered loop's code whether its turns may be independent of one another.

They may be if no turn reads what an earlier one assigns, and all that they hand on is what they
append to a list or add to a total. What a callee or an alias does shows only as they run.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from treefold._lockstep.expressions import free_names
from treefold._lockstep.syntax import Block, Define, If, Jump, Repeat, Statement, With


class Roles(NamedTuple):
    """What the turns of a loop do with the variables from before it."""

    given: list[str]
    """Those that they only read."""
    lists: list[str]
    """Those that they only append to."""
    totals: dict[str, bool]
    """Those that they only add to, each with whether they do that in place."""


def roles_of(loop: Repeat) -> Roles | None:
    """Return the roles of a `for`'s variables, or None if one turn plainly depends on another."""
    read, changed, lists, totals = set[str](), set[str](), set[str](), set[tuple[str, bool]]()
    for node, around in _nodes(loop.body, frozenset()):
        match node:
            case Statement(appends=(name, _)):
                lists.add(name)
                read |= set(node.loads) - {name}
            case Statement() if With not in around and (name := _added_to(node)):
                totals.add((name, bool(node.written)))
                read |= set(node.loads) - {name}
            case Statement():
                read.update(node.loads)
                changed.update(node.stores, [node.written], node.loads[:1] * node.changes)
            case If(name) | With(name) | Repeat(str(name)):
                read.add(name)
            case Jump(ast.Return) | Define():
                return None
            case Jump(ast.Break) if Repeat not in around:
                return None
    outer, added = loop.live_at_start, [name for name, _ in totals if name in loop.live_at_start]
    handed_on = [*lists & outer, *added]
    if changed & outer or read.intersection(handed_on) or len(set(handed_on)) < len(handed_on):
        return None
    return Roles(
        sorted(read & outer),
        sorted(lists & outer),
        dict(sorted(x for x in totals if x[0] in outer)),
    )


def _nodes(block: Block, around: frozenset[type]) -> Iterator[tuple[object, frozenset[type]]]:
    """Yield all the nodes in a block, each with the classes of those whose body it is in."""
    for node in block:
        yield node, around
        for name in ("head", "body"):
            yield from _nodes(getattr(node, name, []), around | {type(node)})
        yield from _nodes(getattr(node, "orelse", []), around)


def _added_to(statement: Statement) -> str:
    """Return `x` if a statement is like `x += y` or `x = x + y - z`, and uses it no further."""
    match statement.node:
        case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub(), term):
            return "" if name in free_names(term) else name
        case ast.Assign([ast.Name(name)], ast.BinOp() as rest):
            first: ast.expr = rest
            while isinstance(first, ast.BinOp) and isinstance(first.op, ast.Add | ast.Sub):
                if name in free_names(first.right):
                    return ""
                first = first.left
            return name if isinstance(first, ast.Name) and first.id == name else ""
    return ""
