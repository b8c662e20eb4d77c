"""Run a model that is one traced call, and whose trace is known, without a tape.

Nothing then needs recording or planning: the examples' tensors are packed, and the trace runs on
them. Any batch that is not as simple as that is left to the recorder, which also learns the traces.
"""

from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._ir.containers import split_any
from treefold._ir.rows import RowType
from treefold._ir.structure import Static, build, is_plain, slots, statics
from treefold._ir.values import Setting
from treefold._model.examples import Each, Examples
from treefold._ops.arguments import NO_KEYWORDS, Key
from treefold._ops.families import Families, fused_by
from treefold._ops.forms import is_number
from treefold._ops.namespace import Namespace
from treefold._ops.target import Target
from treefold._plan.sizes import by_length
from treefold._ragged.arrays import bounds
from treefold._ragged.forecast import sent_ahead
from treefold._ragged.jagged import Jagged
from treefold._ragged.ragged import Ragged, is_group
from treefold._ragged.sizes import Shapes, on_device
from treefold._torch.internals import function_modes
from treefold._torch.mode import current_mode

_TRAITS = attrgetter("dtype", "ndim", "device", "layout")


class _Unusual(Exception):
    pass


class _Columns:
    """What the examples have at each place of their arguments."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.tensors: list[Sequence[Tensor]] = []
        self.shapes: list[list[torch.Size]] = []
        self.numbers: list[Sequence[float]] = []

    def form(self, items: Sequence[Any]) -> Key:
        first = items[0]
        if len(set(map(type, items))) > 1:
            raise _Unusual
        if type(first) is Tensor:
            if len(set(map(_TRAITS, items))) > 1 or any(map(is_group, items)):
                raise _Unusual
            if first.device != self._device or first.layout != torch.strided:
                raise _Unusual
            self.tensors.append(items)
            self.shapes.append([x.shape for x in items])
            return RowType.of(first).pattern
        if type(first) in (int, float) and all(is_number(x, floats=True) for x in items):
            self.numbers.append(items)
            return type(first)
        if is_plain(first) and len(set(map(Static, items))) == 1:
            return Static(first)
        parts: list[Any] = (
            [(tuple, x) for x in items] if type(first) is tuple else [*map(split_any, items)]
        )
        if not parts[0] or len({(kind, len(members)) for kind, members in parts}) > 1:
            raise _Unusual
        return parts[0][0], *map(self.form, zip(*[members for _, members in parts], strict=True))


def run_whole(
    target: Target,
    namespace: Namespace,
    setting: Setting,
    examples: Examples,
    kwargs: dict[str, Any],
    fuser: Any,
) -> Any:
    """The stacked results, or `NotImplemented`."""
    count, columns = len(examples), _Columns(setting.device)
    own = [x.items if type(x) is Each else [x] * count for x in kwargs.values()]
    try:
        keywords = [dict(zip(kwargs, row, strict=True)) for row in zip(*own, strict=True)]
        key = tuple, columns.form(keywords) if kwargs else NO_KEYWORDS, *columns.form(examples)[1:]
    except _Unusual:
        return NotImplemented
    if any(len(set(map(id, row))) < len(row) for row in zip(*columns.tensors, strict=True)):
        return NotImplemented
    family = Families(namespace, setting, function_modes()).add(target, key, current_mode(), ())
    parts = zip(*columns.shapes, *[zip(x) for x in columns.numbers], strict=True)
    sizes = [sum(map(tuple, row), ()) for row in parts] or [()] * count
    for trace in family.form.traces:
        if None not in (found := list(map(trace.check, sizes))):
            break
    else:
        return NotImplemented
    types = [slot.type for slot in slots(trace.results)]
    if (
        trace.overwrites
        or trace.singly
        or statics(trace.results) != [None] * len(statics(trace.results))
    ):
        return NotImplemented

    matrix, shapes = (
        np.array(sizes).reshape(count, -1),
        np.array(found, np.int64).reshape(count, -1),
    )
    edges = list(pairwise(bounds([len(type.shape) for type in types]).tolist()))
    ragged = [place in trace.groups for place in range(len(types))]
    same = (shapes == shapes[0]).all(0).tolist()
    if not all(
        all(same[start + own : stop]) for (start, stop), own in zip(edges, ragged, strict=True)
    ):
        return NotImplemented
    given = list(pairwise(bounds([len(x[0]) for x in columns.shapes]).tolist()))
    axes = np.concatenate([matrix[:, : given[-1][1] if given else 0].astype(np.int64), shapes], 1)
    if len(by_length(np.arange(count), axes)) > 1:
        return NotImplemented
    arguments = [
        Jagged.of(tensors, Shapes.of(axes[:, start:stop], setting.device))
        for tensors, (start, stop) in zip(columns.tensors, given, strict=True)
    ]
    try:
        with sent_ahead(trace.requests(matrix), setting.device):
            outputs = trace.run(count, setting.device, arguments, (), matrix, fused_by(fuser))
    except (RuntimeError, IndexError):  # the recorder finds the example to blame
        return NotImplemented
    results = [
        _as_ragged(x, shapes[:, start])
        if is_ragged
        else x.rows.clone(memory_format=torch.contiguous_format)
        for x, (start, _), is_ragged in zip(outputs, edges, ragged, strict=True)
    ]
    return build(trace.results, iter(results))


def _as_ragged(x: Jagged, lengths: Any) -> Ragged:
    offsets = bounds(lengths)
    values = x.flat().view(offsets.item(-1), *x.shapes.row[1:]).clone()
    return Ragged(values, on_device(offsets, x.device))
