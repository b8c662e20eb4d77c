"""Run an operator that no padding leaves unchanged: the calls of each size go together.

Unlike an operator without a rule, it pins no size, so one trace still serves all calls.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Axis, Shapes, Size, values_of
from treefold._trace.nodes import Unsupported
from treefold._trace.rules.table import Results
from treefold._trace.vectorise import tensors_in


def by_size(
    op: Callable[..., Results],
    outs: Sequence[Shapes],
    axes: int,
    operands: Sequence[Jagged],
    sizes: Sequence[Size] = (),
) -> list[Jagged]:
    """Run an operator that acts on the last `axes` dimensions, and takes any others as a batch.

    `op` is given the operands, whose other dimensions must be equal, and then the `sizes`.
    """
    varying = [dim for x in operands for dim in x.shapes.varying]
    if Axis not in map(type, sizes) and all(dim < -axes for dim in varying):
        return list(map(Jagged, outs, tensors_in(op(*[x.rows for x in operands], *sizes))))
    count, groups = outs[0].count, defaultdict[tuple[int, ...], list[int]](list)
    own = [np.broadcast_to(values_of(size), count) for size in sizes]
    keys = np.column_stack([*own, *[x.shapes.matrix() for x in operands]])
    for call, key in enumerate(keys.tolist()):
        groups[tuple(key)].append(call)
    if len(groups) == count:
        raise Unsupported("runs along a size that differs")
    tensors, results = [x.unbind() for x in operands], dict[int, Sequence[Tensor]]()
    for key, calls in groups.items():
        stacked = [torch.stack([x[call] for call in calls]) for x in tensors]
        found = [x.unbind() for x in tensors_in(op(*stacked, *key[: len(sizes)]))]
        results.update(zip(calls, zip(*found, strict=True), strict=True))
    return [
        Jagged.of([results[call][i] for call in range(count)], out) for i, out in enumerate(outs)
    ]
