"""What one example's arguments held when it started, so that it can start again."""

from collections.abc import Collection, Container, Iterable, Sequence
from types import FunctionType, NoneType
from typing import Any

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
    """The search stops at objects whose ids are `known`, which are not this example's alone."""

    _snapshot: Snapshot | None = None
    shared: Sequence[object] = ()
    """The known objects that it came to."""
    opaque = ""
    """Something in them whose state is kept outside Python, if there is any."""

    def __init__(self, arguments: Iterable[object], known: Sequence[Container[int]]) -> None:
        arguments = list(arguments)
        self.objects: dict[int, Any] = {}
        """All that are this example's alone, by id."""
        with without_function_modes():
            if self._take_tensors(arguments, known):  # which are usual, and need no search
                places: list[Place[Any]] = list(map(Numbers, self.objects.values()))
                self._saved = [(place, place.save()) for place in places]
                self.size = len(places)
                return
        self._snapshot = Snapshot(reach := Reach(Purpose.ARGUMENTS, known))
        self._snapshot.add(arguments)
        self.objects, self.size = dict(reach.found), reach.size
        self.shared, self.opaque = reach.met, reach.opaque

    def _take_tensors(self, items: Collection[Any], known: Sequence[Container[int]]) -> bool:
        """Says whether these are nothing but constants, plain tensors and small tuples of them."""
        for x in items:
            if type(x) is Tensor:
                is_special = vars(x) or x.requires_grad or x.is_nested or x.is_inference()
                if is_special or any(id(x) in ids for ids in known):
                    return False
                self.objects[id(x)] = x
            elif type(x) is tuple:
                if len(x) > _MAX_TUPLE or tuple in map(type, x) or not self._take_tensors(x, known):
                    return False
            elif type(x) not in _CONSTANTS:
                return False
        return True

    def show_code(self, shared: Snapshot) -> None:
        """Extend the model's snapshot by the code in these, such as an environment's class."""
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

    def items(self) -> Iterable[tuple[Place[Any], object]]:
        """Each place, with what it held."""
        return self._snapshot.items() if self._snapshot else self._saved

    def changed(self) -> list[tuple[Place[Any], object]]:
        """Those of the items that hold something else now."""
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
