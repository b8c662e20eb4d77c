"""Take apart arguments that have a known outline, with code that is written for just that outline.

It is several times as fast as the general walk, to which any difference leads back. For a list of
one tensor it is about this:

    def match(p0, shared):
        if type(p0) is not list or len(p0) != 1: return None
        x0, = p0
        if not isinstance(x0, Tensor): return None
        ...
        return [p0], [x0], []
"""

import weakref
from collections.abc import Callable, Container
from itertools import count
from typing import Any

from torch import Tensor

from treefold._ir.outline import CONSTANT, LEAF, PART, ClassLayout, Outline, Reference, layout_of
from treefold._ir.structure import Static
from treefold._torch.calls import Args

Matched = tuple[list[object], list[object], list[object]]
"""The objects that were taken apart, their leaves, and the sealed ones."""
Matcher = Callable[[Args, Container[int]], Matched | None]
"""Takes the items of an outline's root, and the ids of the objects that must not be taken apart."""


def matcher(outline: Outline, leaves: Args) -> Matcher:
    """Compile the matcher for an outline. The leaves of one call show what the others' must be."""
    names: dict[str, Any] = {"Tensor": Tensor, "Static": Static, "get": object.__getattribute__}
    lines, seen, numbers = list[str](), {(PART, 0): "p0"}, count()
    distinct: list[str] = []

    def constant(x: object) -> str:
        names[name := f"k{len(names)}"] = x
        return name

    def require(condition: str) -> None:
        lines.append(f"if not ({condition}): return None")

    def unpack(source: str, references: tuple[Reference, ...]) -> None:
        own = [f"x{next(numbers)}" for _ in references]
        lines.append(f"[{', '.join(own)}] = {source}")
        for x, reference in zip(own, references, strict=True):
            check(x, reference)

    def check(x: str, reference: Reference) -> None:
        how, which = reference
        if how == CONSTANT:
            same = f"{x} is {constant(which.value)}"
            return require(f"{same} or Static({x}) == {constant(which)}")
        if reference in seen:
            return require(f"{x} is {seen[reference]}")
        seen[reference] = x
        if how == PART:
            return check_part(x, which)
        leaf = leaves[which] if how == LEAF else None
        cls = type(leaf) if how == LEAF else outline.sealed[which][0]
        if issubclass(cls, Tensor):
            require(f"issubclass(type({x}), Tensor)")
        elif isinstance(leaf, Static):
            require(f"{x} is {constant(leaf.value)}")
        else:
            require(f"type({x}) is {constant(cls)} and id({x}) not in shared")
        return distinct.extend([x] * (cls not in (int, float, str)))

    def check_part(x: str, place: int) -> None:
        cls, items, attribute_names, attributes = outline.parts[place]  # type: ignore[misc]
        layout: ClassLayout = layout_of(cls)  # type: ignore[assignment]
        require(f"type({x}) is {constant(cls)}")
        distinct.append(x)
        if cls is not tuple:
            require(f"id({x}) not in shared")
        if cls is weakref.ref:
            require(f"{x}.__callback__ is None")
        if cls in (tuple, list):
            require(f"len({x}) == {len(items)}")
            return unpack(x, items)
        if layout.base is object and layout.has_dictionary and not layout.slots:
            lines.append(f"own = get({x}, '__dict__')")
        else:
            lines.append(f"items, own = {constant(layout.contents)}({x})")
            require(f"len(items) == {len(items)}")
        if layout.has_dictionary:
            distinct.append(f"get({x}, '__dict__')")
        require(f"tuple(own) == {constant(attribute_names)}")
        return unpack("*items, *own.values()," if items else "own.values()", items + attributes)

    root = outline.parts[0]
    assert root is not None
    require(f"len(p0) == {len(root.items)}")
    unpack("p0", root.items)
    require(f"len({{{', '.join(f'id({x})' for x in distinct)}}}) == {len(distinct)}")
    found: list[list[str]] = [[], [], [], []]
    for (how, which), x in sorted(seen.items()):
        is_static = how == LEAF and type(leaves[which]) is Static
        found[how].append(constant(leaves[which]) if is_static else x)
    objects, own_leaves, _, sealed = (f"[{', '.join(x)}]" for x in found)
    body = "\n ".join([*lines, f"return {objects}, {own_leaves}, {sealed}"])
    exec(f"def match(p0, shared):\n {body}", names)
    return names.pop("match")  # type: ignore[no-any-return]
