"""Find the places that some code can reach, starting from a few objects.

Containers and closures are followed whole, and attributes and globals by the names that the code
uses. That code is either all that is met on the way, which covers whatever may run, or only what an
operation is seen to run, which is more exact.

The model's own code is all that is not installed, and the packages of its function and its layers.
Every other package is a library. Its code is searched for names. Of its globals, only the
numbers, flags and strings that other code may set as its attributes are watched.

A place is *bulk* if it is large data, or code. Those cost too much to check at every call.
"""

import copy
import gc
import io
import os
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType
from typing import Self

import torch
from torch import Tensor, nn

from treefold._state import places
from treefold._state.code import (
    finds_modules,
    globals_in,
    imports,
    is_framework,
    is_installed,
    is_seeder,
    is_standard,
    names_in,
    objects_named,
    package_of,
)
from treefold._state.extensions import is_extension_module, is_foreign, takes_tensors_in_cpp
from treefold._state.places import MISSING, Field, Gauge, Numbers, Place, TableEntry, Variable
from treefold._state.tables import GRADIENT, VariableTable
from treefold._state.usage import Purpose, Usage

_MAX_OBJECTS = 10**6  # watching more would cost more than batching gains
_BY_NAME = "a module that it looks up by name"

ATOMS = frozenset([int, float, str, bool, NoneType, bytes])
CODE = FunctionType, BuiltinFunctionType, type, ModuleType, staticmethod, classmethod, property
_HAS_CODE = NoneType, ModuleType, type
_NO_DATA = NoneType, Tensor, *CODE


def _is_of_torch(x: object) -> bool:
    return type(x) is ModuleType and package_of(x.__name__) == "torch"


