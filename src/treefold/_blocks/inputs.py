"""Blocks that take Python objects."""

import operator
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from treefold._blocks.block import Block
from treefold._blocks.compilable import Builder, Closure
from treefold._blocks.functions import BatchFunction
from treefold._blocks.run import Run, row_type
from treefold._blocks.types import PY, TensorType

_INDEX = TensorType((), "int64")


class Tensor(Block):
    """Turns numbers, nested lists or an array into a tensor, converted as `np.asarray` would.

    Args:
        shape: The shape for one example.
        dtype: The tensor's dtype.

    Raises:
        TypeError: When run, the input has another shape, or is or holds None.

    Examples:
        >>> td.Tensor([2, 2], "int32").eval([[1, 2], [3, 4]], tolist=True)
        [[1, 2], [3, 4]]
    """

    def __init__(self, shape: Any, dtype: Any = "float32", name: str | None = None) -> None:
        self._type = TensorType(shape, dtype)
        super().__init__((), PY, self._type, name)

    def _compile(self, program: Builder) -> Closure:
        type, dtype = row_type(self._type), self._type.dtype
        is_float, limits = "float" in dtype, np.iinfo(dtype if "int" in dtype else "uint8")
        plain = None if type.shape or dtype == "bool" else float if is_float else int
        lowest, highest = (-np.inf, np.inf) if is_float else (limits.min, limits.max)

        def tensor(run: Run, x: Any) -> Any:
            if x.__class__ is plain and lowest <= x <= highest:
                return run.constant(type, x)
            if isinstance(x, torch.Tensor) and x.shape == type.shape:
                return run.take(self._type, x, cast=True)
            return run.constant(type, self._array(x, "float64" if is_float else dtype))

        return tensor

    def _array(self, x: Any, dtype: str) -> np.ndarray[Any, Any]:
        keeps = isinstance(x, np.ndarray) and x.dtype == self._type.dtype
        array = np.array(x.numpy(force=True) if torch.is_tensor(x) else x, None if keeps else dtype)
        # NumPy reads None as NaN, or as False.
        suspect = not keeps and (dtype == "bool" or (dtype == "float64" and np.isnan(array).any()))
        if suspect and any(item is None for item in np.array(x, object).flat):
            error = TypeError(f"{self._title()} expected numbers but got None")
            error.add_note("If the value may be missing, use Optional.")
            raise error
        if array.shape != self._type.shape:
            wanted, found = map(_amount, (self._type.shape, array.shape))
            found = found.removesuffix(" numbers") if array.ndim == self._type.ndim else found
            error = TypeError(f"{self._title()} expected {wanted} but got {found}: {x!r:.80}")
            if array.ndim == 1:
                error.add_note("If the length is meant to vary, use Map(Scalar()).")
            raise error
        return array

    def _title(self) -> str:
        return self.name or f"Tensor({list(self._type.shape)})"

    def _details(self) -> dict[str, Any]:
        return {"dtype": self._type.dtype, "shape": self._type.shape}


def _amount(shape: tuple[int, ...]) -> str:
    return f"shape {list(shape)}" if shape[1:] else f"{shape[0]} numbers" if shape else "one number"


class Scalar(Tensor):
    """Turns a Python number into a scalar tensor, as `Tensor([])` does.

    Args:
        dtype: The tensor's dtype.

    Examples:
        >>> td.Scalar().eval(3)
        array(3., dtype=float32)
    """

    def __init__(self, dtype: Any = "float32", name: str | None = None) -> None:
        super().__init__((), dtype, name)

    def _title(self) -> str:
        return self.name or "Scalar()"

    def _details(self) -> dict[str, Any]:
        return {"dtype": self._type.dtype}


class Vector(Tensor):
    """Turns a list of numbers into a vector, as `Tensor([size])` does.

    Args:
        size: The length of every input. For lengths that vary, use `Map(Scalar())`.
        dtype: The tensor's dtype.

    Examples:
        >>> td.Vector(2).eval([1, 2])
        array([1., 2.], dtype=float32)
    """

    def __init__(self, size: int, dtype: Any = "float32", name: str | None = None) -> None:
        super().__init__((size,), dtype, name)

    def _title(self) -> str:
        return self.name or f"Vector({self._type.size})"

    def _details(self) -> dict[str, Any]:
        return {"dtype": self._type.dtype, "size": self._type.size}


