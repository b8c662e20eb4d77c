"""Which attributes some code may use, and what else it may do that batching must know of.

Code can use an attribute only by mentioning its name, or by computing one. So the variables that
matter are those whose names some code mentions, and all of them once some code computes a name.
"""

import re
from collections.abc import Mapping
from enum import Enum, auto
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import cast

import numpy as np
from torch import Tensor, nn

from treefold._state import code as reading
from treefold._state.code import is_framework, is_standard, words
from treefold._state.tables import GRADIENT, VariableTable
from treefold._torch.callees import Callee

HOOKS = frozenset(f"_{x}_{y}hooks" for x in ("forward", "backward") for y in ("", "pre_"))
_BOOKKEEPING = frozenset(vars(nn.Module())) - HOOKS - {"training"}
_LISTS_MEMBERS = re.compile(
    "_?(named_)?(children|modules|parameters|buffers)|get_(submodule|parameter|buffer)|state_dict"
)
_CALLS_A_MODULE = re.compile(r"Module\.(_(wrapped_)?call_impl.*|__[gs]etattr__)")
# These serve to make, copy or show an object. They mention all that it has, and take no part later.
_UNUSED = words(
    "__init__ __new__ __del__ __dict__ __doc__ __class__ __module__ __name__ __repr__ __dir__ "
    "__eq__ __hash__ __replace__ __getstate__ __setstate__ __reduce__ __reduce_ex__ __deepcopy__ "
    "__init_subclass__ __class_getitem__ __subclasshook__ __builtins__"
)
_SETTINGS = int, float, str, tuple, list, dict, set, np.ndarray, Tensor, NoneType


class Purpose(Enum):
    """What some state is wanted for, which decides how much of it counts."""

    EXAMPLES = auto()
    """All that a model's examples may read or change."""
    WEAVE = auto()
    """Like `EXAMPLES`, but without gradients and global generators, which no weave freezes."""
    OPERATION = auto()
    """What one operation is seen to use. Tensors count only by their types."""
    ARGUMENTS = auto()
    """All the data in one example's arguments, and none of their code."""


