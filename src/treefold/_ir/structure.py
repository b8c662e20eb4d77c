"""The structure of a call's arguments or results: all about them but the stacked numbers.

It is a tree of `Container`s. A leaf is a `Slot`, which is stacked with those of the other calls in
the step, or a `Static`, which they all share.

>>> row = Slot(RowType((2,), torch.float32))
>>> structure = Container(tuple, (row, Static("sum")))
>>> print(structure)
(float32[2], 'sum')
>>> build(structure, iter([torch.zeros(1, 2)]))
(tensor([[0., 0.]]), 'sum')
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from types import EllipsisType
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from treefold._ir.containers import Shell, join, map_leaves, split_any
from treefold._ir.rows import RowType, Slot
from treefold._ragged.ragged import Ragged, offsets_of
from treefold._torch.calls import Func
from treefold._torch.internals import version, without_function_modes

T = TypeVar("T")


class Static(Generic[T]):
    """An argument that is not stacked. Calls share a step only if theirs are equal."""

    __slots__ = ("_hash", "key", "value")

    def __init__(self, value: T) -> None:
        self.value, self.key = value, _identity(value)
        self._hash = hash(self.key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Static and self.key == other.key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return sys.modules["treefold"].shared, (self.value,)  # by its public name

    def __repr__(self) -> str:
        return f"shared({self.value!r})"


def _identity(value: object) -> object:
    cls = type(value)
    if isinstance(value, float):
        return cls, repr(value)  # 0.0 equals -0.0, and NaN does not equal itself
    if isinstance(value, tuple):
        return cls, *map(_identity, value)
    if isinstance(value, Tensor):
        with without_function_modes():
            return id(value), version(value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return cls, value


class Container(NamedTuple):
    """A tuple, list, dict or dataclass. The shell `Ragged` holds lists' lengths and members."""

    shell: Shell
    items: tuple["Structure", ...]

    def __str__(self) -> str:
        return f"({', '.join(map(show, self.items))})"


Leaf = Slot | Static[Any]
Structure = Leaf | Container


def structure_of(root: object, leaf: Callable[[Any], Structure]) -> Structure:
    """Return a value's structure. A list counts as a container, as it does for torch."""
    if parts := split_any(root):
        return Container(parts[0], tuple(structure_of(x, leaf) for x in parts[1]))
    return leaf(root)


def build(structure: Structure, tensors: Iterator[Any], offsets: Sequence[Tensor] = ()) -> Any:
    """Make the value, with the next tensor in each slot. Given `offsets`, lists are `Ragged`s."""
    if isinstance(structure, Slot):
        listed = offsets and structure.list_index >= 0
        return Ragged(next(tensors), offsets[structure.list_index]) if listed else next(tensors)
    if isinstance(structure, Static):
        return structure.value
    items = [build(x, tensors, offsets) for x in structure.items]
    if structure.shell is Ragged:
        lengths, members = items
        edges = offsets_of(lengths.values)
        return map_leaves(lambda x: Ragged(Ragged(x.values, edges), lengths.offsets), members)
    return tuple(items) if structure.shell is tuple else join(structure.shell, items)


def call_with(
    function: Func, arguments: Structure, tensors: Iterable[Tensor], offsets: Sequence[Tensor] = ()
) -> Any:
    """Call a function with arguments that `build` makes from the structure of `(kwargs, *args)`."""
    remaining, (keywords, *others) = iter(tensors), arguments.items  # type: ignore[union-attr]
    kwargs = build(keywords, remaining, offsets) if keywords.items else {}  # type: ignore[union-attr]
    return function(*[build(x, remaining, offsets) for x in others], **kwargs)


def map_structure(function: Callable[[Leaf], Structure], structure: Structure) -> Structure:
    """Replace each `Slot` and `Static` by what the function returns for it."""
    if isinstance(structure, Container):
        items = tuple([map_structure(function, x) for x in structure.items])
        return Container(structure.shell, items)
    return function(structure)


def map_statics(function: Callable[[Any], object], structure: Structure) -> Structure:
    """Replace the value of each `Static`."""
    return map_structure(lambda x: Static(function(x.value)) if type(x) is Static else x, structure)


def with_types(structure: Structure, types: Iterator[RowType]) -> Structure:
    """Return the structure with the next of these types in each slot."""
    return map_structure(
        lambda x: Slot(next(types), x.list_index) if type(x) is Slot else x, structure
    )


def on_devices(structure: Structure, devices: Iterable[torch.device | None]) -> Structure:
    """Return the structure with each slot's type on the next of these devices."""
    return with_types(structure, map(RowType.on, [x.type for x in slots(structure)], devices))


def items_of(structure: Structure) -> tuple[Structure, ...]:
    """Return a container's items. A leaf has none."""
    return structure.items if isinstance(structure, Container) else ()


def parts_of(structure: Structure) -> list[Leaf]:
    """List the leaves of a structure, in order."""
    if isinstance(structure, Container):
        return [x for item in structure.items for x in parts_of(item)]
    return [structure]


def slots(structure: Structure) -> tuple[Slot, ...]:
    return tuple([x for x in parts_of(structure) if isinstance(x, Slot)])


def statics(structure: Structure) -> list[Any]:
    return [x.value for x in parts_of(structure) if isinstance(x, Static)]


NO_KEYWORDS = Container(dict, ())


def is_single(structure: Structure) -> bool:
    """Tell whether a structure is one value for each call, and no list or container."""
    return type(structure) is Slot and structure.list_index < 0


def is_plain(value: object) -> bool:
    """Tell whether a value never changes, and holds no tensor."""
    return isinstance(value, _PLAIN)


class Plain:
    """A base for treefold's own values that never change."""


_PLAIN = Plain | str | bytes | int | float | complex | EllipsisType | Enum | torch.Size | None
_PLAIN |= torch.dtype | torch.device | torch.memory_format | torch.layout


def show(structure: Structure) -> str:
    return repr(structure.value) if isinstance(structure, Static) else str(structure)
