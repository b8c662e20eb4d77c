"""Part a structure into a pattern without sizes or numbers, and the details that it leaves out."""

from collections.abc import Iterable
from enum import Enum
from typing import TypeGuard

from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Leaf, Static, Structure, map_structure


class Erased(Enum):
    """In a pattern, a number that may differ between the calls of a step."""

    INT, FLOAT = int, float


ANY_INT, ANY_FLOAT = Static(Erased.INT), Static(Erased.FLOAT)
Details = tuple[RowType | float, ...]
"""What a pattern leaves out of one call: the types of its tensors, and then its numbers."""


def is_erasable(x: object, floats: bool) -> TypeGuard[float]:
    """Tell whether calls may differ in this argument and still share a step."""
    if type(x) is int:
        return -(2**52) < x < 2**52  # it must survive a matrix of floats
    return floats and type(x) is float and abs(x) < 1e300 and repr(x) != "-0.0"


def erase(structure: Structure, floats: bool) -> tuple[Structure, Details]:
    """Part a structure into a pattern, which has no sizes or numbers, and its details."""
    types: list[RowType] = []
    numbers: list[float] = []

    def leaf(x: Leaf) -> Structure:
        if isinstance(x, Slot):
            types.append(x.type)
            return x.type.erased
        if not is_erasable(x.value, floats):
            return x
        numbers.append(x.value)
        return ANY_INT if type(x.value) is int else ANY_FLOAT

    return map_structure(leaf, structure), (*types, *numbers)


def with_details(pattern: Structure, details: Iterable[object]) -> Structure:
    """Undo `erase`. Each detail that is no `RowType` takes the place of a number."""
    types = (x for x in details if type(x) is RowType)
    numbers = (x for x in details if type(x) is not RowType)

    def leaf(x: Leaf) -> Structure:
        if isinstance(x, Slot):
            return Slot(next(types))
        return Static(next(numbers)) if type(x.value) is Erased else x

    return map_structure(leaf, pattern)


def sizes_in(details: Details) -> list[float]:
    """List the size of each axis of each tensor, and then the numbers."""
    sizes: list[float] = []
    for x in details:
        sizes += x.shape if isinstance(x, RowType) else (x,)
    return sizes
