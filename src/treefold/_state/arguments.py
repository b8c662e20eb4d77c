"""What one example's arguments held when it started, so that it can start again."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from types import FunctionType, NoneType

import torch
from torch import Tensor

from treefold._state.places import Numbers, Place
from treefold._state.reach import Reach
from treefold._state.snapshot import Snapshot
from treefold._state.usage import Purpose
from treefold._torch.internals import without_function_modes

_CONSTANTS = frozenset([int, float, str, bool, NoneType])
_MAX_TUPLE = 8


class SavedArguments:
    """The state of one example's arguments, saved so that it can be put back.

    The search stops at objects whose ids are `known`, since those are not this example's alone.
    """

    _snapshot: Snapshot | None = None
    objects: Mapping[int, object]
    """The objects that belong to this example alone, by id."""
    shared: Sequence[object] = ()
    """The `known` objects that the arguments lead to."""
    opaque = ""
    """A description of an object in them that keeps its state outside Python, or ""."""

    def __init__(self, arguments: Iterable[object], known: Sequence[Container[int]]) -> None:
        arguments = list(arguments)
        with without_function_modes():
            if _find_tensors(arguments, known, tensors := dict[int, Tensor]()):  # the usual case
                self._saved = [(place, place.save()) for place in map(Numbers, tensors.values())]
                self.objects, self.size = tensors, len(tensors)
                return
        self._snapshot = Snapshot(reach := Reach(Purpose.ARGUMENTS, known))
        self._snapshot.add(arguments)
        self.objects, self.size = dict(reach.found), reach.size
        self.shared, self.opaque = reach.met, reach.opaque

    def show_code(self, shared: Snapshot) -> None:
        """Add the code among the arguments, such as their classes, to the model's snapshot."""
        if self._snapshot is None:
            return
        reach = self._snapshot.reach
        if reach.usage.seeds and not shared.reach.usage.seeds:
            shared.add([torch.manual_seed])
        for x in reach.unread:
            if type(x) is not FunctionType:
                shared.add([x] * (id(x) not in shared.reach.found))
            elif not shared.reach.has_read(x.__code__, x.__globals__):
                shared.add_code(x.__code__, x.__globals__)

    def items(self) -> Iterable[tuple[Place[object], object]]:
        """Return each place in the arguments, with what it held at the start."""
        return self._snapshot.items() if self._snapshot else self._saved

    def changed(self) -> list[tuple[Place[object], object]]:
        """Return the places that have changed, each with what it held at the start."""
        if self._snapshot:
            return [(place, old) for place, old, _ in self._snapshot.changes()]
        with without_function_modes():
            return [(place, old) for place, old in self._saved if not place.holds(old)]

    def can_put_back(self) -> bool:
        with without_function_modes():
            return all(place.can_put(old) for place, old in self.changed())

    def put_back(self) -> None:
        with without_function_modes():
            for place, old in self.changed():
                place.put(old)


def _find_tensors(
    items: Collection[object], known: Sequence[Container[int]], found: dict[int, Tensor]
) -> bool:
    """Tell whether the items are just constants, plain tensors and small tuples of those.

    Such arguments need no search. Their tensors are added to `found`, by id.
    """
    for x in items:
        if type(x) is Tensor:
            is_special = vars(x) or x.requires_grad or x.is_nested or x.is_inference()
            if is_special or any(id(x) in ids for ids in known):
                return False
            found[id(x)] = x
        elif type(x) is tuple:
            if len(x) > _MAX_TUPLE or tuple in map(type, x) or not _find_tensors(x, known, found):
                return False
        elif type(x) not in _CONSTANTS:
            return False
    return True
