"""The names of a model's operations and weights, which mean the same in any copy of the model.

>>> model = nn.Sequential(nn.Linear(2, 2))
>>> Namespace(model).name(model[0].bias)
'0.bias'
>>> Namespace(model).find("0") == [model[0]]
True
"""

import functools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain, filterfalse
from operator import is_
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from treefold._ir.containers import leaves
from treefold._ir.values import Setting
from treefold._ops.memory import Store
from treefold._ops.target import (
    Marked,
    Target,
    closure_of,
    everywhere,
    identity,
    operands_of,
    unmarked,
)
from treefold._ops.wrapper import Wrapper
from treefold._state.reach import Reach
from treefold._state.usage import Purpose
from treefold._torch.internals import without_function_modes
from treefold._torch.modules import is_training

_MAX_TABLE = 256  # a longer list or dict in a closure is data, not a table of operations
_BOOKKEEPING = frozenset(vars(nn.Module()))

Part = TypeVar("Part")
Named = tuple[str, object]


class _Tables:
    """What is found by walking a model. It stays true while all that was looked at is the same."""

    def __init__(self, root: object) -> None:
        self._root, tops = root, list(_surroundings(root))
        self.entries: dict[str, list[object]] = {}
        for name, x in _named(tops):
            self.entries.setdefault(name, []).append(x)
        pairs = [(identity(x), name) for name, found in self.entries.items() for x in found]
        self.names = dict(reversed(pairs))
        modules = [x for _, top in tops if isinstance(top, nn.Module) for x in top.modules()]
        self._dicts = [d for x in modules for d in (x._parameters, x._buffers, x._modules, vars(x))]
        self._seen = self._look()

    def is_current(self) -> bool:
        names, objects = self._look()
        return names == self._seen[0] and all(map(is_, objects, self._seen[1]))  # one for each name

    def _look(self) -> tuple[list[str], list[object]]:
        named = list(_surroundings(self._root))
        keys = [x.keys() for x in self._dicts]  # those of a scripted module cannot be iterated
        names = [*(name for name, _ in named), *chain(*keys)]
        return names, [*(x for _, x in named), *chain(*[x.values() for x in self._dicts])]


class Learned:
    """What a model's batches have found out about it, for the later ones. It is never stored."""

    def __init__(self) -> None:
        self.tables: _Tables | None = None
        self.has_warned = False
        self.probes: Store = {}
        """The store for the `Memory` of its `td.batched` operations."""
        self._modules: set[int] = set()
        self._parts: dict[object, Any] = {}

    def of(self, make: Callable[..., Part], *arguments: object, key: Hashable = None) -> Part:
        """Return what a higher layer keeps here. It is made at the first call with this key."""
        if (make, key) not in self._parts:
            self._parts[make, key] = make(*arguments)
        part: Part = self._parts[make, key]
        return part

    def note_modules(self, modules: Iterable[nn.Module]) -> None:
        """Forget it all if a module has left the model, since it would keep that module alive."""
        before, self._modules = self._modules, set(map(id, modules))
        if not before <= self._modules:
            self.probes.clear()
            self._parts.clear()

    def has_module(self, module: object) -> bool:
        return id(module) in self._modules

    def drop_stale_names(self) -> None:
        if (tables := self.tables) and not tables.is_current():
            self.tables = None


