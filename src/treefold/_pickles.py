"""Open pickles of earlier releases, which name modules and classes that have since moved.

Pickle imports a module by its old name and takes a class from it. An import hook answers for the
old modules that are gone. One that still exists gets a `__getattr__` for the names that it lost.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from treefold._ir.tape import Calls, Tape
from treefold._model.results import container_form
from treefold._ragged.arrays import ints
from treefold._weave.format import TAGS


def _as_class(make: Callable[..., object]) -> type:
    """Wrap a function as a class, since pickle insists on one to make a named tuple."""
    return type("Record", (), {"__new__": lambda _, *fields: make(*fields)})


class _Tape(Tape):
    """The tape of a Loom's weaver in b897a72, which kept its numbers in `array`s."""

    def __setstate__(self, state: dict[str, list[int]]) -> None:
        table, operands, lengths = (ints(state[x]) for x in ("_table", "_operands", "_lengths"))
        vars(self).update(vars(Tape.of(Calls(table, operands, lengths, state["values"]))))  # type: ignore[arg-type]
        self.__class__ = Tape  # type: ignore[assignment]


class _Dropped:
    """Takes the place of something that a model had learned, and now learns anew."""


Members = Mapping[str, object]
"""Where an old module's names are now. A string is `module` or `module:new_name`, and any other
value stands for the name itself. The key `*` covers all names that are not listed."""

# Each of these was a module `graph._<name>` in b897a72, and is now in a folder.
_GRAPH = {
    "_core": "dims dtypes graph shapes tensor nest build convert",
    "_runtime": "run devices needed code plan",
    "_ops": "elementwise reductions arrays indexing segments sources random "
    "slices tensor_array control functional nn",
    "_state": "variables initializers scopes gradients session foreign torch_calls",
    "_layers": "cells",
    "_training": "optimizers saver",
}

_OF_B897A72: dict[str, Members] = {
    **{f"graph._{x}": {"*": f"graph.{y}.{x}"} for y in _GRAPH for x in _GRAPH[y].split()},
    "_autobatch": {},
    "_autobatch.callee": {"Callee": "_ops.target:Target", "Outcome": _as_class(TAGS["outcome"])},
    "_autobatch.collation": {"*": "_model.collation"},
    "_autobatch.constants": {"Group": "_ir.values:ConstantRows", "Setting": "_ir.values"},
    "_autobatch.lists": {"ragged": "_model.markers"},
    "_autobatch.model": {"*": "_model.model"},
    "_autobatch.operation": {"*": "_model.operation"},
    "_autobatch.pausing": {"fork": "_pause.runner"},
    "_autobatch.pending": {"Stored": "_ir.values:Value", "StoredGroup": "_ir.values:ValueGroup"},
    "_autobatch.results": {"_Container": _as_class(container_form)},
    "_autobatch.spec": {"Whole": "_ir.structure:Static", "shared": "_model.markers"},
    "_autobatch.structure": {"Keyed": "_ir.containers"},
    "_autobatch.weave": {
        "Portable": TAGS["signature"],
        **dict.fromkeys(["Weave", "Precision"], "_weave.weave"),
        "*": "_weave.names",
    },
    "_autobatch.weights": {"Recipe": _as_class(TAGS["recipe"])},
    "_blocks.kernels": {"Kernel": "_blocks.functions:BatchFunction", "*": "_blocks.functions"},
    "graph._cells": {
        **dict.fromkeys(["fully_connected", "linear"], "graph._layers.dense"),
        "*": "graph._layers.cells",
    },
    "graph._optimizers": {
        "get_or_create_global_step": "graph._training.global_step",
        "*": "graph._training.optimizers",
    },
    "_data": {},
    "_data.sampler": {"BalancedSampler": "_model.sampler"},
    "_data.stored": {"*": "_weave.files"},
    "_engine": {},
    "_engine.mode": {"Mode": "_torch.mode"},
    "_engine.ragged": {"Ragged": "_ragged.ragged"},
    "_engine.signature": {"*": "_ir.rows"},
    "_engine.tape": {"Calls": "_ir.tape", "Tape": _Tape},
}

_OF_812CF98: dict[str, Members] = {
    "_fuse": {},
    "_fuse.fuser": {"Fuser": _Dropped},
    "_inspect.explain": {"Step": "_inspect.explain:ReportedStep"},
    "_inspect.picture": {"Call": "_inspect.picture:Dot"},
    "_ir.ragged": {"Ragged": "_ragged.ragged"},
    "_ir.signature": {"RowType": "_ir.rows"},
    "_model.results": {"_Form": _as_class(container_form)},
    "_model.unbatched": {"Experience": _Dropped},
    "_ops.namespace": {"NameCache": _Dropped},
    "_ops.operation": {"*": "_model.operation"},
    "_record.markers": {"*": "_model.markers"},
    "_record.pausing": {"fork": "_pause.runner"},
    "_torch.devices": {"Parcel": "_device.transfers"},
}

_MOVED = {f"treefold.{name}": x for name, x in (_OF_B897A72 | _OF_812CF98).items()}


def _find(members: Members, name: str) -> object:
    if name.startswith("__") or (place := members.get(name, members.get("*"))) is None:
        raise AttributeError(name)
    if not isinstance(place, str):
        return place
    module, _, new_name = place.partition(":")
    return getattr(importlib.import_module(f"treefold.{module}"), new_name or name)


class _OldModules(MetaPathFinder, Loader):
    """Makes an old module when it is imported. As the last finder, it hides no real one."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, _MOVED[module.__name__])


def install() -> None:
    """Answer for the old names from now on. Call it once treefold's own modules are imported."""
    sys.meta_path.append(hook := _OldModules())
    for name in _MOVED.keys() & sys.modules.keys():
        hook.exec_module(sys.modules[name])
