"""Recognise code that is not written in Python, whose state and whose effects cannot be seen."""

import _collections_abc
import builtins
import ctypes
import re
import types
from _ctypes import CFuncPtr
from functools import lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from types import (
    BuiltinFunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import cast

from treefold._state.code import is_framework, is_standard

_DESCRIPTORS = WrapperDescriptorType, MethodDescriptorType, GetSetDescriptorType
_IN_ANY_CLASS = "__dict__", "__weakref__"
_BUILT_IN = {
    id(x) for y in (builtins, types, _collections_abc) for x in vars(y).values() if type(x) is type
}
_IS_BASE_TYPE = 1 << 10


def is_foreign(x: object) -> bool:
    """Tell whether a function, class or object is in C, and not Python's, torch's or NumPy's.

    A profile hook sees few of their uses. It misses constructors, attributes, and all calls of the
    functions of Cython, Numba and ctypes.
    """
    if type(x) is BuiltinFunctionType:
        return not (x.__module__ is None or is_standard(x.__module__) or is_framework(x.__module__))
    return _is_foreign_class(cast(type, x) if issubclass(type(x), type) else type(x))


def is_extension_module(x: object) -> bool:
    file = vars(x).get("__file__") if type(x) is ModuleType else ""
    return str(file).endswith(tuple(EXTENSION_SUFFIXES))


def takes_tensors_in_cpp(x: object) -> bool:
    """Tell whether this is an extension's function that looks at tensors without asking torch.

    pybind11, on which torch's extensions are built, starts each docstring with the signature.
    """
    if type(x) is not BuiltinFunctionType or not is_foreign(x):
        return False
    return bool(re.search(r"(torch\.|at::)Tensor\b.*\) -> ", x.__doc__ or ""))


@lru_cache(maxsize=4096)
def _is_foreign_class(kind: type) -> bool:
    if issubclass(kind, ctypes.CDLL | CFuncPtr):
        return True
    known = {id(y) for x in kind.__mro__ if is_framework(x.__module__) for y in x.__mro__}
    return any(id(x) not in known and not _is_pythons(x) and _is_in_c(x) for x in kind.__mro__)


def _is_pythons(kind: type) -> bool:
    if kind.__module__ == "builtins":  # which an extension's class also says, if it names no module
        return id(kind) in _BUILT_IN or any(map(_is_closed, kind.__bases__))
    return is_standard(kind.__module__)


def _is_closed(kind: type) -> bool:
    """Tell whether only Python itself derives from a class, as from the view of a dict's keys."""
    return id(kind) in _BUILT_IN and not kind.__flags__ & _IS_BASE_TYPE


def _is_in_c(kind: type) -> bool:
    members = [x for name, x in vars(kind).items() if name not in _IN_ANY_CLASS]
    owners: list[object] = [x.__objclass__ for x in members if isinstance(x, _DESCRIPTORS)]
    owners += [x.__self__ for x in members if type(x) is BuiltinFunctionType]
    return any(x is kind for x in owners)