class InputTransform(Block):
    """Applies a Python function. It takes and gives a Python object.

    Args:
        py_fn: A function of one argument.

    Raises:
        TypeError: `py_fn` is not callable.

    Examples:
        >>> td.InputTransform(str.split).eval("a b")
        ['a', 'b']
    """

    def __init__(self, py_fn: Callable[[Any], Any], name: str | None = None) -> None:
        if not callable(py_fn):
            raise TypeError(f"InputTransform needs a function, not {py_fn!r:.60}")
        self.py_fn = py_fn
        super().__init__((), PY, PY, name)

    def _compile(self, program: Builder) -> Closure:
        function = self.py_fn
        return lambda _, x: function(x)

    def _title(self) -> str:
        return self.name or f"InputTransform({getattr(self.py_fn, '__name__', '...')})"


class _OneHot(Block):
    def __init__(self, size: int, dtype: Any, name: str | None) -> None:
        self._type = TensorType([size], dtype)
        super().__init__((), PY, self._type, name)

    def _index(self, x: Any) -> int:
        """Where the 1 goes. Outside the vector, nowhere."""
        raise NotImplementedError

    def _compile(self, program: Builder) -> Closure:
        batch_function = BatchFunction(
            partial(_one_hot, program, self._type), self._type, is_source=True
        )
        operation = program.operation((_OneHot, self._type), "OneHot", batch_function, _INDEX)
        index = row_type(_INDEX)
        return lambda run, x: run.call(operation, [run.constant(index, self._index(x))])[0]


def _one_hot(program: Builder, result: TensorType, index: torch.Tensor) -> list[torch.Tensor]:
    hot = index[:, None] == torch.arange(result.size, device=index.device)
    return [hot.to(row_type(result, program.floats).dtype)]


class OneHot(_OneHot):
    """Turns a Python integer in a range into a one-hot vector.

    Args:
        start: The first integer. Without `stop`, the end of a range from 0.
        stop: The end of the range, which is not part of it.
        dtype: The vector's dtype.

    Raises:
        IndexError: The range is empty.
        KeyError: When run, the input is not in the range.

    Examples:
        >>> td.OneHot(3).eval(1, tolist=True)
        [0.0, 1.0, 0.0]
    """

    def __init__(
        self, start: int, stop: int | None = None, dtype: Any = "float32", name: str | None = None
    ) -> None:
        self._range = range(start) if stop is None else range(start, stop)
        if not self._range:
            raise IndexError(f"OneHot needs at least one class, and {self._range} has none")
        super().__init__(len(self._range), dtype, name)

    def _index(self, x: Any) -> int:
        number = operator.index(x) if isinstance(x, np.integer) else x
        if number not in self._range:
            raise KeyError(f"{x!r:.60} is not in {self._range}")
        return self._range.index(number)


class OneHotFromList(_OneHot):
    """Turns one of some listed Python values into a one-hot vector.

    Args:
        elements: The values, which must be hashable, in the order of their positions.
        dtype: The vector's dtype.
        strict: If false, any other value gives zeros.

    Raises:
        AssertionError: An element is repeated.
        KeyError: When run with `strict`, the input is not listed.

    Examples:
        >>> td.OneHotFromList(["+", "-", "*"]).eval("*", tolist=True)
        [0.0, 0.0, 1.0]
    """

    def __init__(
        self,
        elements: Iterable[Hashable],
        dtype: Any = "float32",
        strict: bool = True,
        name: str | None = None,
    ) -> None:
        elements = list(elements)
        self._places, self._strict = {x: i for i, x in enumerate(elements)}, strict
        if len(self._places) < len(elements):
            raise AssertionError(f"OneHotFromList has repeated elements: {elements!r:.80}")
        super().__init__(len(elements), dtype, name)

    def _index(self, x: Any) -> int:
        return self._places[x] if self._strict else self._places.get(x, -1)
