"""The types of what blocks take and give. Shapes never include the batch axis."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from numbers import Integral
from typing import Any, overload

import numpy as np
import torch

import treefold.graph as tf


class ResultType:
    """The base of all types. Two are equal exactly when they print alike.

    Examples:
        >>> pair = td.convert_to_type((2, (3, "int32")))
        >>> pair.size, pair.flatten(("a", ("b", "c")))
        (6, ['a', 'b', 'c'])
    """

    @property
    def size(self) -> int | None:
        """The number of scalars in a value, if that is fixed and it holds nothing else."""
        return None

    def terminal_types(self) -> Iterator["ResultType"]:
        """The tensor and Python types inside, depth first."""
        yield self

    def for_each_terminal(self, fn: Callable[["ResultType", Any], Any], value: Any) -> None:
        """Call `fn(type, terminal)` for each tensor and Python object in a value."""
        self._map(fn, value)

    def flatten(self, value: Any) -> list[Any]:
        """List the tensors and Python objects in a value of this type, depth first."""
        found: list[Any] = []
        self._map(lambda _, terminal: found.append(terminal), value)
        return found

    def unflatten(self, iterator: Iterable[Any], shaped_like: Any) -> Any:
        """The opposite of `flatten`. `shaped_like` gives the lengths of sequences."""
        terminals = iter(iterator)
        return self._map(lambda *_: next(terminals), shaped_like)

    def _map(self, fn: Callable[[Any, Any], Any], value: Any) -> Any:
        return fn(self, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ResultType) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class TensorType(ResultType):
    """The type of a tensor with a fixed shape and dtype.

    After `model.double()`, float32 means float64.

    Args:
        shape: A list or tuple of sizes, without the batch axis.
        dtype: float32, float64, uint8, int32, int64 or bool: a name, or torch's or the graph's.

    Raises:
        TypeError: The shape or the dtype is not one of these.

    Examples:
        >>> td.TensorType([4, 2], torch.int64)
        TensorType((4, 2), 'int64')
    """

    def __init__(self, shape: Any, dtype: Any = "float32") -> None:
        if not isinstance(shape, list | tuple) or not all(map(_is_size, shape)):
            raise TypeError(f"a shape is a list or tuple of integers >= 0, not {shape!r:.60}")
        self.shape: tuple[int, ...] = tuple(map(int, shape))
        self.dtype = str(tf.as_dtype(dtype)._torch).removeprefix("torch.")  # refuses strings

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.zeros(self.shape, dtype or self.dtype)

    def __repr__(self) -> str:
        return f"TensorType({self.shape}, {self.dtype!r})"


def _is_size(x: Any) -> bool:
    return isinstance(x, Integral | tf.Dimension) and bool(x >= 0)  # type: ignore[operator]


class VoidType(ResultType):
    """The type of nothing. Its one value is None.

    Examples:
        >>> td.Zeros(3).input_type
        VoidType()
    """

    def terminal_types(self) -> Iterator[ResultType]:
        yield from ()

    def _map(self, fn: Callable[[Any, Any], Any], value: Any) -> None:
        return None


class PyObjectType(ResultType):
    """The type of any Python value, such as an example.

    Examples:
        >>> td.Scalar().input_type
        PyObjectType()
    """


PY, VOID = PyObjectType(), VoidType()


def _require_type(x: Any) -> ResultType:
    if not isinstance(x, ResultType):
        raise TypeError(f"{x!r:.60} is not a type; convert_to_type expands shorthands")
    return x


class TupleType(ResultType):
    """The type of a tuple, with a type for each item. It can be indexed and iterated.

    Args:
        *types: The types of the items, or one iterable of them.

    Raises:
        TypeError: An item is not a type. Shorthands need `convert_to_type`.

    Examples:
        >>> td.TupleType(td.TensorType([2]), td.PyObjectType())[0]
        TensorType((2,), 'float32')
    """

    def __init__(self, *types: Any) -> None:
        listed = len(types) == 1 and not isinstance(types[0], ResultType)
        self._items = tuple(map(_require_type, types[0] if listed else types))

    @property
    def size(self) -> int | None:
        sizes: list[Any] = [item.size for item in self]
        return None if None in sizes else sum(sizes)

    def terminal_types(self) -> Iterator[ResultType]:
        return (terminal for item in self for terminal in item.terminal_types())

    def _map(self, fn: Callable[[Any, Any], Any], value: Any) -> tuple[Any, ...]:
        values = [None] * len(self) if value is None else value
        return tuple([item._map(fn, x) for item, x in zip(self._items, values, strict=True)])

    def __len__(self) -> int:
        return len(self._items)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[ResultType]:
        return iter(self._items)

    @overload
    def __getitem__(self, key: int) -> ResultType: ...
    @overload
    def __getitem__(self, key: slice) -> "TupleType": ...
    def __getitem__(self, key: int | slice) -> ResultType:
        return TupleType(self._items[key]) if isinstance(key, slice) else self._items[key]

    def __repr__(self) -> str:
        return f"TupleType({', '.join(map(repr, self))})"


class SequenceType(ResultType):
    """The type of a sequence of any length, whose elements have one type.

    Args:
        elem_type: That type, which becomes `element_type`.

    Raises:
        TypeError: It is not a type. Shorthands need `convert_to_type`.

    Examples:
        >>> td.Map(td.Scalar()).output_type
        SequenceType(TensorType((), 'float32'))
    """

    def __init__(self, elem_type: ResultType) -> None:
        self.element_type = _require_type(elem_type)

    def terminal_types(self) -> Iterator[ResultType]:
        return self.element_type.terminal_types()

    def _map(self, fn: Callable[[Any, Any], Any], value: Any) -> Any:
        return [self.element_type._map(fn, x) for x in value]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.element_type})"


class Endless(repeat):  # type: ignore[type-arg]
    """The value of a broadcast sequence. A user's own `repeat` may have an end."""