class Usage:
    """What all the code that was read so far may do."""

    def __init__(self, purpose: Purpose) -> None:
        self._purpose, self._names = purpose, {"forward"}
        self._takes_all, self._takes_members = purpose is Purpose.ARGUMENTS, False
        self._asks_for_any = False
        self._whole_classes: set[str] = set()
        self._optional: set[str] = set()
        self._strings: set[str] = set()  # of the user's code, each of which may name a module
        self._looks_up_modules = False
        self.new_names: set[str] = set()
        self.has_widened = False
        """Whether whole tables have come to matter. The search resets this and `new_names`."""
        self.catches = False
        """Whether the code may go on after an exception."""
        self.compares = False
        """Whether the code may compare a number with a threshold. Set only for an operation."""
        self.lists_attributes = False
        """Whether the code may go through an object's attributes without naming them."""
        self.class_testers: dict[int, dict[str, object]] = {}
        """By id, the globals of the code that may compare `type(x)` with `Tensor`."""
        self.seeds = False
        """Whether the code may seed a global random generator, or restore the state of one."""
        self.sets_a_generator = False
        """Whether the code may seed or restore any generator, global or not."""

    @property
    def takes_all(self) -> bool:
        """Whether the code may use any attribute."""
        return self._takes_all

    def mentions(self, names: frozenset[str]) -> bool:
        return not self._names.isdisjoint(names)

    def may_ask_for(self, name: str) -> bool:
        """Tell whether any code mentions a name, or the user's own code may compute it."""
        return self._asks_for_any or name in self._names

    def widen(self, is_library: bool = False) -> None:
        """Treat every attribute as used from now on."""
        self.has_widened |= not self._takes_all
        self._takes_all = True
        self._asks_for_any |= not is_library

    def read(
        self,
        code: CodeType,
        variables: Mapping[str, object],
        closure: Mapping[str, object],
        is_own: bool,
    ) -> None:
        """Note what code with these globals may do. `is_own` is false for a library's code."""
        home, names = str(variables.get("__name__")), reading.names_in(code)
        if is_framework(home):
            return self._read_layer(code, home, variables)
        self._mention(names)
        if self._purpose is Purpose.WEAVE and not reading.is_installed(home):
            self._optional |= reading.optional_names(code)
        # A library computes names and catches errors in many functions that a model never runs.
        is_for_examples = self._purpose is Purpose.EXAMPLES and not is_standard(home)
        if (is_own or is_for_examples) and not self._asks_for_any and reading.computes_names(code):
            self.widen(is_library=reading.is_installed(home))
        self.compares |= self._purpose is Purpose.OPERATION and reading.compares(code)
        self.lists_attributes |= is_own and reading.lists_attributes(code)
        if not self._takes_members and any(map(_LISTS_MEMBERS.fullmatch, names)):
            self._takes_members = self.has_widened = True
        if "type" in names and reading.tests_for_tensor(code, variables):
            self.class_testers[id(variables)] = cast(dict[str, object], variables)
        may_catch = is_own or code.co_name == "__exit__"
        self.catches = self.catches or (may_catch and reading.catches(code))
        if reading.sets_a_generator(code) and not is_standard(home):
            self.sets_a_generator = True
            self.seeds = self.seeds or reading.seeds(code, {**variables, **closure})
        return None

    def modules_named(self, code: CodeType, variables: Mapping[str, object]) -> set[str]:
        """Note more of the user's code, and return the further modules that it may now find.

        A helper that looks up a module may be given any of the user's strings.
        """
        self._strings |= reading.strings_in(code, variables)
        self._looks_up_modules |= reading.looks_up_modules(code, variables)
        if not self._looks_up_modules:
            return set()
        found, self._strings = self._strings, set()
        return found

    def _read_layer(self, code: CodeType, home: str, variables: Mapping[str, object]) -> None:
        """Note the names in framework code, if it is a layer's. No other looks into the model."""
        owner = variables.get(code.co_qualname.partition(".")[0])
        kind = owner if isinstance(owner, type) and issubclass(owner, nn.Module) else nn.Module
        is_layer = home.startswith(("torch.nn.", "torch.ao.", "treefold.nn"))
        is_layer |= kind is owner and home.startswith("torch.")
        if not is_layer or home == "torch.nn.functional":
            return
        if _CALLS_A_MODULE.fullmatch(code.co_qualname):  # which `wanted` knows without reading
            return
        self._mention(names := reading.names_in(code))
        if reading.computes_names(code) or any(map(_LISTS_MEMBERS.fullmatch, names)):
            self._whole_classes.add(kind.__name__)
            self.has_widened = True

    def _mention(self, names: frozenset[str]) -> None:
        self.new_names |= names - self._names
        self._names |= names

    def wanted(self, table: VariableTable) -> list[str]:
        """Return the names in a table that the code may use, and that are not watched yet."""
        holder, keys = table.holder, table.variables.keys()
        if table.names is not None:
            found = keys & table.names
        elif isinstance(holder, ModuleType | type):
            found = keys & self._names | self._used_unnamed(table)
        elif self._takes_whole(table):
            found = {name for name in keys if isinstance(name, str)}
        else:
            found = keys & self._names
        if isinstance(holder, nn.Module):
            found = found - _BOOKKEEPING | keys & HOOKS
            if self._purpose is not Purpose.OPERATION:
                found |= keys & {"training"}
        # While a weave is made, keys are of a subclass that notes lookups.
        new = found - table.watched - _UNUSED
        return sorted([str.__str__(x) for x in new if type(x) is not Callee])

    def absent(self, table: VariableTable) -> list[str]:
        """Return the attributes that an object lacks, and that the code would use if it had them.

        The code now finds them on the class, or has a default.
        """
        bases = [x for x in type(table.holder).__mro__[:-1] if not is_framework(x.__module__)]
        inherited = {name for base in bases for name in vars(base).keys() & self._names}
        names = inherited | self._optional if bases else ()
        return sorted(x for x in names if x not in table.variables and not x.startswith("__"))

    def _used_unnamed(self, table: VariableTable) -> set[str]:
        """Return a class's special methods and, if names are computed, the table's data too."""
        is_class = isinstance(table.holder, type)
        if not (is_class or self._takes_all):
            return set()
        return {
            name
            for name, x in table.variables.items()
            if (
                is_class and type(x) is FunctionType
                if name.startswith("__")
                else self._takes_all and issubclass(type(x), _SETTINGS)
            )
        }

    def _takes_whole(self, table: VariableTable) -> bool:
        holder = table.holder
        if table.variables is GRADIENT:
            return self._purpose is not Purpose.OPERATION
        if self._takes_all:
            return True
        if isinstance(holder, nn.Module):
            if self._takes_members and table.variables is not vars(holder):
                return True
            if self._purpose is Purpose.OPERATION:
                return any(x.__name__ in self._whole_classes for x in type(holder).__mro__)
        kind: type = type(holder)
        return _has_unread_methods(kind)


@lru_cache(maxsize=1024)
def _has_unread_methods(kind: type) -> bool:
    """Tell whether a class has methods that use its attributes, and are not searched for names.

    Those of torch and NumPy are skipped, and a `SimpleNamespace` is shown and compared in C.
    """
    is_stock = any(is_framework(x.__module__) and x is not nn.Module for x in kind.__mro__)
    return is_stock or issubclass(kind, SimpleNamespace)
