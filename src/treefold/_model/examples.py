"""Turn the arguments of a model's call into those of each example."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from treefold._ir.values import materialise
from treefold._model.collation import Schedule
from treefold._model.sources import Source
from treefold._weave.weave import Weave

Examples = list[tuple[Any, ...]]
Result = TypeVar("Result")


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
    return Each(_column(items, "the argument of td.each"))


def batch_of(
    args: Sequence[object], kwargs: dict[str, object]
) -> tuple[Examples, dict[str, object]]:
    """Split a model's arguments into each example's positional ones, and the keywords."""
    if args and isinstance(schedule := args[0], Schedule):
        if len(args) > 1 or kwargs:
            raise TypeError(
                "a schedule holds all its arguments already; give them to model.collate"
            )
        if not any(type(x) is Each for x in schedule._kwargs.values()):
            return schedule._examples(), schedule._kwargs
        args, kwargs = [[item for (item,) in schedule._examples()]], schedule._kwargs
    columns = [_column(arg, f"argument {position}") for position, arg in enumerate(args)]
    counts = [*map(len, columns), *(len(x.items) for x in kwargs.values() if type(x) is Each)]
    if not counts:
        raise TypeError(
            "the model needs a batch: a positional argument with one item per example, or a "
            "keyword with td.each"
        )
    if len(set(counts)) > 1:
        raise ValueError(f"the arguments have different numbers of examples: {counts}")
    return list(zip(*columns, strict=True)) if columns else [()] * counts[0], kwargs


def _column(items: Any, name: str) -> list[object]:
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
    function: Callable[..., Result], examples: Examples, kwargs: dict[str, object]
) -> Callable[[int], Result]:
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
    return any(example and isinstance(example[0], Weave) for example in examples)
