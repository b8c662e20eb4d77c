"""The names of a model's operations and weights, which mean the same in any copy of the model."""

import dis
import functools
import weakref
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import chain, filterfalse
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from treefold._autobatch.callee import Callee, identity
from treefold._autobatch.constants import Setting
from treefold._autobatch.structure import leaves
from treefold._autobatch.wrapper import Wrapper

_MAX_TABLE = 256  # a longer list or dict in a closure is data, not a table of operations
_BOOKKEEPING = frozenset(vars(nn.Module()))
_everywhere: weakref.WeakSet["Marked"] = weakref.WeakSet()


class Marked:
    """Something that `batched` returned."""

    callee: Callee
    key: Hashable
    """Equal for wrappers of one operation, for as long as that lives."""
    list_specs: dict[Hashable, Any]
    """What its lists last held, which is what an empty one is taken to hold."""

    def mark(self, callee: Callee, unbound: "Marked | None" = None) -> None:
        key = identity(callee.function), callee.label
        specs = unbound.list_specs if unbound else {}
        vars(self).update(callee=callee, key=key, list_specs=specs)
        if unbound is None:
            _everywhere.add(self)


class Directory:
    """Names everything that a per-example function can reach.

    A module, weight or operation is named by its path from the model, or from the variable through
    which a function sees it. A method is named after its owner. `name=` comes before all these.
    """

    def __init__(self, root: Any) -> None:
        self.root = root

    def modules(self) -> Iterator[nn.Module]:
        return (x for _, x in _surroundings(self.root) if isinstance(x, nn.Module))

    def setting(self, device: torch.device | None = None, hints: Any = ()) -> Setting:
        """That of the weights, else of the tensors among `hints`, else torch's defaults."""
        weights = (x for m in self.modules() for x in chain(m.parameters(), m.buffers()))
        for x in chain(weights, _lazily(hints)):
            if isinstance(x, Tensor):
                device = device or x.device
                if x.is_floating_point():
                    return Setting(device, x.dtype)
        return Setting(device or torch.get_default_device(), torch.get_default_dtype())

    def title(self, callee: Callee) -> str:
        """A short name, for people."""
        function: Any = callee.function
        own: str = getattr(function, "__name__", type(function).__name__)
        if callee.lifted:
            own = function.__self__.__name__ if own == "__get__" else own  # as `x.T` comes
            return own.removeprefix("__").removesuffix("__")
        return callee.label or self.name(function) or own

    def name(self, target: Any) -> str | None:
        if (name := self._names.get(identity(target))) is not None:
            return name
        if isinstance(target, MethodType) and (owner := self.name(target.__self__)) is not None:
            return f"{owner}.{target.__name__}".lstrip(".")
        return None

    def find(self, name: str) -> list[Any]:
        """Everything by this name. More than one is a collision."""
        found = self._entries.get(name)
        if not found:
            owner, _, method = name.rpartition(".")
            members = [getattr(x, method, None) for x in self._entries.get(owner, ())]
            functions = [x.callee.function if isinstance(x, Marked) else x for x in members]
            found = [x for x in functions if isinstance(x, MethodType)]
        if not found:
            found = [
                op.callee.function for op in list(_everywhere) if global_name(op.callee) == name
            ]
        return list({identity(x): x for x in found}.values())

    @functools.cached_property
    def _entries(self) -> dict[str, list[Any]]:
        entries: dict[str, list[Any]] = {}
        for name, target in self._walk():
            entries.setdefault(name, []).append(target)
        return entries

    @functools.cached_property
    def _names(self) -> dict[Hashable, str]:
        pairs = [(identity(x), name) for name, found in self._entries.items() for x in found]
        return dict(reversed(pairs))

    def _walk(self) -> Iterator[tuple[str, Any]]:
        for prefix, found in _surroundings(self.root):
            if isinstance(found, Marked):
                yield found.callee.label or prefix, found.callee.function
            if not isinstance(found, nn.Module):
                continue
            for path, module in found.named_modules(prefix=prefix):
                yield path, module
                members = module._parameters | module._buffers | module._modules | vars(module)
                for name in filterfalse(_BOOKKEEPING.__contains__, members):
                    name, member = f"{path}.{name}".lstrip("."), members[name]
                    if isinstance(member, Marked):
                        yield member.callee.label or name, member.callee.function
                    elif isinstance(member, Tensor):
                        yield name, member


def global_name(callee: Callee) -> str:
    """The name of an operation that the model reaches in a way that cannot be followed."""
    function = callee.function
    described = function if hasattr(function, "__qualname__") else type(function)
    return callee.label or f"{getattr(described, '__module__', '')}:{described.__qualname__}"


def _lazily(root: Any) -> Iterator[Any]:
    yield from leaves(root)


def _surroundings(root: Any) -> Iterator[tuple[str, Any]]:
    """The root and what it refers to, following functions from its own file and small tables."""
    queue, seen = [("", root)], set()
    home = getattr(getattr(root, "func", root), "__module__", None)
    for name, x in queue:
        if id(x) in seen:
            continue
        seen.add(id(x))
        if isinstance(x, Marked | nn.Module):
            yield name, x
        if isinstance(x, Marked):
            queue.append((name, x.callee.function))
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


def variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, CodeType)]
        for name in _global_names(code):
            if name in function.__globals__:
                yield name, function.__globals__[name]


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