class Search(ABC):
    """An incremental search, whose `places` grow as it is given more objects and code.

    Torch's function modes must be off while it searches.
    """

    def __init__(
        self, purpose: Purpose, known: Sequence[Container[int]] = (), enters_operations: bool = True
    ) -> None:
        """Start a search that stops at objects whose ids are `known`, and lists them in `met`.

        Without `enters_operations`, it also stops at marked operations.
        """
        self._enters_operations = enters_operations
        self.purpose, self.usage, self._known = purpose, Usage(purpose), known
        self.places: list[Place[object]] = []
        self.large: list[Place[object]] = []
        """The places that are bulk only because their data is large."""
        self.tables: list[VariableTable] = []
        self.roots: list[object] = []
        self.met: list[object] = []
        self.unread: list[FunctionType | type | ModuleType] = []
        """The functions, classes and modules among arguments, whose code was not searched."""
        self.found: dict[int, tuple[object, object, str]] = {}
        """Maps each object's id to the object, its holder, and its name or index there."""
        self.met_again: dict[int, list[tuple[object, str]]] = {}
        """The other holders and names of each object that was reached in more than one way."""
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.partials: list[partial[object]] = []
        self.kept_in_c: list[BuiltinFunctionType] = []
        """For an operation, the functions in C that objects, containers and closures hold."""
        self.foreign = ""
        """A description of a function, a class or an object of a compiled extension, or ""."""
        self.passes_tensors_to_cpp = False
        """Whether it has found such a function that takes tensors."""
        self.unwatched = ""
        """A description of something that could change unnoticed, or ""."""
        self.opaque = ""
        """A description of something that keeps its state outside Python, or ""."""
        self.size = 0
        """About how many objects it has looked at."""
        self.has_arrays = False
        self.bulk_cost = 0
        """The cost of checking all bulk places, in the units of `Place.cost`."""
        self._packages: set[str] = set()  # the installed ones that are the model's own
        self._homes: set[str] = set()  # the modules of the classes that were met
        self._contexts: set[str] = set()  # the packages whose settings are watched
        self._of_torch: set[tuple[int, str]] = set()
        self._read: set[tuple[CodeType, int]] = set()
        self._globals: dict[int, int] = {}  # the index in `tables`, by the id of the globals
        self._queue: deque[tuple[object, bool]] = deque()
        self._unused: list[tuple[object, bool]] = []  # which more code may yet use
        self.lazy: list[nn.Module] = []
        """The modules that had no weights yet, and so were not opened."""
        self.generators: list[Gauge] = []
        """The random generators that were found, and are not among the places."""
        self._bytes = 0

    def copy(self) -> Self:
        """Return a copy that can be extended without changing this search."""
        new = copy.copy(self)
        vars(new).update({name: copy.copy(x) for name, x in vars(self).items()})
        new.usage, new.tables = copy.deepcopy(self.usage), [x.copy() for x in self.tables]
        return new

    def add(self, roots: Iterable[object]) -> None:
        for root in roots:
            if type(root) not in ATOMS and id(root) not in self.found:
                if not self.roots:
                    self._packages.add(package_of(getattr(root, "__module__", None)))
                self.roots.append(root)
                self._meet(root, None, "", False)
        self._search()

    def add_initialised(self) -> None:
        self._queue += [(module, False) for module in self.lazy]
        self.lazy = []
        self._search()

    def has_read(self, code: CodeType, variables: Mapping[str, object]) -> bool:
        return (code, id(variables)) in self._read

    def add_code(self, code: CodeType, variables: Mapping[str, object]) -> None:
        """Extend the search by code that is about to run with these globals."""
        self._read_code(code, variables, {})
        self._search()

    def path(self, holder: object, key: str = "") -> str:
        """Return how an object or its attribute was reached, such as `encoder.scales[0]`."""
        parts = [key]
        while holder is not None and id(holder) in self.found:
            _, holder, label = self.found[id(holder)]
            parts.append(label)
        return ".".join(filter(None, parts[::-1])).replace(".[", "[")

    def watch_new_variables(self, tables: Iterable[VariableTable]) -> None:
        """Add places for variables created since the search, without following their values."""
        for table in tables:
            self.places += map(table.variable, table.take_in(self.usage.wanted(table)))

    def _meet(self, x: object, holder: object, label: str, is_bulk: bool) -> None:
        """Queue an object to be opened, unless it is an atom, known or found already."""
        if type(x) in ATOMS or x is MISSING:
            return None
        if id(x) in self.found:
            return self.met_again.setdefault(id(x), []).append((holder, label))
        for known in self._known:
            if id(x) in known:
                return self.met.append(x)
        self.found[id(x)] = x, holder, label
        return self._queue.append((x, is_bulk))

    def _is_asked_for(self, x: object) -> bool:
        """Tell whether any way leads to an object other than by a name that a library computes.

        A library computes the names of its settings, and so makes the search take every attribute.
        """
        inner, seen = [x], {id(x)}
        for value in inner:
            if id(value) not in self.found or callable(value):
                return True
            for holder, label in (self.found[id(value)][1:], *self.met_again.get(id(value), ())):
                if holder is None:
                    return True
                is_passable = not label.isidentifier() or self.usage.may_ask_for(label)
                if is_passable and id(holder) not in seen:
                    seen.add(id(holder))
                    inner.append(holder)
        return False

    def _search(self) -> None:
        usage, queue = self.usage, self._queue
        queue += self._unused
        self._unused = []
        while queue or usage.new_names or usage.has_widened:
            while queue and self.size < _MAX_OBJECTS:
                self.size += 1
                x, is_bulk = queue.popleft()
                if self.purpose is Purpose.OPERATION:
                    self._watch_context(x)
                self._open(x, is_bulk)
            if queue:
                self.unwatched = "more objects than can be watched for changes"
                return queue.clear()
            names, has_widened = usage.new_names, usage.has_widened
            usage.new_names, usage.has_widened = set(), False
            for table in self.tables[:] if names or has_widened else ():
                if has_widened or not table.variables.keys().isdisjoint(names):
                    self._follow(table)
        if self.generators or usage.seeds:
            self._watch_generators()

    def _watch_generators(self) -> None:
        """Watch the generators found. For examples, they matter only if code sets their state."""
        usage, is_for_examples = self.usage, self.purpose is Purpose.EXAMPLES
        if is_for_examples and usage.seeds and id(torch.default_generator) not in self.found:
            for name, x in places.global_generators().items():
                self.found[id(x)] = x, None, name
                self.generators.append(places.of_generator(x))
        if usage.sets_a_generator or usage.seeds or not is_for_examples:
            self.places += self.generators
            self.generators = []

    def _keep(self, place: Place[object], is_bulk: bool) -> None:
        place.is_bulk = is_bulk
        self.bulk_cost += is_bulk and place.cost
        if is_bulk and (type(place) is Numbers or not isinstance(place.holder, _NO_DATA)):
            self.large.append(place)
        self.places.append(place)

    def _keep_seldom(self, place: Place[object]) -> None:
        """For an operation, watch as bulk something that hardly ever changes, such as a class."""
        if self.purpose is Purpose.OPERATION:
            place.is_bulk = True
            self.places.append(place)

    def _watch_context(self, x: object) -> None:
        """For an operation, watch the settings of the package that an object belongs to."""
        owner = x if issubclass(type(x), CODE) else type(x)
        name = getattr(owner, "__name__" if type(x) is ModuleType else "__module__", None)
        if (package := package_of(name)) in places.CONTEXTS and package not in self._contexts:
            self._contexts.add(package)
            self._keep(Gauge(None, places.CONTEXTS[package], key=f"{package}'s settings"), False)

    def _keep_variable(self, variable: Variable, is_bulk: bool) -> None:
        self._keep(variable, is_bulk)
        self._meet(variable.save(), variable.holder, variable.key, is_bulk)

    def _meet_class(self, kind: type) -> None:
        """Queue a class to be searched and note its module, unless it is a framework's."""
        if not is_framework(kind.__module__):
            self._homes.add(kind.__module__)
            self._meet(kind, None, kind.__qualname__, False)

    def _open_callable(self, x: object, is_bulk: bool) -> None:
        self.usage.seeds |= is_seeder(x)
        if self.purpose is Purpose.OPERATION and not isinstance(self.found[id(x)][1], _HAS_CODE):
            self.kept_in_c += [x] if type(x) is BuiltinFunctionType else []
            self.unwatched = self.unwatched or _BY_NAME * finds_modules(x)
        is_listed = is_bulk and self.purpose in (Purpose.EXAMPLES, Purpose.WEAVE)
        if is_listed and is_installed(str(getattr(x, "__module__", ""))):
            return  # a package's registry of all that it can do, of which little will run
        if isinstance(x, FunctionType):
            self._open_function(x, is_bulk)
        elif isinstance(x, type | ModuleType) and self.purpose is Purpose.ARGUMENTS:
            self.unread.append(x)
        elif isinstance(x, type):
            for base in x.__mro__:
                self._meet_class(base)
            if x.__module__ != "builtins" and not is_framework(x.__module__):
                self._add_table(VariableTable(x, vars(x), is_standard(x.__module__)))
        elif isinstance(x, ModuleType):
            if x is os or not (is_standard(x.__name__) or is_framework(x.__name__)):
                self._add_table(VariableTable(x, vars(x), names={"environ"} if x is os else None))
        elif not is_seeder(x):
            self.partials += [x] if isinstance(x, partial) else []
            self.passes_tensors_to_cpp |= takes_tensors_in_cpp(x)
            for name in ("func", "args", "keywords", "__self__", "__func__", "fget", "fset"):
                if not isinstance(inner := getattr(x, name, None), ModuleType):
                    self._meet(inner, x, "", is_bulk)

    def _open_function(self, x: FunctionType, is_bulk: bool) -> None:
        cells = dict(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
        cells.pop("__class__", None)
        for name, cell in cells.items():
            self._meet(cell, None, name, is_bulk)
        if is_framework(x.__globals__.get("__name__")):
            return
        for name in ("__defaults__", "__kwdefaults__"):
            self._meet(getattr(x, name), x, name, is_bulk)
        if not is_installed(str(x.__module__)):
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._keep_seldom(Field(x, vars(FunctionType)[name], name))
        if vars(x) and (self.purpose is Purpose.OPERATION or not is_installed(str(x.__module__))):
            self._add_table(VariableTable(x, vars(x), is_bulk))
        if self.purpose is Purpose.ARGUMENTS:
            self.unread.append(x)
        elif self.purpose is not Purpose.OPERATION:
            closure = {name: gc.get_referents(cell) for name, cell in cells.items()}
            self._read_code(x.__code__, x.__globals__, {k: y[0] for k, y in closure.items() if y})

    def _read_code(
        self, code: CodeType, variables: Mapping[str, object], closure: Mapping[str, object]
    ) -> None:
        if self.has_read(code, variables):
            return
        self._read.add((code, id(variables)))
        home = variables.get("__name__")
        self.usage.read(code, variables, closure, self._is_own(home))
        if self.purpose is Purpose.OPERATION and package_of(home) != "treefold":
            self._watch_torch(code, variables)
        if is_framework(home) or is_standard(home):
            return
        if id(variables) not in self._globals:
            self._globals[id(variables)] = len(self.tables)
            self.tables.append(VariableTable(None, variables, names=set()))
        table, modules = self.tables[self._globals[id(variables)]], imports(code)
        names: Iterable[str]
        if is_installed(str(home)):
            names = variables if "globals" in names_in(code) else names_in(code)
        else:  # where a script's `out = model(xs)` must not pass for a change of `self.out`
            names = globals_in(code, variables)
            if self.purpose is not Purpose.OPERATION:
                modules |= self.usage.modules_named(code, variables)
            else:
                self._meet_named(code, variables)
        table.names = (table.names or set()).union(names)
        self._follow(table)
        for name in sorted(modules):
            if (module := sys.modules.get(name)) and not self._is_far(module, home):
                self._meet(module, None, name, False)

    def _meet_named(self, code: CodeType, variables: Mapping[str, object]) -> None:
        """Look at what the user's code takes from Python's own modules, which are not searched."""
        for x in objects_named(code, variables):
            if finds_modules(x):
                self.unwatched = self.unwatched or _BY_NAME
            elif issubclass(type(x), io.IOBase):
                self._meet(x, None, "", False)

    def _watch_torch(self, code: CodeType, variables: Mapping[str, object]) -> None:
        """Watch torch's functions that code is or names, since a patch may replace them."""
        names, (owner, _, method) = names_in(code), code.co_qualname.rpartition(".")
        modules = [x for x in map(variables.get, names) if _is_of_torch(x)]
        found: list[tuple[object, str]] = []
        if package_of(variables.get("__name__")) == "torch" and owner in variables:
            found += [(variables[owner], method)] * isinstance(variables[owner], type)
        for module in modules:
            own = {name: vars(module)[name] for name in vars(module).keys() & names}
            modules += [x for x in own.values() if _is_of_torch(x) and x not in modules]
            found += [(module, name) for name, x in own.items() if callable(x)]
        for holder, name in found:
            if (id(holder), name) not in self._of_torch:
                self._of_torch.add((id(holder), name))
                self._keep_seldom(TableEntry(holder, vars(holder), name))

    def _add_table(self, table: VariableTable) -> None:
        self.tables.append(table)
        self._follow(table)

    def _follow(self, table: VariableTable) -> None:
        """Watch the variables of a table that have come to matter, and queue their values."""
        holder, is_running = table.holder, self.purpose is Purpose.OPERATION
        if not (holder is None or isinstance(holder, ModuleType | type)):
            for name in table.take_in(self.usage.wanted(table)):
                self._keep(variable := table.variable(name), table.is_bulk)
                if table.variables is not GRADIENT:
                    self._meet(variable.save(), holder, name, table.is_bulk)
            return
        home = str(
            holder.__module__ if isinstance(holder, type) else table.variables.get("__name__")
        )
        for name in table.take_in(self.usage.wanted(table)):
            if not issubclass(type(x := table.variables[name]), CODE):
                is_setting = isinstance(holder, ModuleType) and type(x) in ATOMS
                if self._is_own(home) or holder is os or is_setting:
                    is_bulk = table.is_bulk or (is_installed(home) and not is_running)
                    self._keep_variable(table.variable(name), is_bulk and holder is not os)
                continue
            if is_running or not is_installed(home):  # where it may be defined anew
                self._keep(table.variable(name), is_bulk=True)
            if isinstance(holder, type) or not self._is_far(x, home):
                self._meet(x, holder, name, False)
                for base in x.__mro__ if isinstance(x, type) and not is_running else ():
                    self._meet(vars(base).get("__init__"), base, "__init__", False)  # if called

    def _is_own(self, module: object) -> bool:
        """Tell whether a module's name is that of the model's own code, or of code seen to run."""
        if self.purpose is Purpose.OPERATION or not is_installed(str(module)):
            return True
        return package_of(module) in self._packages and not is_standard(module)

    def _is_far(self, x: object, user: object) -> bool:
        """Tell whether `x` is code that the installed module `user` imported and may never run.

        Following such imports would lead on to most of what is installed.
        """
        home = x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", user)
        if self.purpose is Purpose.OPERATION or is_seeder(x) or not is_installed(str(user)):
            return False
        if is_foreign(x) or is_extension_module(x):  # which lead no further
            return False
        # Its own package is followed as far as the code that the model's objects have themselves.
        is_near = package_of(home) == package_of(user) and user in self._homes
        return home != user and not (is_near and not isinstance(x, type))

    @abstractmethod
    def _open(self, x: object, is_bulk: bool) -> None:
        """Add an object's own places, and queue all that it holds."""
