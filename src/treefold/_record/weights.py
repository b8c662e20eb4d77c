"""The tensors that all examples share: parameters, buffers, and what is computed from them alone.

Each example that writes `self.weight.t()` gets a tensor of its own, as in a loop. Recorded calls
use the first of these in place of the others, so that they can share a step.
"""

import weakref
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treefold._device.random_state import RandomState
from treefold._ir.containers import leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.structure import Static, Structure, structure_of
from treefold._ops.namespace import Namespace
from treefold._torch.calls import Args, Func, Kwargs, tensors_among
from treefold._torch.facts import facts
from treefold._torch.internals import (
    GET_DATA,
    inside_autograd_function,
    shares_memory,
    version,
    without_function_modes,
)
from treefold._torch.mode import Mode, current_mode

_CUTS = frozenset([Tensor.narrow, torch.narrow, Tensor.expand, Tensor.repeat])
_MAX_STACKED = 2**10
_PLAIN = frozenset([int, float, bool, str, type(None), torch.dtype])


def _cuts(function: Func, args: Args) -> bool:
    """Tell whether a call gives a part whose size is up to the caller, as `positions[:n]` does."""
    if function is not Tensor.__getitem__:
        return function in _CUTS
    index = args[1] if type(args[1]) is tuple else args[1:]
    return any(type(x) is slice and x != slice(None) for x in index)


def _follows_from_weights(function: Func, args: Args, kwargs: Kwargs) -> bool:
    """Tell whether the same call by another example would give an interchangeable tensor."""
    return not (
        facts(function).uses_only_type
        or facts(function).works_on_graph
        or function == Tensor.grad.__get__  # type: ignore[union-attr]
        or inside_autograd_function()
        or any(isinstance(x, np.ndarray | torch.Generator) for x in (*args, *kwargs.values()))
    )


class Recipe(NamedTuple):
    """How a tensor follows from weights: it is one of the results of a call."""

    function: Any
    """A torch function, or in a weave its name."""
    structure: Structure
    mode: Mode
    result: int


