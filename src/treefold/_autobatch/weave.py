"""One example's calls, recorded once and run many times.

A weave refers to operations and weights by name, so it runs on whichever model is given it, with
the weights that model has then.
"""

import pickle
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._autobatch.callee import Callee, OperationSignature, Outcome
from treefold._autobatch.constants import Group, Setting
from treefold._autobatch.directory import Directory
from treefold._autobatch.lifting import signature_for
from treefold._autobatch.spec import Spec, Whole, build, map_spec
from treefold._autobatch.structure import leaves, map_leaves
from treefold._autobatch.weights import Recipe
from treefold._engine.arrays import Ints, bounds, ints
from treefold._engine.blame import name_example
from treefold._engine.executor import Executor
from treefold._engine.mode import TRAINING, Mode, current_mode
from treefold._engine.signature import Signature
from treefold._engine.tape import Calls, merge


class Name:
    """Stands for an operation, module or weight of the model."""

    def __init__(self, text: str, unfindable: Any = None, model: Any = None) -> None:
        """`unfindable` is the thing itself, in `model`, if the name does not single it out."""
        self.text, self.unfindable, self.model = text, unfindable, model

    def __eq__(self, other: object) -> bool:
        return type(other) is Name and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.text)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.unfindable is not None:
            raise pickle.PicklingError(self._refusal("be saved or sent"))
        return Name, (self.text,)

    def find(self, directory: Directory) -> Any:
        if self.unfindable is not None:
            if directory.root != self.model:
                raise ValueError(self._refusal("run on another model"))
            return self.unfindable
        found = directory.find(self.text)
        if len(found) != 1:
            raise ValueError(
                f"a weave refers to {self.text!r}, and this model has {len(found) or 'nothing'} "
                "by that name. Was it made for another model?"
            )
        return found[0]

    def _refusal(self, act: str) -> str:
        return (
            f"this weave cannot {act}: {self.text!r} does not name exactly one operation. "
            "Make it an attribute of the model, or give td.batched a unique name=."
        )


class TorchName:
    """Stands for one of torch's functions."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __eq__(self, other: object) -> bool:
        return type(other) is TorchName and self.function == other.function

    def __hash__(self) -> int:
        return hash(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        path = torch.overrides.resolve_name(self.function)
        return (TorchName.from_path, (path,)) if path else (TorchName, (self.function,))

    def find(self, directory: Directory) -> Any:
        return self.function

    @classmethod
    def from_path(cls, path: str) -> "TorchName":
        """Only a function that works on tensors, whatever else the path may lead to."""
        root = torch if path.startswith("torch.") else torch.ops
        with suppress(AttributeError, TypeError):
            function = attrgetter(path.removeprefix("torch."))(root)
            if torch.overrides.resolve_name(function):
                return cls(function)
        raise LookupError(path)


class Derived:
    """Stands for a tensor that is computed from the model's weights alone."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def __eq__(self, other: object) -> bool:
        return type(other) is Derived and self.recipe == other.recipe

    def __hash__(self) -> int:
        return hash(self.recipe)

    def find(self, directory: Directory) -> Any:
        function, spec, mode, place = self.recipe
        kwargs, *args = build(_bound(spec, directory), iter(()))
        with mode.entered():
            return leaves(function.find(directory)(*args, **kwargs))[place]


def _bound(spec: Spec, directory: Directory) -> Spec:
    """The spec with the model's parts in place of their names."""

    def find(x: Any) -> Any:
        return x.find(directory) if isinstance(x, Name | Derived) else x

    return map_spec(lambda x: Whole(map_shared(find, x.value)) if type(x) is Whole else x, spec)


class Portable:
    """A signature with names in place of the model's parts. Equal ones are one object."""

    parts: tuple[Name | TorchName, str | None, Spec, Outcome, Mode]

    def __new__(cls, *parts: Any) -> "Portable":
        new = super().__new__(cls)
        new.parts = parts
        return _interned.setdefault(parts, new)

    def __reduce__(self) -> tuple[Any, ...]:
        return Portable, self.parts

    def bind(self, directory: Directory, outer: Mode) -> OperationSignature:
        name, label, spec, outcome, mode = self.parts
        mode = mode._replace(
            grad=mode.grad and outer.grad, inference=mode.inference or outer.inference
        )
        callee = Callee(name.find(directory), label, lifted=type(name) is TorchName)
        return signature_for(callee, _bound(spec, directory), outcome, mode, directory.title)


