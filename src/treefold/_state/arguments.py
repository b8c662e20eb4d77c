"""Save an example's arguments so that it can start again, and find writes to shared memory."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from itertools import combinations
from types import FunctionType, NoneType

import numpy as np
import torch
from torch import Tensor

from treefold._state.places import Array, Numbers, Place, is_lent
from treefold._state.reach import Reach
from treefold._state.snapshot import Change, Snapshot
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

    def copy_large(self, exposed: Tensor | None = None) -> None:
        """Save the numbers of tensors that were too large for that, before an uncounted write.

        Those are the ones that share their memory with `exposed`, or without that all of them.
        """
        with without_function_modes():
            new = [
                Change(place, old, place.save())
                for place, old in self.items()
                if not place.can_put(old)
                and (exposed is None or _overlap(place.holder, exposed))
                and place.holds(old)
                and (type(place) is Numbers and place.start_copying())
            ]
        if self._snapshot:
            self._snapshot.accept(new)
        elif new:
            self._saved = [*(dict(self._saved) | {x.place: x.new for x in new}).items()]  # type: ignore[list-item]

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


def write_to_overlap(arguments: Sequence[SavedArguments]) -> bool:
    """Tell whether an example has changed a view that overlaps another example's view."""
    with without_function_modes():
        views = [[x for x in own.items() if _is_view(x[0].holder)] for own in arguments]
        written = [[place.holder for place, old in own if not place.holds(old)] for own in views]
        pairs = combinations(range(len(views)), 2) if any(written) else ()
        return any(
            _overlap(x, place.holder)
            for pair in pairs
            for one, other in (pair, pair[::-1])
            for x in written[one]
            for place, _ in views[other]
        )


def arrays_of_tensors(shared: Snapshot) -> list[tuple[Place[bytes], bytes]]:
    """Return the watched arrays that share a tensor's memory, each with what it held.

    Recorded calls read that tensor later, and nothing tells torch of a write through the array.
    """
    with without_function_modes():
        lent = list(filter(is_lent, shared.reach.tensors)) if shared.reach.has_arrays else []
        arrays = [x for x in shared.items() if type(x[0]) is Array] if lent else []
        return [x for x in arrays if any(_overlap(x[0].holder, y) for y in lent)]  # type: ignore[misc]


def _is_view(x: object) -> bool:
    if isinstance(x, Tensor):
        return x._base is not None
    return isinstance(x, np.ndarray) and x.base is not None


def _overlap(x: object, y: object) -> bool:
    (start, stop), (other_start, other_stop) = _addresses(x), _addresses(y)
    return start < other_stop and other_start < stop


def _addresses(x: object) -> tuple[int, int]:
    """Return the address of an array's or tensor's first byte, and the one after its last."""
    if isinstance(x, np.ndarray) and x.size:
        start, item, steps = x.ctypes.data, x.itemsize, x.strides
    elif isinstance(x, Tensor) and x.layout == torch.strided and x.numel():
        start, item = x.data_ptr(), x.element_size()
        steps = tuple([step * item for step in x.stride()])
    else:
        return 0, 0
    spans = [(size - 1) * step for size, step in zip(x.shape, steps, strict=True)]
    return start + sum(min(y, 0) for y in spans), start + sum(max(y, 0) for y in spans) + item
