"""Names that stand in a weave for the parts of a model, so that it runs on any copy of it."""

import pickle
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from treefold._ir.containers import leaves, map_leaves
from treefold._ir.outcome import TRACE, NeedsLoop, Outcome, StaleOperation
from treefold._ir.pattern import Details, erase
from treefold._ir.reason import Cause, Reason
from treefold._ir.rows import RowType
from treefold._ir.signature import Batch
from treefold._ir.structure import Structure, call_with, map_statics, slots, statics
from treefold._ir.values import Setting
from treefold._journal import PROBING, phase
from treefold._ops.batched import BatchedKind
from treefold._ops.builtin import Builtin, BuiltinKind
from treefold._ops.kind import CallKind, Recorded
from treefold._ops.namespace import Namespace, global_name
from treefold._ops.probe import Probed
from treefold._ops.target import OwnFunction, Target, closed_over, may_mix_rows
from treefold._ops.traced import Kinds, TracedKind
from treefold._record.thread_state import TorchState
from treefold._record.weights import Recipe, Weights
from treefold._run.tally import Tally
from treefold._state.dry_run import plain_saving
from treefold._torch.internals import without_function_modes
from treefold._torch.mode import Mode

_MOVED_CELLS = "treefold.nn._tree_lstm:", "treefold.nn:"  # as weaves of 812cf98 name them


class Name:
    """Stands for an operation, module or weight of the model."""

    def __init__(self, text: str, unfindable: object = None, model: object = None) -> None:
        """`unfindable` is the thing itself, in `model`, if the name does not single it out."""
        self.text, self.unfindable, self.model = text, unfindable, model

    def __eq__(self, other: object) -> bool:
        return type(other) is Name and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.text)

    def __reduce__(self) -> tuple[object, ...]:
        if self.unfindable is not None:
            raise pickle.PicklingError(self._refusal("be saved or sent"))
        return Name, (self.text,)

    def find(self, namespace: Namespace) -> Any:
        """Return the one part of a model that has this name, or raise a `ValueError`."""
        if self.unfindable is not None:
            if namespace.root != self.model:
                raise ValueError(self._refusal("run on another model"))
            return self.unfindable
        found = namespace.find(self.text.replace(*_MOVED_CELLS))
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

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function

    def __eq__(self, other: object) -> bool:
        return type(other) is TorchName and self.function == other.function

    def __hash__(self) -> int:
        return hash(self.function)

    def __reduce__(self) -> tuple[object, ...]:
        path = torch.overrides.resolve_name(self.function)
        return (TorchName.from_path, (path,)) if path else (TorchName, (self.function,))

    def find(self, namespace: Namespace) -> Callable[..., object]:
        return self.function

    @staticmethod  # cloudpickle would take a class method's globals along
    def from_path(path: str) -> "TorchName":
        """Look up a function on tensors. Refuse anything else that a stored path may lead to."""
        root = torch if path.startswith("torch.") else torch.ops
        with suppress(AttributeError, TypeError):
            function = attrgetter(path.removeprefix("torch."))(root)
            if torch.overrides.resolve_name(function):
                return TorchName(function)
        raise LookupError(path)


class Derived:
    """Stands for a tensor that is computed from the model's weights alone."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def __eq__(self, other: object) -> bool:
        return type(other) is Derived and self.recipe == other.recipe

    def __hash__(self) -> int:
        return hash(self.recipe)

    def find(self, namespace: Namespace) -> Any:
        function, structure, mode, place = self.recipe
        arguments = _bound(structure, namespace)
        with mode.entered():
            return leaves(call_with(function.find(namespace), arguments, ()))[place]


@dataclass(frozen=True, eq=False)
class NamedSignature:
    """A signature with names in place of the model's parts. `interned` makes equal ones one."""

    name: Name | TorchName
    label: str | None
    arguments: Structure
    outcome: Outcome
    mode: Mode

    def __reduce__(self) -> tuple[object, ...]:
        return interned, (self.name, self.label, self.arguments, self.outcome, self.mode)

    @cached_property
    def erased(self) -> "tuple[NamedSignature, Details] | None":
        """Its kind, as a key, and its details. None unless the code is written for one example."""
        is_torch_call = type(self.name) is TorchName
        if not (is_torch_call or self.outcome.method == TRACE):
            return None
        pattern, details = erase(self.arguments, floats=not is_torch_call)
        return interned(self.name, self.label, pattern, None, self.mode), details