_interned: weakref.WeakValueDictionary[Hashable, Portable] = weakref.WeakValueDictionary()


def map_shared(function: Any, value: Any) -> Any:
    """Map the leaves of a shared value. It stays the same object if they all do."""
    if all(function(leaf) is leaf for leaf in leaves(value)):
        return value
    return map_leaves(function, value)


class Precision(NamedTuple):
    """What the dtypes in a weave depend on."""

    dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype], ...]


@dataclass(eq=False, repr=False)
class Weave:
    """One example's calls, as `model.weave(example)` recorded them. `model(weaves)` runs them.

    It can be pickled, and runs on any copy of the model. `len(weave)` is the number of calls.
    """

    _calls: Calls
    _signatures: tuple[Portable, ...]
    _constants: list[Group]
    _weights: list[tuple[int, Name | Derived]]
    """Values that are parameters or buffers, or follow from them."""
    _flags: tuple[tuple[Name, bool], ...]
    """The modules whose training flag the example read, and what it saw."""
    _result: Any
    _precision: Precision
    _size: int | None = None
    """If it holds several examples, how many. Its result is then a list of theirs."""
    _file: str | None = None
    _converted: dict[Precision, "Weave"] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._calls.table)

    def __repr__(self) -> str:
        return f"<Weave of {len(self)} calls>"


def load(
    weaves: Sequence[Weave], directory: Directory, setting: Setting, executor: Executor
) -> tuple[list[Signature], Calls, Ints]:
    """Give the executor the weaves' constants. Return their calls, and examples' first values."""
    sizes = [1 if weave._size is None else weave._size for weave in weaves]
    first_examples = bounds(sizes)[:-1]
    first_values = bounds([weave._calls.values for weave in weaves])[:-1]
    mode = current_mode()
    signatures: list[Signature] = []
    numbers: dict[Portable, int] = {}
    groups: dict[Hashable, list[tuple[Ints, Any]]] = {}
    weights: dict[Name | Derived, tuple[Tensor, list[int]]] = {}
    flags: set[Hashable] = set()
    for index, (weave, first) in enumerate(zip(weaves, first_values.tolist(), strict=True)):
        try:
            for portable in weave._signatures:
                if portable not in numbers:
                    numbers[portable] = len(signatures)
                    signatures.append(portable.bind(directory, mode))
            for value, name in weave._weights:
                if name not in weights:
                    weights[name] = name.find(directory), []
                weights[name][1].append(first + value)
            if weave._flags not in flags:
                check_flags(weave, directory)
                flags.add(weave._flags)
        except ValueError as error:
            name_example(error, int(first_examples[index]), sum(sizes))
            if weave._file:
                error.add_note(f"  file:      {weave._file}")
            raise
        for values, rows in weave._constants:
            groups.setdefault((rows.dtype, rows.shape[1:], rows.device), []).append(
                (first + values, rows)
            )

    with TRAINING.entered():
        for group in groups.values():
            values, rows = zip(*group, strict=True)
            joined = torch.cat(rows) if isinstance(rows[0], Tensor) else np.concatenate(rows)
            executor.load(np.concatenate(values), setting.tensor(joined))
        for weight, found in weights.values():
            executor.load(ints(found), torch.stack([setting.tensor(weight)] * len(found)))
    own_numbers = ([numbers[portable] for portable in weave._signatures] for weave in weaves)
    calls = merge([weave._calls for weave in weaves], own_numbers, first_examples)
    return signatures, calls, first_values.repeat(sizes)


def results_of(weaves: Sequence[Weave]) -> list[Any]:
    return [x for w in weaves for x in ([w._result] if w._size is None else w._result)]


def check_flags(weave: Weave, directory: Directory) -> None:
    for name, training in weave._flags:
        if name.find(directory).training != training:
            then, now = ("train", "eval") if training else ("eval", "train")
            raise ValueError(
                f"a weave read the training flag of {name.text or 'the model'} under {then}(), so "
                f"it cannot run under {now}(). Weave again, or read the flag inside an operation."
            )
