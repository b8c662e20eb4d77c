"""Let pickles of earlier releases open, though they name modules and classes that have moved.

Pickle imports a module by its old name and takes a class from it. So each old name is put into
`sys.modules`, as a module that looks its members up in the table below.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from treefold._ir.arrays import ints
from treefold._ir.tape import Calls, Tape
from treefold._weave import version1


def _as_class(make: Callable[..., Any]) -> type:
    """Pickle makes a named tuple by `cls.__new__(cls, *fields)`, and insists on a class."""
    return type(make.__name__, (), {"__new__": lambda _, *fields: make(*fields)})


class _Tape(Tape):
    """That of a Loom's weaver, which kept its numbers in `array`s."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        table, operands, lengths = (ints(state[x]) for x in ("_table", "_operands", "_lengths"))
        vars(self).update(vars(Tape.of(Calls(table, operands, lengths, state["values"]))))
        self.__class__ = Tape  # type: ignore[assignment]


# As of b897a72. A string is the place of today's class, or a module that has it by the same name.
_MOVED: dict[str, dict[str, Any]] = {
    "_autobatch": {},
    "_autobatch.callee": {"Callee": "_ops.target:Target", "Outcome": _as_class(version1.outcome)},
    "_autobatch.collation": dict.fromkeys(["Schedule", "Collator"], "_model.collation"),
    "_autobatch.constants": {"Group": "_ir.values:ConstantRows", "Setting": "_ir.values"},
    "_autobatch.lists": {"ragged": "_record.markers"},
    "_autobatch.model": dict.fromkeys(["Autobatch", "autobatch"], "_model.model"),
    "_autobatch.operation": dict.fromkeys(
        ["FunctionOperation", "ModuleOperation", "batched"], "_ops.operation"
    ),
    "_autobatch.pausing": {"fork": "_record.pausing"},
    "_autobatch.pending": {"Stored": "_ir.values:Value", "StoredGroup": "_ir.values:ValueGroup"},
    "_autobatch.results": {"_Container": "_model.results:_Form"},
    "_autobatch.spec": {"Whole": "_ir.structure:Static", "shared": "_record.markers"},
    "_autobatch.structure": {"Keyed": "_ir.containers"},
    "_autobatch.weave": {
        "Portable": version1.signature,
        **dict.fromkeys(["Weave", "Precision"], "_weave.weave"),
        **dict.fromkeys(["Name", "TorchName", "Derived"], "_weave.names"),
    },
    "_autobatch.weights": {"Recipe": _as_class(version1.recipe)},
    "_blocks.kernels": {
        "Kernel": "_blocks.functions:BatchFunction",
        **dict.fromkeys(["_apply", "_Tied", "_no_none", "spread"], "_blocks.functions"),
    },
    "graph._cells": dict.fromkeys(["fully_connected", "linear"], "graph._layers.dense"),
    "graph._optimizers": {"get_or_create_global_step": "graph._training.global_step"},
    "_data": {},
    "_data.sampler": {"BalancedSampler": "_model.sampler"},
    "_data.stored": dict.fromkeys(["save_weaves", "load_weaves"], "_weave.files"),
    "_engine": {},
    "_engine.mode": {"Mode": "_torch.mode"},
    "_engine.ragged": {"Ragged": "_ir.ragged"},
    "_engine.signature": dict.fromkeys(["RowType", "Slot"], "_ir.signature"),
    "_engine.tape": {"Calls": "_ir.tape", "Tape": _Tape},
}
# Each of these was a module `graph._<name>`, and is now in a folder.
_GRAPH = {
    "_core": "dims dtypes graph shapes tensor nest build convert",
    "_runtime": "run devices needed code plan",
    "_ops": "elementwise reductions arrays indexing segments sources random "
    "slices tensor_array control functional nn",
    "_state": "variables initializers scopes gradients session foreign torch_calls",
    "_layers": "cells",
    "_training": "optimizers saver",
}


def _find(members: dict[str, Any], rest: str | None, name: str) -> Any:
    """`rest` is the module of any member that is not listed."""
    if name.startswith("__") or (place := members.get(name, rest)) is None:
        raise AttributeError(name)
    if not isinstance(place, str):
        return place
    module, _, new_name = place.partition(":")
    return getattr(importlib.import_module(f"treefold.{module}"), new_name or name)


def register() -> None:
    whole = {
        f"graph._{x}": f"graph.{folder}.{x}" for folder in _GRAPH for x in _GRAPH[folder].split()
    }
    for name in _MOVED | whole:
        find = partial(_find, _MOVED.get(name, {}), whole.get(name))
        module = sys.modules[f"treefold.{name}"] = ModuleType(f"treefold.{name}")
        spec = ModuleSpec(module.__name__, None)
        vars(module).update(__spec__=spec, __path__=[], __getattr__=find)