class Binder:
    """Turns named signatures into those of one model, for a batch under the `outer` mode."""

    def __init__(self, namespace: Namespace, setting: Setting, outer: Mode) -> None:
        self._namespace, self._setting, self._outer = namespace, setting, outer
        self._known: dict[NamedSignature, TracedKind] = {}
        self._state = TorchState.capture()  # without the function modes that steps run under

    def __call__(self, named: NamedSignature) -> Recorded:
        if named.erased and (known := self._known.get(named.erased[0])):
            return known.signature(named.erased[1], named.outcome)
        namespace, (grad, inference, autocast) = self._namespace, named.mode
        mode = Mode(grad and self._outer.grad, inference or self._outer.inference, autocast)
        function, is_torch_call = named.name.find(namespace), type(named.name) is TorchName
        is_traced = bool(named.erased) and not is_torch_call
        target = Target(function, named.label, is_torch_call, is_traced)
        arguments = _bound(named.arguments, namespace)
        if not any(slot.type.device for slot in slots(named.outcome.results)):
            arguments = map_statics(partial(_at_home, self._setting.device, function), arguments)
        if named.erased:
            pattern = erase(arguments, target.is_traced)[0]
            self._known[named.erased[0]] = TracedKind(self._kinds, target, pattern, mode)
            return self(named)
        if isinstance(function, Builtin):
            return BuiltinKind(function, arguments, mode).signature()
        kind = BatchedKind(target, arguments, mode, namespace.title)
        if isinstance(function, OwnFunction):
            return kind.signature(named.outcome)
        kind.vet = self._why_singly
        probed = self._recall(kind) if mode.grad and len(slots(named.outcome.results)) > 1 else None
        is_same = probed and probed.outcome == named.outcome
        return kind.signature(named.outcome, probed.states if probed and is_same else None)

    def _recall(self, kind: CallKind) -> Probed | None:
        prober = self._kinds.prober
        with without_function_modes():
            return prober.recall(kind, False) or prober.recall(kind, True)

    def _why_singly(self, kind: CallKind, sample: Batch) -> Reason | None:
        """Probe an operation, which may have changed since the weave, as in `train()`."""
        prober = self._kinds.prober
        if (probed := self._recall(kind)) is None:
            with phase(PROBING), self._state.entered(), plain_saving():
                probed = prober.probe(kind, may_mix_rows(kind.target.function), sample)
        if probed.obstacle and probed.obstacle.cause is Cause.EFFECT:
            raise StaleOperation(kind.name, str(probed.obstacle))
        return probed.obstacle

    @cached_property
    def _kinds(self) -> Kinds:
        return Kinds(self._namespace, self._setting, self._state.function_modes, Tally())


def _at_home(home: torch.device, function: object, x: object) -> object:
    """Replace a device argument by today's home, for a call whose results were at home."""
    is_device = type(x) is torch.device or (type(x) is str and function is Tensor.to)
    return home if is_device else x


_interned: weakref.WeakValueDictionary[Hashable, NamedSignature] = weakref.WeakValueDictionary()


def interned(*parts: Any) -> NamedSignature:
    return _interned.get(parts) or _interned.setdefault(parts, NamedSignature(*parts))


def _bound(structure: Structure, namespace: Namespace) -> Structure:
    return _map_parts(lambda x: x.find(namespace) if type(x) in (Name, Derived) else x, structure)


def _map_parts(function: Callable[[Any], object], structure: Structure) -> Structure:
    """Map the leaves of the static values. One stays the same object if its leaves all do."""

    def mapped(value: object) -> object:
        same = all(function(leaf) is leaf for leaf in leaves(value))
        return value if same else map_leaves(function, value)

    return map_statics(mapped, structure) if statics(structure) else structure


class Namer:
    """Gives names to the operations, modules and weights that one recording used."""

    def __init__(self, namespace: Namespace, weights: Weights) -> None:
        self._namespace, self._weights = namespace, weights

    def signature(self, x: Recorded) -> NamedSignature:
        snapshot = x.kind.guard.snapshot
        for change in snapshot.changes()[:1]:
            raise NeedsLoop(f"the example changes {snapshot.name(change)!r} around an operation")
        target, arguments = x.kind.target, _map_parts(self.part, x.structure)
        name = TorchName(target.function) if target.is_torch_call else self.target(target)
        return interned(name, target.label, arguments, x.outcome, x.kind.mode)

    def target(self, target: Target) -> Name:
        function, namespace = target.function, self._namespace
        path = namespace.name(function)
        text = global_name(target) if path is None else target.label or path
        # One that was made on the fly around this model's weights must not serve a copy of it.
        tied = path is None and any(
            namespace.name(x) is not None for x in closed_over(function).values()
        )
        if tied or namespace.find(text) != [function]:
            return Name(text, function, namespace.root)
        return Name(text)

    def part(self, x: Any) -> object:
        """Return the name of a part of the model. Other values stay, unless they need gradients."""
        if not isinstance(x, Tensor):
            known = callable(x) and self._namespace.name(x) is not None
            return self.target(Target(x)) if known or isinstance(x, nn.Module) else x
        if (name := self._namespace.name(x)) is not None:
            return Name(name)
        if recipe := self._weights.recipe(x):
            if not self._weights.static(x):
                raise RuntimeError(
                    "the example writes to a tensor that it computed from weights, and a weave "
                    "would freeze the result. Make a new tensor instead."
                )
            arguments = _map_parts(self.part, recipe.structure)
            return Derived(Recipe(TorchName(recipe.function), arguments, *recipe[2:]))
        if x.requires_grad:
            raise RuntimeError(
                f"the example uses a {RowType.of(x)} tensor that needs a gradient but is no "
                "parameter of the model, and a weave would freeze it. Compute it inside a "
                "td.batched operation."
            )
        return x