class Namespace:
    """Names everything that a per-example function can reach.

    A module, weight or operation is named by its path from the model, or from the variable through
    which a function sees it. A method is named after its owner. `name=` comes before all these.
    """

    def __init__(self, root: Any, learned: Learned | None = None) -> None:
        self.root, self.learned = root, learned or Learned()
        self.learned.drop_stale_names()

    def modules(self) -> Iterator[nn.Module]:
        """Yield the outermost modules that the root is or refers to."""
        return (x for _, x in _surroundings(self.root) if isinstance(x, nn.Module))

    def flags(self) -> tuple[bool, ...]:
        """Return the training flags of the outermost modules."""
        return tuple(map(is_training, self.modules()))

    @cached_property
    def all_modules(self) -> list[nn.Module]:
        return [module for top in self.modules() for module in top.modules()]

    def is_exposed(self, x: object) -> bool:
        """Tell whether the examples' own code can reach an object without an operation."""
        return id(x) in self._exposed

    @cached_property
    def _exposed(self) -> Container[int]:
        reach = Reach(Purpose.EXAMPLES, enters_operations=False)
        with without_function_modes():
            reach.add([self.root])
        return reach.found

    def devices(self) -> list[torch.device]:
        """List the devices that the weights are on."""
        tables = [x for m in self.all_modules for x in (m._parameters, m._buffers)]
        return list({x.device: None for table in tables for x in table.values() if x is not None})

    def setting(self, device: torch.device | None = None, hints: object = ()) -> Setting:
        """Return the device and dtype of the weights, else of `hints`, else torch's defaults."""
        weights = (x for m in self.modules() for x in chain(m.parameters(), m.buffers()))
        for x in chain(weights, chain.from_iterable(map(leaves, [hints]))):  # only if need be
            if isinstance(x, Tensor):
                device = device or x.device
                if x.is_floating_point():
                    return Setting(device, x.dtype)
        return Setting(device or torch.get_default_device(), torch.get_default_dtype())

    def title(self, target: Target) -> str:
        """Return a target's short name, for errors and reports."""
        function: Any = target.function
        own: str = getattr(function, "__name__", type(function).__name__)
        if target.is_torch_call:
            own = function.__self__.__name__ if own == "__get__" else own  # as `x.T` comes
            return own.removeprefix("__").removesuffix("__")
        if isinstance(function, MethodType) and own == "_call_impl":  # as a module is called
            return self.title(Target(function.__self__))  # type: ignore[arg-type]
        return target.label or self.name(function) or own

    def name(self, target: object) -> str | None:
        """Return the name of a module, weight or operation's function, or None if it has none."""
        if (name := self._tables.names.get(identity(target))) is not None:
            return name
        if isinstance(target, MethodType) and (owner := self.name(target.__self__)) is not None:
            return f"{owner}.{target.__name__}".lstrip(".")
        return None

    def find(self, name: str) -> list[Any]:
        """List everything that has this name. More than one is a collision."""
        found = self._tables.entries.get(name)
        if not found:
            owner, _, method = name.rpartition(".")
            members = [getattr(x, method, None) for x in self._tables.entries.get(owner, ())]
            found = [x for x in map(unmarked, members) if isinstance(x, MethodType)]
        if not found:
            found = [x._target.function for x in list(everywhere) if global_name(x._target) == name]
        return list({identity(x): x for x in found}.values())

    @cached_property
    def _tables(self) -> _Tables:
        self.learned.drop_stale_names()  # again, as the examples' code may have changed the model
        tables = self.learned.tables = self.learned.tables or _Tables(self.root)
        return tables


def _named(tops: Iterable[Named]) -> Iterator[Named]:
    for prefix, found in tops:
        if isinstance(found, Marked):
            yield found._target.label or prefix, found._target.function
        if not isinstance(found, nn.Module):
            continue
        for path, module in found.named_modules(prefix=prefix):
            yield path, module
            tables = module._parameters, module._buffers, module._modules, vars(module)
            members = {name: x for table in tables for name, x in table.items()}
            for name in filterfalse(_BOOKKEEPING.__contains__, members):
                name, member = f"{path}.{name}".lstrip("."), members[name]
                if isinstance(member, Marked):
                    yield member._target.label or name, member._target.function
                elif isinstance(member, Tensor):
                    yield name, member


def global_name(target: Target) -> str:
    """Return a name for an operation that the model reaches in a way that cannot be followed."""
    function = target.function
    described = function if hasattr(function, "__qualname__") else type(function)
    return target.label or f"{getattr(described, '__module__', '')}:{described.__qualname__}"


def _surroundings(root: object) -> Iterator[Named]:
    """Yield the modules and operations that the root reaches by its own file and small tables."""
    if isinstance(root, nn.Module) and not isinstance(root, Marked | Wrapper):
        yield "", root
        return
    queue, seen = list[Named]([("", root)]), set()
    home = getattr(getattr(root, "func", root), "__module__", None)
    for name, x in queue:
        if id(x) in seen:
            continue
        seen.add(id(x))
        if isinstance(x, Marked | nn.Module):
            yield name, x
        if isinstance(x, Marked):
            queue.append((name, x._target.function))
        elif isinstance(x, Wrapper):
            queue.append((name, x.module))
        elif isinstance(x, MethodType):
            queue += [(name if x is root else f"{name}.self", x.__self__), (name, x.__func__)]
        elif isinstance(x, functools.partial):
            queue += [(name, x.func), (f"{name}.args", x.args), *x.keywords.items()]
        elif isinstance(x, FunctionType) and x.__module__ == home:
            queue += variables_of(x)
        elif isinstance(x, list | tuple | dict) and len(x) <= _MAX_TABLE:
            items = x.items() if isinstance(x, dict) else enumerate(x)
            queue += [(f"{name}.{key}", item) for key, item in items if callable(item)]


def variables_of(function: FunctionType) -> Iterator[Named]:
    """Yield the name and value of each closure variable and global that a function uses."""
    yield from closure_of(function)
    codes = [function.__code__]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, CodeType)]
        for name in operands_of(code, "LOAD_GLOBAL"):
            if name in function.__globals__:
                yield name, function.__globals__[name]