class _Known(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    first: Static[Tensor]
    """The first tensor with the same recipe, which calls use in place of this one."""
    first_version: int
    recipe: Recipe | None
    is_cut: bool
    is_copy: bool
    """Whether its memory is its example's own, and no weight's."""


class Weights:
    """Knows which real tensors are shared, and which of those equal one another."""

    def __init__(self, namespace: Namespace, device: torch.device) -> None:
        self._namespace, self._device = namespace, device
        self._known: dict[int, _Known] = {}
        self._first: dict[Recipe, _Known] = {}
        self._doubted: set[Recipe] = set()
        self._random: dict[Hashable, bool] = {}
        self._lent: set[int] = set()  # the first tensors that have stood for others
        self.were_read = False
        """Whether an example turned one into Python values."""

    def static(self, x: Tensor) -> Static[Tensor] | None:
        """Return the static argument that calls use for a tensor, or None if it is not shared."""
        known = self._known.get(id(x))
        if known and known.tensor() is x and known.version == version(x):
            unchanged = known.first.value is x or version(known.first.value) == known.first_version
            if known.first.value is not x:
                self._lent.add(id(known.first.value))
            return known.first if unchanged else None
        plain = type(x) is Tensor and not vars(x)  # which `isinstance` is slow to tell
        shared = id(x) in self._buffers or (not plain and isinstance(x, nn.Parameter))
        return self._note(x, None).first if shared and not is_lazy(x) else None

    @cached_property
    def suspects(self) -> set[int]:
        """The ids of the buffers, and of any tensor that has been found to be shared."""
        return set(self._buffers)

    def are_surely_data(self, items: Args) -> bool:
        """Tell quickly whether these arguments surely hold no shared or pending tensor."""
        for x in items:
            if (cls := type(x)) is Tensor:
                if id(x) in self.suspects or vars(x):
                    return False
            elif cls in _PLAIN:
                continue
            elif issubclass(cls, tuple | list | slice):
                inner = (x.start, x.stop, x.step) if cls is slice else x
                if not (_PLAIN.issuperset(map(type, inner)) or self.are_surely_data(inner)):
                    return False
            elif issubclass(cls, Tensor):
                return False
        return True

    def recipe(self, x: Tensor) -> Recipe | None:
        """Return how a tensor was computed from weights, even if it has changed since."""
        known = self._known.get(id(x))
        return known.recipe if known and known.tensor() is x else None

    def is_cut(self, x: object) -> bool:
        """Tell whether a shared tensor's size may be one example's own."""
        known = self._known.get(id(x))
        return bool(known and known.is_cut and known.tensor() is x)

    def is_copy(self, x: Tensor) -> bool:
        """Tell whether a tensor follows from weights, but has memory of its example's own."""
        known = self._known.get(id(x))
        return bool(known and known.is_copy and known.tensor() is x)

    def is_data(self, x: Tensor, function: object) -> bool:
        """Tell whether a shared tensor is better stacked, as other examples have their own."""
        known = self._known[id(x)]
        if not known.recipe or x.numel() <= _MAX_STACKED:  # as `table[i : i + 1]` is
            return bool(known.recipe) and not facts(function).convolves
        return known.is_cut and not (x.is_floating_point() and facts(function).takes_weights)

    def derive(self, function: Func, args: Args, kwargs: Kwargs) -> object:
        """Make a call whose only tensors are shared, and note its results as shared too."""
        self.were_read |= facts(function).reads
        if not _follows_from_weights(function, args, kwargs):
            self.set_apart(function, args[0] if args else None)
            return function(*args, **kwargs)
        like = Tensor.detach if function == GET_DATA else function
        call = like, structure_of((kwargs, *args), self._describe), current_mode()
        cuts = _cuts(function, args)
        before = None if cuts or call in self._random else RandomState.capture(self._device)
        result = function(*args, **kwargs)
        if before:
            self._random[call] = RandomState.capture(self._device) != before
        if not cuts and self._random[call]:
            return result
        given = tensors_among((args, kwargs))
        is_cut = cuts or any(map(self.is_cut, given))
        given = [x for x in given if x.layout == torch.strided]  # which can be viewed
        for place, x in enumerate(leaves(result)):
            if isinstance(x, Tensor) and not any(x is y for y in args):
                bases = [y for y in given if x.layout == torch.strided and shares_memory(x, y)]
                self._note(x, Recipe(*call, place), is_cut, all(map(self.is_copy, bases)))
        return result

    def doubt(self) -> None:
        """Compare each recipe's next result with its first: versions miss writes to `.data`."""
        self._doubted = set(self._first)

    def before_uncounted_write(self, x: Tensor) -> None:
        """Stop sharing a copy that is about to get a write which its version will miss."""
        self.doubt()
        if self.is_copy(x):
            with without_function_modes():
                for key, known in list(self._known.items()):
                    pair = [y for y in (known.tensor(), known.first.value) if y is not None]
                    if known.recipe and any(shares_memory(x, y) for y in pair):
                        del self._known[key]
                        self._first.pop(known.recipe, None)

    def start_afresh(self) -> None:
        """Let no tensor that was computed from weights so far stand for a later one."""
        self._first.clear()

    def forget(self) -> None:
        for known in (self._known, self._first, self._random, self._lent):
            known.clear()
        vars(self).pop("suspects", None)

    def set_apart(self, function: Func, x: object) -> None:
        """Stop sharing a tensor if this call gives it a hook of its own, or the like."""
        if facts(function).works_on_graph and isinstance(x, Tensor) and (recipe := self.recipe(x)):
            if id(self._known.pop(id(x)).first.value) in self._lent:
                raise NeedsLoop(
                    f"{function.__name__} cannot be used with a tensor that other examples compute "
                    "from the weights too. Compute it once, outside the batch."
                )
            self._first.pop(recipe, None)

    def release(self, x: Tensor) -> None:
        """Make plain data of a copy, such as `state.clone()`, that is to be viewed or changed."""
        known = self._known.pop(id(x))
        if known.recipe and known.first.value is x:
            self._first.pop(known.recipe, None)

    def is_lent(self, x: Tensor) -> bool:
        """Tell whether calls have used this tensor in place of other examples' tensors."""
        return id(x) in self._lent

    def _describe(self, x: object) -> Structure:
        return (isinstance(x, Tensor) and self.static(x)) or Static(x)

    def _note(
        self, x: Tensor, recipe: Recipe | None, is_cut: bool = False, is_copy: bool = False
    ) -> _Known:
        known = _Known(weakref.ref(x), version(x), Static(x), version(x), recipe, is_cut, is_copy)
        if recipe:
            if recipe in self._doubted:
                self._doubted.remove(recipe)
                y = self._first.setdefault(recipe, known).first.value
                with without_function_modes():
                    if y.layout != torch.strided or not (y.is_set_to(x) or torch.equal(y, x)):
                        del self._first[recipe]
            first = self._first.setdefault(recipe, known)
            if version(first.first.value) == first.first_version:
                known = known._replace(first=first.first, first_version=first.first_version)
            else:
                self._first[recipe] = known
        self._known[id(x)] = known
        self.suspects.add(id(x))
        return known

    @cached_property
    def _buffers(self) -> dict[int, Tensor]:
        return {id(x): x for module in self._namespace.modules() for x in module.buffers()}
