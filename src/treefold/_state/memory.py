"""Find writes that reach further than the object written to, since others share its memory."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from treefold._state.arguments import SavedArguments
from treefold._state.places import Array, Place, is_lent
from treefold._state.snapshot import Snapshot
from treefold._torch.internals import without_function_modes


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
