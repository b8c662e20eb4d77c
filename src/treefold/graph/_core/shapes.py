"""Static shapes as users see them."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

import numpy as np

from treefold.graph._core.dims import Dims, Size, compatible, from_sizes, is_known, product, show


def _arithmetic(combine: Callable[[int, int], int]) -> Callable[[Any, Any], "Dimension"]:
    def method(self: "Dimension", other: Any) -> Any:
        if not _is_size(other):
            return NotImplemented
        m, n = self.value, Dimension(other).value
        return Dimension(None if m is None or n is None else combine(m, n))

    return method


def _comparison(compare: Callable[[int, int], bool]) -> Callable[[Any, Any], Any]:
    def method(self: "Dimension", other: Any) -> Any:
        if not _is_size(other):
            return NotImplemented
        m, n = self.value, getattr(other, "value", other)
        return None if m is None or n is None else bool(compare(m, n))

    return method


def _is_size(x: Any) -> bool:
    return x is None or hasattr(x, "__index__") or _is_whole_float(x)


def _is_whole_float(x: object) -> bool:
    return isinstance(x, float | np.floating) and float(x).is_integer()


class Dimension:
    """A size that may be unknown. Comparing an unknown one gives None.

    Args:
        value: The size, which may be a whole float, or None if it is unknown. The attribute `value`
            holds it.

    Examples:
        >>> tf.Dimension(3) * 2, tf.Dimension(None) * 2
        (Dimension(6), Dimension(None))
    """

    def __init__(self, value: Any) -> None:
        value = value.value if isinstance(value, Dimension) else value
        value = int(value) if _is_whole_float(value) else value
        self.value: Size = None if value is None else operator.index(value)
        from_sizes([self.value])

    def __index__(self) -> int:
        if self.value is None:
            raise TypeError("this dimension is unknown until the run; tf.shape gives it then")
        return self.value

    def __bool__(self) -> bool:
        return bool(self.value)

    def __hash__(self) -> int:
        return hash(self.value)

    def __str__(self) -> str:
        return "?" if self.value is None else str(self.value)

    def __repr__(self) -> str:
        return f"Dimension({self.value})"

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(lambda m, n: n - m)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(lambda m, n: n // m)
    __mod__ = _arithmetic(operator.mod)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


class TensorShape:
    """What is known of a shape at build: the rank or any size may be missing.

    Args:
        dims: The sizes, with None for unknown ones, or None for an unknown rank.

    Examples:
        >>> shape = tf.TensorShape([None, 3, 4])
        >>> print(shape, shape[1:].num_elements())
        (?, 3, 4) 12
    """

    def __init__(self, dims: Any) -> None:
        self._dims = as_dims(dims)

    @property
    def ndims(self) -> Size:
        """The rank, or None if it is unknown."""
        return None if self._dims is None else len(self._dims)

    def as_list(self) -> list[Any]:
        """The sizes, with None for unknown ones. An unknown rank raises `ValueError`."""
        if self._dims is None:
            raise ValueError("this shape's rank is unknown until the run")
        return list(self._dims)

    def is_fully_defined(self) -> bool:
        """Whether the rank and all sizes are known."""
        return is_known(self._dims)

    def num_elements(self) -> Size:
        """The product of the sizes, or None if it is unknown."""
        return product(self._dims)

    def is_compatible_with(self, other: Any) -> bool:
        """Whether one tensor could have both this shape and `other`."""
        return compatible(self._dims, as_dims(other))

    def __bool__(self) -> bool:
        return self._dims is not None

    def __len__(self) -> int:
        return len(self.as_list())

    def __iter__(self) -> Iterator[Dimension]:
        return map(Dimension, self.as_list())

    @overload
    def __getitem__(self, key: int) -> Dimension: ...
    @overload
    def __getitem__(self, key: slice) -> "TensorShape": ...
    def __getitem__(self, key: int | slice) -> "Dimension | TensorShape":
        found = None if self._dims is None else self._dims[key]
        return TensorShape(found) if isinstance(key, slice) else Dimension(found)

    def __eq__(self, other: object) -> bool:
        try:
            return self._dims == as_dims(other)
        except (TypeError, ValueError):
            return False

    def __str__(self) -> str:
        return show(self._dims)

    def __repr__(self) -> str:
        return f"TensorShape({None if self._dims is None else self.as_list()})"


def as_dims(shape: Any) -> Dims:
    if shape is None or isinstance(shape, TensorShape):
        return None if shape is None else shape._dims
    sizes = shape if isinstance(shape, Iterable) else [shape]
    return tuple(Dimension(size).value for size in sizes)
