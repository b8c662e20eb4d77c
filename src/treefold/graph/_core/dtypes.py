"""The element types of graph tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. It equals anything that `as_dtype` maps to it.

    Args:
        name: Such as "float32". Operations need the ready-made ones, which `as_dtype` finds.

    Examples:
        >>> tf.float32.name, tf.float32.is_floating, tf.float32 == np.float32
        ('float32', True, True)
    """

    name: str

    @property
    def as_numpy_dtype(self) -> Any:
        """NumPy's scalar type, such as `np.float32`."""
        return np.object_ if self is string else np.dtype(self.name).type

    @property
    def is_floating(self) -> bool:
        """Whether it is `float32` or `float64`."""
        return "float" in self.name

    @property
    def is_integer(self) -> bool:
        """Whether it is `uint8`, `int32` or `int64`."""
        return "int" in self.name

    @property
    def base_dtype(self) -> "DType":
        """Itself, as there are no reference dtypes."""
        return self

    @property
    def _torch(self) -> torch.dtype:
        if self is string:
            raise TypeError(ONLY_COMPARED)
        dtype: torch.dtype = getattr(torch, self.name)
        return dtype

    def __eq__(self, other: object) -> bool:
        try:
            return self.name == as_dtype(other).name
        except TypeError:
            return False

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    def __repr__(self) -> str:
        return f"tf.{self.name}"


FLOATS = float32, float64 = DType("float32"), DType("float64")
INDICES = int32, int64 = DType("int32"), DType("int64")
uint8, boolean = DType("uint8"), DType("bool")
NUMBERS = (*FLOATS, *INDICES, uint8)
ALL = (*NUMBERS, boolean)
OPAQUE = DType("object")
"""That of Python objects that pass through the graph as they are."""
string = DType("string")
"""Its values are NumPy arrays of `bytes`, which torch cannot hold."""
ONLY_COMPARED = "strings can only be fed, fetched and compared. Turn text into ids in Python."
_BY_NAME = {dtype.name: dtype for dtype in (*ALL, string)} | {"float": float32, "double": float64}


def _named(name: str) -> DType:
    return _BY_NAME.get(name, OPAQUE)


def as_dtype(type_value: Any) -> DType:
    """The `DType` for a name, or for a dtype of NumPy or torch.

    Args:
        type_value: The name or dtype. Python's `float` is `float32`.

    Returns:
        One of the graph's dtypes.

    Examples:
        >>> tf.as_dtype("int64"), tf.as_dtype(np.float32), tf.as_dtype(torch.bool)
        (tf.int64, tf.float32, tf.bool)
    """
    if isinstance(type_value, DType):
        return type_value
    name = None
    if isinstance(type_value, str | torch.dtype) or type_value is float:
        name = getattr(type_value, "__name__", str(type_value)).removeprefix("torch.")
    elif isinstance(type_value, np.dtype | type):
        name = np.dtype(type_value).name
    if name not in _BY_NAME:
        known = ", ".join(dtype.name for dtype in (*ALL, string))
        raise TypeError(f"{type_value!r:.60} is none of the graph's dtypes: {known}")
    return _BY_NAME[name]
