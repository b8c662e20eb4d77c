"""Turn the arguments of a model's call into those of each example."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

from torch import Tensor

from treefold._ir.values import materialise
from treefold._state.places import Numbers
from treefold._state.snapshot import Change, Snapshot
from treefold._state.usage import Purpose
from treefold._torch.internals import without_function_modes
from treefold._weave.weave import Weave

Examples = list[tuple[object, ...]]
Item = TypeVar("Item")


class Each:
    """What `each` returns."""

    def __init__(self, items: list[object]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[object]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __reduce__(self) -> tuple[object, ...]:
        return each, (self.items,)


def each(items: Iterable[object]) -> Each:
    """Mark a keyword argument of a model as having a value for each example.

    As a positional one it is just the examples, in a form that DDP and Lightning leave alone.

    Args:
        items: One value for each example.

    Returns:
        A marker, to pass in their place.

    Raises:
        TypeError: If `items` is a string or a mapping, or cannot be iterated.

    Examples:
        >>> power = td.autobatch(lambda x, exponent, offset: x**exponent + offset)
        >>> power([2, 3], exponent=td.each([3, 2]), offset=100)
        tensor([108, 109])
    """
    return Each(column_of(items, "the argument of td.each"))


def column_of(items: Any, name: str) -> list[object]:
    """List an argument's item for each example. Errors call the argument by this name."""
    iterable = hasattr(items, "__iter__") or hasattr(items, "__getitem__")
    if isinstance(items, Mapping | str | bytes) or not iterable:
        raise TypeError(
            f"{name} must hold one item per example, but it is a {type(items).__name__}. "
            "Put one example in a list; pass what all share by keyword."
        )
    if not isinstance(items, Iterator):
        return list(materialise(items))
    Source(items).take(None, column := list[object]())
    return column


def for_example(
    function: Callable[..., object], examples: Examples, kwargs: dict[str, object]
) -> Callable[[int], object]:
    """Return a function that runs the example with a given index."""
    own = {name: x.items for name, x in kwargs.items() if type(x) is Each}
    if not own:
        return lambda i: function(*examples[i], **kwargs)
    return lambda i: function(*examples[i], **kwargs | {name: x[i] for name, x in own.items()})


def arguments_of(examples: Examples, kwargs: dict[str, object], index: int) -> list[object]:
    """Return all arguments of the example with this index, keywords included."""
    keywords = [x.items[index] if type(x) is Each else x for x in kwargs.values()]
    return [*examples[index], *keywords]


def has_weaves(examples: Examples) -> bool:
    return any(issubclass(x, Weave) for x in {type(example[0]) for example in examples if example})


class Source(Generic[Item]):
    """Takes examples from an iterator ahead of their turn, though it may reuse one buffer for all.

    A loop uses each item before it asks for the next, so such an iterator works there. Here an item
    that the iterator has overwritten is copied from what it held, and later ones at once.
    """

    def __init__(self, items: Iterable[Item]) -> None:
        self._items, self._is_stored = iter(items), isinstance(items, Sequence | Tensor)
        self._reuses = False

    def take(self, count: int | None, taken: list[Item]) -> None:
        """Add up to this many items to a list, which keeps them even if the iterator raises."""
        if self._is_stored:
            return taken.extend(islice(self._items, count))
        first, snapshots = len(taken), list[Snapshot]()
        try:
            for item in islice(self._items, count):
                snapshots.append(Snapshot.of(Purpose.ARGUMENTS, [item]))
                taken.append(item)
        finally:
            changes = [snapshot.changes() for snapshot in snapshots]
            self._reuses |= any(changes)
            for place, (snapshot, own) in enumerate(zip(snapshots, changes, strict=True), first):
                if self._reuses:
                    taken[place] = _as_it_was(taken[place], snapshot, own)
        return None


def _as_it_was(item: Item, snapshot: Snapshot, changes: Sequence[Change]) -> Item:
    """Copy an item's data as it was before these changes. Modules and weights are shared."""
    if not snapshot.can_undo(changes) or snapshot.reach.opaque:
        raise RuntimeError(
            "the iterable changes an example after it has given it, and examples are taken ahead. "
            "Let it give a new object each time."
        )
    reach = snapshot.reach
    with without_function_modes():
        tensors = [x.holder for x in reach.places if type(x) is Numbers]
        kept = [*reach.modules, *[x for x in tensors if x.requires_grad]]
    with snapshot.restored():
        return copy.deepcopy(item, {id(x): x for x in kept})