class BroadcastSequenceType(SequenceType):
    """The type of one value that is repeated without end.

    Args:
        elem_type: The type of that value.

    Examples:
        >>> (td.Scalar() >> td.Broadcast()).output_type
        BroadcastSequenceType(TensorType((), 'float32'))
    """

    def _map(self, fn: Callable[[Any, Any], Any], value: Any) -> Any:
        return Endless(self.element_type._map(fn, next(iter(value))))


def convert_to_type(type_like: Any) -> ResultType:
    """Expand a shorthand for a type.

    A size is a float32 vector, and a dtype is a scalar. A list of sizes is a shape, and may end in
    a dtype. A tuple is a `TupleType` of its items.

    Args:
        type_like: A type, a shorthand, a `torch.Size` or a fully known `tf.TensorShape`.

    Returns:
        The type.

    Raises:
        TypeError: It is none of these.

    Examples:
        >>> td.convert_to_type((3, [2, "int32"]))
        TupleType(TensorType((3,), 'float32'), TensorType((2,), 'int32'))
    """
    match type_like:
        case ResultType():
            return type_like
        case tf.TensorShape() if type_like.is_fully_defined():
            return TensorType(type_like.as_list())
        case torch.Size():
            return TensorType(type_like)
        case tuple():
            return TupleType(map(convert_to_type, type_like))
        case Integral() | tf.Dimension():
            return TensorType([type_like])
        case [*shape, str() | tf.DType() | torch.dtype() as dtype]:
            return TensorType(shape, dtype)
        case list():
            return TensorType(type_like)
        case str() | tf.DType() | torch.dtype():
            return TensorType((), type_like)
    raise TypeError(f"{type_like!r:.60} is neither a type nor a shorthand for one")


def canonicalize_type(type_like: Any) -> ResultType:
    """Give a type the form in which blocks keep it.

    Args:
        type_like: Anything that `convert_to_type` takes.

    Returns:
        The type, with each tuple or sequence of only Python objects as one `PyObjectType`.

    Examples:
        >>> td.canonicalize_type((td.PyObjectType(), td.SequenceType(td.PyObjectType())))
        PyObjectType()
    """
    found = convert_to_type(type_like)
    if isinstance(found, TupleType):
        items = list(map(canonicalize_type, found))
        return PY if set(items) == {PY} else TupleType(items)
    if isinstance(found, SequenceType):
        element = canonicalize_type(found.element_type)
        return PY if element == PY else type(found)(element)
    return found


def parts_of(whole: ResultType) -> Iterator[ResultType]:
    """A type and all types inside it."""
    yield whole
    inner = [whole.element_type] if isinstance(whole, SequenceType) else []
    for item in whole if isinstance(whole, TupleType) else inner:
        yield from parts_of(item)


def is_finite(found: ResultType) -> bool:
    return type(found) is SequenceType


def holds_only_tensors(found: ResultType) -> bool:
    """Whether it is a tensor, or nested tuples of at least one."""
    kinds = set(map(type, parts_of(found)))
    return TensorType in kinds and kinds <= {TensorType, TupleType}
